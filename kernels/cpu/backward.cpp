// Attention's backward pass on the CPU. kernels/ops/backward/attention.hpp has its three sweeps. A
// thread takes a block of 64 query rows through tiles of 64 keys, all converted to floats.
#include <array>
#include <atomic>
#include <mutex>
#include <new>
#include <span>

#include "kernels/cpu/processor.hpp"
#include "kernels/cpu/row_masks.hpp"
#include "kernels/ops/backward/attention_steps.hpp"
#include "kernels/ops/for_each_item.hpp"

namespace mla::cpu {
namespace {

constexpr int kPairRows = 64;

// A number for each pair of a key and a query row.
using Pairs = float[kTileKeys][kPairRows];

// With an odd number of cache lines to a row, a column is spread over every set of L1.
constexpr int kFloatRowStride = kMaxDqk + Matmul::kColStep;
using FloatRows = float[kTileKeys][kFloatRowStride];
static_assert(kPairRows == kTileKeys, "FloatRows serves both");

// A block's queries, or their d_out.
struct QuerySide {
  FloatRows rows;
  float transposed[kMaxDqk][kPairRows];
  float largest[kPairRows];  // magnitude in each row
};

struct alignas(64) BackwardBuffers {
  QuerySide q;
  QuerySide d_out;
  FloatRows keys;
  FloatRows values;     // unless they are in a cache
  FloatRows gradients;  // d_q, or a tile's part of d_k or d_v
  Pairs logits;         // and then the weights
  Pairs slopes;
  Pairs dp;  // and then the gradients of the scores
};

// As Simd::matmul, but a zero in `a` leaves its row of `b` out even if that is not finite. A hidden
// pair has such a zero.
void matmul_of_seen_pairs(const Simd& simd, const Matmul& m) {
  uint32_t largest = 0;
  for (int i = 0; i < m.depth; ++i) {
    for (const float value : std::span(m.b + ptrdiff_t{i} * m.b_stride, m.cols))
      largest = max(largest, magnitude_bits(value));
  }
  if (largest < magnitude_bits(kInfinity)) return simd.matmul(m);
  for (int row = 0; row < m.rows; ++row) {
    float* sums = m.c + ptrdiff_t{row} * m.c_stride;
    if (!m.adds) std::fill_n(sums, m.cols, 0.0F);
    for (int i = 0; i < m.depth; ++i) {
      const float factor = m.a[row * m.a_row_stride + i * m.a_depth_stride];
      for (int col = 0; col < m.cols && factor != 0; ++col)
        sums[col] += factor * m.b[i * m.b_stride + col];
    }
  }
}

// A key's bounds and sums are guarded by one of these.
using KeyLocks = std::array<std::mutex, 64>;

class BlockGradients {
 public:
  BlockGradients(const AttentionBackward& b, const Simd& simd, const Split& split,
                 BackwardBuffers& buffers, KeyLocks& locks)
      : b_(b),
        p_(b.p),
        simd_(simd),
        split_(split),
        buffers_(buffers),
        locks_(locks),
        rows_(round_up(split.block.rows, Matmul::kColStep)) {
    for (int row = 0; row < split.block.rows; ++row) views_[row] = split.view(p_, row);
  }

  // The first two sweeps.
  void find_query_gradients() {
    load_queries([&](int row) { return row < split_.block.rows; });
    summarize_rows();
    for (int row = 0; row < rows_; ++row)
      std::fill_n(buffers_.gradients[row], padded(p_.d_qk), 0.0F);
    for_each_tile([&] {
      differentiate_pairs();
      matmul_of_seen_pairs(
          simd_, {buffers_.gradients[0], kFloatRowStride, buffers_.dp[0], 1, kPairRows,
                  buffers_.keys[0], kFloatRowStride, rows_, padded(p_.d_qk), keys_, true});
      raise_bounds();
    });
    for (int row = 0; row < split_.block.rows; ++row) {
      const RowIndex at = split_.block.locate(p_, row);
      b_.row(at) = summaries_[row];
      for (int col = 0; col < p_.d_qk; ++col)
        write_plain(b_.d_q.row(at), col, b_.code(),
                    summaries_[row].sees_keys() ? buffers_.gradients[row][col] : 0);
    }
  }

