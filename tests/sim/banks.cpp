// LDS bank conflicts.
//
// LDS serves an instruction's lanes in phases, each of which takes a cycle for every different word
// that its busiest bank is asked for. The phases are as measured in the HipKittens paper (Hu et
// al., 2025) and as AMD's Composable Kernel documents them.
#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <vector>

#include "tests/sim/lds.hpp"
#include "tests/sim/wave.hpp"

namespace mla::sim {
namespace {

constexpr size_t kBankBytes = 4;
constexpr int kNarrowBanks = 32;

struct Site {
  int line;
  size_t bytes;
  bool writes;

  auto operator<=>(const Site&) const = default;

  // Only wide reads use more than 32.
  int banks() const { return writes || bytes == kBankBytes ? kNarrowBanks : target().lds_banks; }

  int phase_of(int lane) const {
    if (writes || bytes < 16) return lane / static_cast<int>(banks() * kBankBytes / bytes);
    // These mix runs of four lanes from two rows of 16.
    const int run = lane % 16 / 4;
    const int row = lane / 16 % 2;
    return lane / 32 * 4 + (banks() == kNarrowBanks ? run ^ row : (run + 1) / 2 % 2 ^ row);
  }
};

struct Counter {
  LdsCycles* cycles = nullptr;
  std::map<Site, std::array<std::vector<size_t>, kMostLanes>>
      offsets;  // since the wave last stopped
};

Counter counter;

}  // namespace

void count_lds_cycles(LdsCycles* cycles) { counter.cycles = cycles; }

void note_lds_instruction(const void* address, size_t bytes, bool writes, int site) {
  if (counter.cycles == nullptr) return;
  counter.offsets[{site, bytes, writes}][lane()].push_back(static_cast<const char*>(address) -
                                                           static_cast<const char*>(lds()));
}

void end_lds_instructions() {
  for (const auto& [site, lanes] : counter.offsets) {
    // By instruction and phase, and then by bank.
    std::map<std::pair<size_t, int>, std::map<size_t, std::set<size_t>>> words;
    for (int lane = 0; lane < kMostLanes; ++lane) {
      for (size_t turn = 0; turn < lanes[lane].size(); ++turn) {
        for (size_t byte = 0; byte < site.bytes; byte += kBankBytes) {
          const size_t word = (lanes[lane][turn] + byte) / kBankBytes;
          words[{turn, site.phase_of(lane)}][word % site.banks()].insert(word);
        }
      }
    }
    for (const auto& [phase, banks] : words) {
      size_t busiest = 0;
      for (const auto& [bank, asked] : banks) busiest = std::max(busiest, asked.size());
      counter.cycles->taken += static_cast<int64_t>(busiest);
      ++counter.cycles->without_conflicts;
    }
  }
  counter.offsets.clear();
}

}  // namespace mla::sim
