// Top-k on a GPU. A block takes one row, and reads it again from cache in every pass. Each thread
// has the counts of four digits. The last pass leaves each thread a run of positions as bits, so
// that the list comes out in order.
//
// Smem holds those counts, the waves' sums, and the digit that a pass has found. The
// barriers of a pass separate counting, summing, and finding that digit.
#include <algorithm>
#include <array>

#include "kernels/gpu/block_scan.hpp"
#include "kernels/gpu/dependent_launch.hpp"
#include "kernels/ops/topk/topk.hpp"
#include "src/runtime/gpu_launch.hpp"

namespace mla::gpu {
namespace {

template <int kDigitBits>
class RowSearch {
 public:
  static constexpr int kOwnDigits = 4;
  static constexpr int kThreads = (1 << kDigitBits) / kOwnDigits;

  struct SharedStorage {
    // The histogram. Its last few bins take the scores outside the range, which is faster than
    // branching around them.
    Vector<int, kOwnDigits> counts[kThreads + kWaveLanes / kOwnDigits];
    BlockScan<kThreads> digits;
    BlockScan<kThreads> ties;
    BlockScan<kThreads> chosen;
    struct {
      int digit;
      int above;
      int count;
    } found;
  };

  MLA_DEVICE RowSearch(const Topk& t, int row)
      : scores_(t.scores + row * t.scores_stride), length_(t.length(row)), threshold_(t.k) {}

  MLA_DEVICE void find_threshold() {
    auto& smem = smem_as<SharedStorage>();
    const int own = kThreads - 1 - thread_index();
    smem.counts[own] = {};
    __syncthreads();
    for (int count = length_; threshold_.is_unsettled(count);) {
      count_digits(reinterpret_cast<int*>(smem.counts));
      __syncthreads();
      const Vector<int, kOwnDigits> counts = smem.counts[own];
      smem.counts[own] = {};
      Prefix above = smem.digits.sum(counts.at[0] + counts.at[1] + counts.at[2] + counts.at[3]);
      if (above.total <= threshold_.wanted()) return;
      MLA_UNROLL
      for (int i = kOwnDigits - 1; i >= 0; above.before += counts.at[i--]) {
        if (above.before < threshold_.wanted() &&
            above.before + counts.at[i] >= threshold_.wanted())
          smem.found = {own * kOwnDigits + i, above.before, counts.at[i]};
      }
      __syncthreads();
      count = smem.found.count;
      threshold_.narrow(smem.found.digit, smem.found.above);
    }
  }

  // Writes the chosen positions in order, and returns their number.
  MLA_DEVICE int list(int32_t* positions, int k) const {
    auto& smem = smem_as<SharedStorage>();
    int wanted = threshold_.wanted();
    int listed = 0;
    MLA_NO_UNROLL
    for (int first = 0; first < length_; first += kThreads * kWaveLanes) {
      const int wave_runs = min(round_up(ceil_div(length_ - first, kThreads), kAtOnce), kWaveLanes);
      const int begin = first + wave_index() * wave_runs * kWaveLanes;
      auto [bits, ties] = classify(begin, wave_runs);
      const Prefix tied = smem.ties.sum(count_bits(ties));
      for (int taken = tied.before; ties != 0 && taken < wanted; ++taken, ties &= ties - 1)
        bits |= ties & -ties;
      const Prefix chosen = smem.chosen.sum(count_bits(bits));
      // More than k can be chosen only if something overwrites the scores during the call.
      for (int next = listed + chosen.before; bits != 0 && next < k; bits &= bits - 1)
        positions[next++] = begin + lane_index() * kWaveLanes + count_bits((bits & -bits) - 1);
      wanted -= tied.total;
      listed += chosen.total;
    }
    return min(listed, k);
  }

 private:
  static constexpr int kAtOnce = 8;
  using Ranks = Vector<uint32_t, kAtOnce>;