  // The third sweep.
  void add_key_gradients() {
    for (int row = 0; row < split_.block.rows; ++row)
      summaries_[row] = b_.row(split_.block.locate(p_, row));
    load_queries([&](int row) { return summaries_[row].sees_keys(); });
    for_each_tile([&] {
      differentiate_pairs();
      add_to_sums(KeySums::kKey, buffers_.dp, buffers_.q, p_.d_qk);
      add_to_sums(KeySums::kValue, buffers_.logits, buffers_.d_out, p_.d_v);
    });
  }

 private:
  static int padded(int width) { return round_up(width, Matmul::kColStep); }

  // Converts a row that may be in two parts, and pads it with zeros. With width 0 it reads nothing.
  void read(RowParts from, int width, float* to, int padded_width) const {
    const int first = min(width, from.rope_col);
    if (first > 0) read_floats(simd_, b_.code(), from.latent, to, first);
    if (width > first) read_floats(simd_, b_.code(), from.rope, to + first, width - first);
    std::fill(to + width, to + padded_width, 0.0F);
  }

  template <class IsWanted>
  void load_queries(IsWanted is_wanted) {
    for (int row = 0; row < rows_; ++row) {
      const RowIndex at = split_.block.locate(p_, min(row, split_.block.rows - 1));
      const auto load_side = [&](QuerySide& side, RowParts from, int width) {
        read(from, is_wanted(row) ? width : 0, side.rows[row], padded(width));
        uint32_t largest = 0;
        for (int col = 0; col < width; ++col) {
          side.transposed[col][row] = side.rows[row][col];
          largest = max(largest, magnitude_bits(side.rows[row][col]));
        }
        side.largest[row] = bit_cast<float>(largest);
      };
      load_side(buffers_.q, p_.q.row(at), p_.d_qk);
      load_side(buffers_.d_out, {b_.d_out.row(at), nullptr, p_.d_v}, p_.d_v);
    }
  }

  // Calls `body` with the logits, slopes and dP of each tile of which a row sees anything.
  template <class Body>
  void for_each_tile(Body body) {
    const KeyRun& run = split_.runs[0];
    for (int first = run.begin; first < run.end; first += kTileKeys) {
      const KeyRun tile = split_.from(p_, run, first);
      if (tile.empty()) continue;
      keys_ = round_up(min(tile.end - tile.begin, kTileKeys), Matmul::kRowStep);
      if (!load_tile(tile)) continue;
      multiply(buffers_.slopes, buffers_.keys, buffers_.q, p_.d_qk);
      multiply(buffers_.dp, p_.has_cache() ? buffers_.keys : buffers_.values, buffers_.d_out,
               p_.d_v);
      scores_to_logits();
      body();
    }
  }

  // Leaves each pair's bias in `logits`, which is -infinity if the key is hidden. A key that no row
  // sees is not read. Returns whether any is seen.
  bool load_tile(const KeyRun& tile) {
    std::array<uint64_t, kPairRows> seen{};
    uint64_t seen_by_all = p_.bias.exists() ? 0 : UINT64_MAX;
    for (int row = 0; row < split_.block.rows; ++row)
      seen_by_all &= seen[row] = views_[row].seen(tile.begin);
    const int head = p_.kv_repeats.quotient(split_.block.kv_head);
    bool is_any_seen = false;
    for (int key = 0; key < keys_; ++key) {
      const KeySlot slot = p_.sources[0].locate(tile, tile.begin + key, p_.faults);
      float* biases = buffers_.logits[key];
      bool is_seen = slot.present() && (seen_by_all >> key & 1U) != 0;
      std::fill_n(biases, rows_, -kInfinity);
      if (is_seen) {
        std::fill_n(biases, split_.block.rows, 0.0F);
      } else if (slot.present()) {
        for (int row = 0; row < split_.block.rows; ++row) {
          if ((seen[row] >> key & 1U) != 0)
            biases[row] = p_.bias.exists() ? split_.add_bias(p_, 0, row, tile.begin + key) : 0;
          is_seen = is_seen || biases[row] != -kInfinity;
        }
      }
      is_any_seen = is_any_seen || is_seen;
      sum_rows_[key] = is_seen ? b_.sums.row_of(slot, head) : -1;
      const RowIndex at{max(slot.page, 0), slot.token, head};
      read(p_.sources[0].rows.row(at), is_seen ? p_.d_qk : 0, buffers_.keys[key], padded(p_.d_qk));
      if (!p_.has_cache())
        read({p_.values.row(at), nullptr, p_.d_v}, is_seen ? p_.d_v : 0, buffers_.values[key],
             p_.d_v);
    }
    return is_any_seen;
  }

