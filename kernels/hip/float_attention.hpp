// The float form of the portable kernel: the mainloop and epilogue of one split. It multiplies with
// float32 FMAs.
//
// A block has 16 query rows, and 16 threads for each. Those threads divide the columns of Q and O,
// which stay in registers, and each takes the softmax of one of a tile's 16 keys. Smem holds that
// tile, dequantized. For each tile, a first barrier publishes which keys any row sees and ends the
// use of the tile before, and a second publishes the tile. Keys that no row sees are not read.
//
// The panels of a wide key take turns in the tile, each between two barriers.
#pragma once

#include "kernels/common/numeric/q8.hpp"
#include "kernels/common/scheduler/float_results.hpp"
#include "kernels/gpu/block_scan.hpp"
#include "kernels/gpu/team_sums.hpp"
#include "kernels/hip/scheduler.hpp"

namespace mla::gpu::hip::floats {

inline constexpr int kSide =
    16;  // the rows of a block, the keys of a tile, and the threads of a row
inline constexpr int kThreads = kSide * kSide;
inline constexpr int kStepCols =
    kSide * kQuadValues;  // a row's threads take this many columns at once
inline constexpr int kQuerySteps = kMaxDqk / kStepCols;
inline constexpr int kValueSteps = kMaxDv / kStepCols;

struct SharedStorage {
  Quad tile[kSide][kMaxDqk / kQuadValues];
  uint32_t bits_by_wave[kThreads / kWaveLanes];
  BlockScheduler scheduler;

  // Returns the OR of the words of all the block's waves. It has one barrier, and another must come
  // before the next call.
  MLA_DEVICE uint32_t or_over_waves(uint32_t bits) {
    if (lane_index() == 0) bits_by_wave[thread_index() / kWaveLanes] = bits;
    __syncthreads();
    MLA_UNROLL
    for (const uint32_t others : bits_by_wave) bits |= others;
    return bits;
  }
};

// Dequantizes eight values from column `col` of a row of `width`. Those past its end are 0.
MLA_DEVICE Values read_values(const QuantizedTensor& tensor, RowIndex at, int col, int width) {
  if (tensor.format == Format::kQ8) return read_q8(tensor.latent.row(at), col);
  const QuantizedRow row(tensor, at);
  Values values;
  if (tensor.format == Format::kFloat) {
    MLA_UNROLL
    for (int i = 0; i < kChunkValues; ++i)
      values.at[i] = col + i < width ? *reinterpret_cast<const float*>(row.column(col + i)) : 0;
    return values;
  }
  values = decode(row.load(col, width, false), row.code(col), row.scheme());
  return row.is_scaled(col) ? scaled(values, row.scale(col)) : values;
}

template <int kPanels>
class FloatAttention {
 public:
  MLA_DEVICE FloatAttention(const Problem& p, SharedStorage& smem)
      : p_(p), smem_(smem), split_(smem.scheduler.split) {}

  MLA_DEVICE void run(const Schedule& s) {
    MLA_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      if (panel > 0) __syncthreads();
      load_row(p_.q, split_.block.locate(p_, row_), row_ < split_.block.rows, false, panel);
      __syncthreads();
      MLA_UNROLL
      for (int step = 0; step < depth_steps(panel); ++step)
        q_[panel * kValueSteps + step] = scaled(own_columns(row_, step), 1);
    }
    MLA_NO_UNROLL
    for (int source = 0; source < p_.source_count; ++source)
      mainloop(p_.sources[source], split_.runs[source]);
    if (row_ < split_.block.rows) epilogue(s);
  }

 private:
  MLA_DEVICE static constexpr int depth_steps(int panel) {
    return panel + 1 < kPanels ? kValueSteps : kQuerySteps;
  }

  MLA_DEVICE const Quad& own_columns(int tile_row, int step) const {
    return smem_.tile[tile_row][step * kSide + part_];
  }

  // Fills this thread's row of the tile with a panel. With `has_value`, a key's separate V goes in
  // from column kSeparateCols. Every other column is 0.
  MLA_DEVICE void load_row(const QuantizedTensor& tensor, RowIndex at, bool present, bool has_value,
                           int panel) {
    const int skipped = panel * kMaxDv;
    MLA_NO_UNROLL
    for (int col = part_ * kChunkValues; col < depth_steps(panel) * kStepCols;
         col += kSide * kChunkValues) {
      Values values{};
      if (present && skipped + col < p_.d_qk) {
        values = read_values(tensor, at, skipped + col, p_.d_qk);
      } else if (present && has_value && col >= kSeparateCols && col - kSeparateCols < p_.d_v) {
        values = decode(QuantizedRow(p_.values.row(at)).load(col - kSeparateCols, p_.d_v, false),
                        tensor.scheme.latent, tensor.scheme);
      }
      MLA_UNROLL
      for (int i = 0; i < kChunkValues; ++i)
        smem_.tile[row_][(col + i) / kQuadValues].at[i % kQuadValues] = values.at[i];
    }
  }