  // Loads the ranks of the wave's next kAtOnce runs of kWaveLanes scores.
  MLA_DEVICE Ranks load_ranks(int first) const {
    const float* own = scores_ + first + lane_index();
    float scores[kAtOnce];
    if (first + kAtOnce * kWaveLanes <= length_) {
      MLA_UNROLL
      for (int i = 0; i < kAtOnce; ++i) scores[i] = own[i * kWaveLanes];
    } else {
      MLA_UNROLL
      for (int i = 0; i < kAtOnce; ++i)
        scores[i] =
            i * kWaveLanes < length_ - first - lane_index() ? own[i * kWaveLanes] : -kInfinity;
    }
    Ranks ranks;
    MLA_UNROLL
    for (int i = 0; i < kAtOnce; ++i) ranks.at[i] = rank_of(scores[i]);
    return ranks;
  }

  MLA_DEVICE void count_digits(int* counts) const {
    const int spare = kThreads * kOwnDigits + lane_index();
    MLA_NO_UNROLL
    for (int first = wave_index() * kAtOnce * kWaveLanes; first < length_;
         first += kAtOnce * kThreads) {
      const Ranks ranks = load_ranks(first);
      MLA_UNROLL
      for (const uint32_t rank : ranks.at)
        atomicAdd(counts + (threshold_.holds(rank) ? threshold_.digit(rank) : spare), 1);
    }
  }

  struct Classes {
    LaneBits above = 0;
    LaneBits within = 0;
  };

  // Classifies the wave's runs of scores. Lane i gets the bits of run i.
  MLA_DEVICE Classes classify(int begin, int runs) const {
    Classes own;
    MLA_NO_UNROLL
    for (int run = 0; run < runs && begin + run * kWaveLanes < length_; run += kAtOnce) {
      const Ranks ranks = load_ranks(begin + run * kWaveLanes);
      MLA_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const Classes all{lanes_where(threshold_.is_below(ranks.at[i])),
                          lanes_where(threshold_.holds(ranks.at[i]))};
        if (lane_index() - run == i) own = all;
      }
    }
    return own;
  }

  const float* scores_;
  int length_;
  Threshold<kDigitBits> threshold_;
};

template <class Search>
__global__ __launch_bounds__(Search::kThreads) void search_kernel(const Topk t) {
  wait_for_prior_kernel();
  allow_next_kernel();
  const int row = spread_index();
  if (row >= t.rows) return;
  Search search(t, row);
  search.find_threshold();
  int32_t* list = t.indices + row * t.indices_stride;
  const int count = search.list(list, t.k);
  if (thread_index() == 0 && t.counts != nullptr) t.counts[row] = count;
  MLA_NO_UNROLL
  for (int i = count + thread_index(); i < t.k; i += Search::kThreads) list[i] = -1;
  if (t.tables == nullptr) return;
  // Positions are turned into slots in a separate loop. Inside list(), every lookup would wait for
  // the one before.
  __syncthreads();
  for (int i = thread_index(); i < count; i += Search::kThreads) list[i] = t.slot(row, list[i]);
}

struct Form {
  void (*kernel)(Topk);
  int threads;
  size_t smem_bytes;
};

template <class Search>
Form form_of() {
  return {search_kernel<Search>, Search::kThreads, sizeof(typename Search::SharedStorage)};
}

std::array<Form, 3> forms() {
  return {form_of<RowSearch<8>>(), form_of<RowSearch<10>>(), form_of<RowSearch<12>>()};
}

std::string load(Device& device) { return gpu::load_all(device, forms()); }

void run(const Topk& t, Device& device, void* stream) {
  constexpr int kAmpleScores = 16;  // scores for each thread
  const std::array all = forms();
  const Form form = *std::find_if(all.begin(), all.end() - 1, [&](const Form& each) {
    return t.len <= kAmpleScores * each.threads;
  });
  gpu::launch(device, stream, {gpu::spread(t.rows), form.threads, form.smem_bytes}, form.kernel, t);
}

}  // namespace

Kernel topk_kernel() {
  return {"hip_topk", "top-k: a radix search, with a block for each row", gpu::kPlatform, load,
          Steps<Topk>{kPortableTopk, run}};
}

}  // namespace mla::gpu