  void multiply(Pairs& pairs, const FloatRows& keys, const QuerySide& side, int width) const {
    simd_.matmul({pairs[0], kPairRows, keys[0], kFloatRowStride, 1, side.transposed[0], kPairRows,
                  keys_, rows_, width});
  }

  // Takes the scores from `slopes`. Without soft-capping, the loop is one that vectorizes.
  void scores_to_logits() {
    const float scale = p_.scale_log2;
    for (int key = 0; key < keys_; ++key) {
      float* logits = buffers_.logits[key];
      float* slopes = buffers_.slopes[key];
      for (int row = 0; row < rows_ && p_.softcap_log2 > 0; ++row) {
        const Logit logit(p_, slopes[row]);
        logits[row] = logit.with_bias(logits[row]);
        slopes[row] = logit.slope();
      }
      if (p_.softcap_log2 > 0) continue;
      for (int row = 0; row < rows_; ++row) {
        const float logit2 = slopes[row] * scale + logits[row];
        logits[row] = logits[row] == -kInfinity ? -kInfinity : logit2;
        slopes[row] = scale * kLn2;
      }
    }
  }

  using RowFloats = std::array<float, kPairRows>;

  // `maxima` must be finite for a row that sees none of the tile.
  void logits_to_weights(const RowFloats maxima) {
    for (int key = 0; key < keys_; ++key) {
      for (int row = 0; row < rows_; ++row) buffers_.logits[key][row] -= maxima[row];
      simd_.exponentiate(buffers_.logits[key], rows_);
    }
  }

  // The first sweep: an online softmax for each row.
  void summarize_rows() {
    RowFloats maxima;
    maxima.fill(-FLT_MAX);
    std::array<double, kPairRows> weights{};
    std::array<double, kPairRows> weighted_dp{};
    for_each_tile([&] {
      RowFloats factors = maxima;
      for (int key = 0; key < keys_; ++key) {
        for (int row = 0; row < rows_; ++row)
          maxima[row] = max(maxima[row], buffers_.logits[key][row]);
      }
      logits_to_weights(maxima);
      for (int row = 0; row < rows_; ++row) factors[row] -= maxima[row];
      simd_.exponentiate(factors.data(), rows_);
      for (int row = 0; row < rows_; ++row) {
        weights[row] *= factors[row];
        weighted_dp[row] *= factors[row];
      }
      for (int key = 0; key < keys_; ++key) {
        for (int row = 0; row < rows_; ++row) {
          const float weight = buffers_.logits[key][row];
          const float dp = buffers_.dp[key][row];
          weights[row] += weight;
          weighted_dp[row] += double{weight} * (weight == 0 ? 0.0F : dp);
        }
      }
    });
    for (int row = 0; row < split_.block.rows; ++row)
      summaries_[row] =
          b_.finish_row(split_.block.locate(p_, row), maxima[row], weights[row], weighted_dp[row]);
  }

  // Leaves each pair's weight in the output in `logits`, and the gradient of its score in `dp`.
  void differentiate_pairs() {
    RowFloats maxima{};
    for (int row = 0; row < rows_; ++row) maxima[row] = summaries_[row].max2;
    logits_to_weights(maxima);
    for (int row = 0; row < rows_; ++row) {
      const RowGradient summary = summaries_[row];
      for (int key = 0; key < keys_; ++key) {
        const float weight = buffers_.logits[key][row];
        buffers_.dp[key][row] =
            summary.d_score(weight, buffers_.dp[key][row], buffers_.slopes[key][row]);
        buffers_.logits[key][row] = summary.output_weight(weight);
      }
    }
  }

  std::mutex& lock_of(int key) const { return locks_[sum_rows_[key] % locks_.size()]; }

