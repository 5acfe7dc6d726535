#include "tests/random/trial.hpp"

#include <bit>

namespace mla::test {
namespace {

int scale_of(const harness::Client& client) {
  if (client.device().backend == MLA_BACKEND_CPU) return 8;
  return is_simulated(client) ? 1 : 64;
}

}  // namespace

int Dice::size(int low, int high) {
  high = std::max(high, low);
  const int bits = between(0, std::bit_width(static_cast<unsigned>(high - low)));
  int value = low + between((1 << bits) / 2, std::min((1 << bits) - 1, high - low));
  if (value > 16 && percent(30)) value = value / 16 * 16 + between(-1, 1);
  return std::clamp(value, low, high);
}

Layout Dice::layout(bool aligned) {
  return static_cast<Layout>(
      between(0, static_cast<int>(aligned ? Layout::kHeadMajor : Layout::kMisaligned)));
}

mla_format Dice::wide_format() {
  const bool is_fp16 = percent(25);
  return is_fp16 && MLA_FP16 != 0 ? MLA_FORMAT_FP16 : MLA_FORMAT_BF16;
}

Trial::Trial(const harness::Client& its_client, uint64_t seed, bool hostile)
    : Dice(2 * seed + (hostile ? 1 : 0)),
      client(its_client),
      is_hostile(hostile),
      scale(scale_of(its_client)) {}

void Trial::scramble(const harness::Buffer& buffer) {
  std::vector<uint64_t> pattern(509, percent(50) ? 0 : UINT64_MAX);
  if (percent(50)) std::ranges::generate(pattern, std::ref(engine));
  buffer.fill(std::as_bytes(std::span(pattern)));
}

int32_t Trial::wild(int64_t past) {
  const auto least = static_cast<int32_t>(past);
  if (past == INT_MAX || percent(50)) return pick({-1, INT_MIN, between(INT_MIN, -1)});
  return pick({least, INT_MAX, std::max(1 << 30, least), between(least, INT_MAX)});
}

void Trial::harm(const std::vector<Target>& targets) {
  if (!is_hostile) return;
  std::vector<Target> flagged;
  std::ranges::copy_if(targets, std::back_inserter(flagged), [](const Target& target) {
    return target.fault != 0 && !target.values.empty();
  });
  is_ruined_ = flagged.empty() || percent(35);
  if (!is_ruined_) {
    victim_ = pick(flagged);
    healthy_.assign(victim_.values.begin(), victim_.values.end());
    const int last = static_cast<int>(healthy_.size()) - 1;
    const bool takes_many = (victim_.fault & (MLA_FAULT_PAGE_ID | MLA_FAULT_SLOT)) != 0;
    for (int count = takes_many ? size(1, last) : 1; count > 0; --count)
      victim_.values[between(0, last)] = wild(victim_.past);
    return;
  }
  for (const Target& target : targets) {
    const int share = pick({0, 5, 50, 100});
    const auto plausible = static_cast<int>(std::min<int64_t>(target.past, 1 << 16));
    for (int32_t& value : target.values) {
      if (percent(share)) value = percent(70) ? size(0, plausible) : between(INT_MIN, INT_MAX);
      if (percent(share) && percent(10)) value = pick({-1, INT_MIN, INT_MAX});
    }
  }
}

int64_t Trial::raised_index(std::span<const int32_t> values) const {
  if (values.empty() || values.data() != victim_.values.data()) return -1;
  const auto [changed, was] = std::ranges::mismatch(values, healthy_);
  return changed != values.end() && *changed > *was ? changed - values.begin() : -1;
}

void Trial::judge(const std::function<void(bool)>& check_results) {
  const uint32_t faults = client.take_faults();
  if (is_ruined_) return;
  EXPECT_EQ(faults & ~(victim_.fault | victim_.side_faults), 0U);
  check_results(true);
  if (victim_.fault == 0 || (faults & victim_.fault) != 0) return;
  SCOPED_TRACE(testing::Message() << "fault " << victim_.fault << " was not raised");
  std::ranges::swap_ranges(victim_.values, healthy_);
  check_results(false);
  std::ranges::swap_ranges(victim_.values, healthy_);
}

}  // namespace mla::test