  MLA_DEVICE void mainloop(const KeySource& source, const KeyRun& run) {
    const int end = uniform(run.end);
    int key = uniform(run.begin);
    if (key >= end) return;
    const RowView view = split_.view(p_, row_);
    MLA_NO_UNROLL
    for (; key < end; key += kSide) {
      const KeyRun keys = split_.from(p_, run, key);
      float bias2 = -kInfinity;  // of this thread's row and key, which is hidden unless it is set
      if (row_ < split_.block.rows && (view.seen(keys.begin) >> part_ & 1U) != 0 &&
          source.locate(keys, keys.begin + part_, p_.faults).present())
        bias2 = p_.bias.exists() ? split_.add_bias(p_, 0, row_, keys.begin + part_) : 0;

      const LaneBits lanes = lanes_where(bias2 != -kInfinity);
      uint32_t seen = 0;  // a bit for each key that any row sees
      MLA_UNROLL
      for (int lane = 0; lane < kWaveLanes; lane += kSide)
        seen |= static_cast<uint16_t>(lanes >> lane);
      seen = smem_.or_over_waves(seen);
      const auto load_keys = [&](int panel) MLA_INLINE_LAMBDA {
        if (seen != 0) {
          const KeySlot slot = source.locate(keys, keys.begin + row_, p_.faults);
          load_row(
              source.rows, {slot.page, slot.token, p_.kv_repeats.quotient(split_.block.kv_head)},
              slot.present() && (seen >> row_ & 1U) != 0, kPanels == 1 && !p_.has_cache(), panel);
        }
        __syncthreads();
      };
      const bool sees_any = any_lane(bias2 != -kInfinity);
      float sums[kSide] = {};
      MLA_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        if (panel > 0) __syncthreads();
        load_keys(panel);
        if (sees_any) add_scores(sums, panel);
      }
      const float weight = sees_any ? weight_of(sum_transposed(sums), bias2) : 0;
      MLA_UNROLL
      for (int panel = kPanels - 1; panel >= 0; --panel) {
        if (panel + 1 < kPanels) {
          __syncthreads();
          load_keys(panel);
        }
        if (sees_any) accumulate(weight, panel);
      }
    }
  }

  // Adds the products of this thread's columns of a panel to its row's score for each key.
  MLA_DEVICE void add_scores(float (&sums)[kSide], int panel) const {
    MLA_UNROLL
    for (int step = 0; step < depth_steps(panel); ++step) {
      const int of_all = panel * kValueSteps + step;
      if (of_all * kStepCols >= p_.d_qk) break;
      MLA_UNROLL
      for (int key = 0; key < kSide; ++key) {
        const Quad values = own_columns(key, step);
        MLA_UNROLL
        for (int i = 0; i < kQuadValues; ++i)
          sums[key] = fmaf(q_[of_all].at[i], values.at[i], sums[key]);
      }
      keep_order();
    }
  }

  // Advances the row's online softmax by a tile, and returns the weight of this thread's key.
  MLA_DEVICE float weight_of(float score, float bias2) {
    float logit2 = score * p_.scale_log2;
    if (p_.softcap_log2 > 0)
      logit2 = soft_capped(logit2, p_.softcap_log2, [](float x) { return fast_exp2(x); });
    logit2 = bias2 == -kInfinity ? bias2 : logit2 + bias2;

    Softmax tile{max_};
    const float factor =
        tile.raise_max(over_lanes<kSide>(logit2, [](float a, float b) { return fmaxf(a, b); }));
    const float weight = tile.add(logit2);
    max_ = tile.max;
    sum_ = sum_ * factor + over_lanes<kSide>(weight, [](float a, float b) { return a + b; });
    MLA_UNROLL
    for (Quad& columns : out_) columns = scaled(columns, factor);
    return weight;
  }

  // O += P V. A hidden key is left out, since 0 times its values may be NaN.
  MLA_DEVICE void accumulate(float own_weight, int panel) {
    const int first_step = p_.has_cache() ? 0 : kSeparateCols / kStepCols;
    MLA_NO_UNROLL
    for (int key = 0; key < kSide; ++key) {
      const float weight = shuffle_xor(own_weight, key ^ part_);
      MLA_UNROLL
      for (int step = 0; step < kValueSteps; ++step) {
        const int of_all = panel * kValueSteps + step;
        if (weight == 0 || of_all * kStepCols >= p_.d_v) break;
        const Quad values = own_columns(key, first_step + step);
        MLA_UNROLL
        for (int i = 0; i < kQuadValues; ++i)
          out_[of_all].at[i] = fmaf(weight, values.at[i], out_[of_all].at[i]);
      }
    }
  }

  MLA_DEVICE void epilogue(const Schedule& s) const {
    const RowEnd end = Softmax{max_, static_cast<float>(sum_)}.finish(split_.sink_logit(p_, row_));
    const int panels = kPanels > 1 ? value_panels(p_.d_v) : 1;
    auto* partial = s.partial<FloatPartialRow>(max(split_.partial_row + row_, 0), 0, panels);
    const RowIndex at = split_.block.locate(p_, row_);
    const int first_col = unhoisted_thread_index() % kSide * kQuadValues;
    MLA_UNROLL
    for (int i = 0; i < kPanels * kValueSteps * kQuadValues; ++i) {
      const int col = i / kQuadValues * kStepCols + first_col + i % kQuadValues;
      const float value = out_[i / kQuadValues].at[i % kQuadValues] * end.normalizer;
      if (col >= p_.d_v) continue;
      if (split_.is_partial()) {
        partial[i / kQuadValues / kValueSteps].values[col % kMaxDv] = value;
      } else {
        store_floats(p_, at, col, &value, 1);
      }
    }
    if (part_ != 0) return;
    if (split_.is_partial()) partial[0].lse2 = partial[panels - 1].lse2 = end.lse2;
    split_.store_statistics(p_, s, row_, end.lse2, max_);
  }

  const Problem& p_;
  SharedStorage& smem_;
  const Split& split_;
  int row_ = thread_index() / kSide;
  int part_ = thread_index() % kSide;
  float max_ = -kInfinity;
  double sum_ = 0;  // a float would lose the small weights that follow a leading key
  Quad q_[(kPanels - 1) * kValueSteps + kQuerySteps];
  Quad out_[kPanels * kValueSteps] = {};
};

}  // namespace mla::gpu::hip::floats