  void raise_bounds() {
    // The third sweep reads a row that sees no key as zeros.
    RowFloats largest_q{};
    RowFloats largest_d_out{};
    for (int row = 0; row < rows_; ++row) {
      if (!summaries_[row].sees_keys()) continue;
      largest_q[row] = buffers_.q.largest[row];
      largest_d_out[row] = buffers_.d_out.largest[row];
    }
    for (int key = 0; key < keys_; ++key) {
      if (sum_rows_[key] < 0) continue;
      const auto raise = [&](KeySums::Part part, const Pairs& factors, const RowFloats& largest) {
        uint32_t own = 0;
        for (int row = 0; row < rows_; ++row)
          own = max(own,
                    factors[key][row] == 0 ? 0 : magnitude_bits(factors[key][row] * largest[row]));
        const std::scoped_lock lock(lock_of(key));
        uint32_t& bound = *b_.sums.bound(sum_rows_[key], part);
        bound = max(bound, own);
      };
      raise(KeySums::kKey, buffers_.dp, largest_q);
      raise(KeySums::kValue, buffers_.logits, largest_d_out);
    }
  }

  void add_to_sums(KeySums::Part part, const Pairs& factors, const QuerySide& side, int width) {
    matmul_of_seen_pairs(simd_, {buffers_.gradients[0], kFloatRowStride, factors[0], kPairRows, 1,
                                 side.rows[0], kFloatRowStride, keys_, padded(width), rows_});
    for (int key = 0; key < keys_; ++key) {
      if (sum_rows_[key] < 0) continue;
      const FixedPoint fixed(*b_.sums.bound(sum_rows_[key], part));
      if (!fixed.is_finite()) continue;
      uint64_t* sums = b_.sums.sums(sum_rows_[key], part);
      const std::scoped_lock lock(lock_of(key));
      for (int col = 0; col < width; ++col) sums[col] += fixed.encode(buffers_.gradients[key][col]);
    }
  }

  const AttentionBackward& b_;
  const Problem& p_;
  const Simd& simd_;
  const Split& split_;
  BackwardBuffers& buffers_;
  KeyLocks& locks_;
  int rows_;      // of the block, with padding
  int keys_ = 0;  // of the tile, with padding
  std::array<RowView, kPairRows> views_{};
  std::array<RowGradient, kPairRows> summaries_{};
  std::array<int64_t, kTileKeys> sum_rows_{};  // each key's row in KeySums, or -1 if it is not seen
};

const Simd& widest_simd() {
#ifdef __x86_64__
  static const Simd& widest = lacks_avx512().empty() ? kAvx512Simd
                              : lacks_avx2().empty() ? kAvx2Simd
                                                     : kPortableSimd;
  return widest;
#else
  return kPortableSimd;
#endif
}

void run_backward(const AttentionBackward& call, Device& device, void* /*stream*/) {
  KeyLocks locks;
  const auto sweep = [&](const AttentionBackward& b) {
    for (const auto pass :
         {&BlockGradients::find_query_gradients, &BlockGradients::add_key_gradients}) {
      // Later tasks come first, since a causal mask makes them the longest.
      std::atomic<int> left = b.tasks(kPairRows);
      parallel_for(device, min(left.load(), device.properties().compute_units), [&](int worker) {
        auto& buffers = *new (b.scratch + worker * sizeof(BackwardBuffers)) BackwardBuffers;
        for (int index = --left; index >= 0; index = --left) {
          for (auto task = b.task(index, kPairRows); !task.rows.empty();) {
            Split split;
            if (b.take_block(task, kPairRows, split))
              (BlockGradients(b, widest_simd(), split, buffers, locks).*pass)();
          }
        }
      });
    }
  };
  differentiate_attention(call, sweep, ForEachItem{device});
}

}  // namespace

Kernel backward_kernel() {
  // Loading makes the choice of instructions, since that allocates.
  const auto load_simd = [](Device& /*device*/) {
    widest_simd();
    return std::string();
  };
  return {"cpu_backward", "attention's gradients: threads, and the widest vectors", Platform::kCpu,
          load_simd,
          Steps<AttentionBackward>{
              kPortableBackward, run_backward, [](const AttentionBackward&, const Device& device) {
                return device.properties().compute_units * sizeof(BackwardBuffers);
              }}};
}

}  // namespace mla::cpu
