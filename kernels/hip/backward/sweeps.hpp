// The three sweeps of the portable backward pass, each of which takes a block of 64 query rows
// through all their keys. kernels/ops/backward/attention.hpp says what they compute.
//
// products.hpp leaves a tile's S and dP in smem. Each thread then takes 16 pairs of its own query
// row, and a barrier publishes the dS and P that replace them.
#pragma once

#include "kernels/gpu/team_sums.hpp"
#include "kernels/hip/backward/products.hpp"

namespace mla::gpu::hip::backward {

inline constexpr int kStepCols = kHalves * kSliceCols;  // the columns of one Weights::add_to()

struct SharedStorage {
  Tiles tiles;
  // Each of a tile's keys' row among the KeySums, or -1 if it is absent. Tiles take turns with the
  // two arrays, so that the barriers of the products protect them.
  int64_t key_rows[2][kSide];
  float largest[2][kSide];  // the largest magnitude in each query row's q, and in its d_out
  AttentionBackward::Task task;
  Split split;
};

MLA_DEVICE uint32_t larger_bits(uint32_t a, uint32_t b) { return max(a, b); }

// What all the sweeps do with a block's rows.
template <class T>
class Sweep {
 protected:
  MLA_DEVICE Sweep(const AttentionBackward& b, const Split& split, bool aligned)
      : call_(b), split_(split), aligned_(aligned) {}

  MLA_DEVICE const AttentionBackward& call() const { return unhoisted_first_parameter(call_); }
  MLA_DEVICE const Problem& p() const { return call().p; }
  MLA_DEVICE static SharedStorage& smem() { return smem_as<SharedStorage>(); }
  MLA_DEVICE static Pairs& pairs(int index) { return smem().tiles.pairs[index]; }
  MLA_DEVICE const int64_t* key_rows() const { return smem().key_rows[turn_]; }

  MLA_DEVICE int rows() const { return split_.block.rows; }
  MLA_DEVICE RowIndex locate(int row) const {
    return split_.block.locate(p(), min(row, rows() - 1));
  }
  MLA_DEVICE int kv_head() const { return p().kv_repeats.quotient(split_.block.kv_head); }

  // These two give the rows that this thread loads.
  MLA_DEVICE TwoRows query() const {
    const int row = own_row();
    return {{p().q.row(locate(row)), row < rows() ? p().d_qk : 0},
            GlobalRow::of(call().d_out, locate(row), row < rows() ? p().d_v : 0)};
  }
  MLA_DEVICE TwoRows key() const {
    const RowIndex at{max(slot_.page, 0), slot_.token, kv_head()};
    const GlobalRow k{p().sources[0].rows.row(at), slot_.present() ? p().d_qk : 0};
    return {k, GlobalRow::of(p().values, at, slot_.present() && !p().has_cache() ? p().d_v : 0)};
  }

  // Calls `body` for each tile of keys, once its S and dP are in smem.
  template <class Body>
  MLA_DEVICE void for_each_tile(Body body) {
    MLA_NO_UNROLL
    for (int first = uniform(split_.runs[0].begin); first < uniform(split_.runs[0].end);
         first += kSide) {
      const KeyRun tile = split_.from(p(), split_.runs[0], first);
      if (any_lane(tile.empty())) continue;
      turn_ ^= 1;
      position_ = uniform(tile.begin);
      slot_ = p().sources[0].locate(tile, tile.begin + own_row(), p().faults);
      if (own_part() == 0)
        smem().key_rows[turn_][own_row()] =
            slot_.present() ? call().sums.row_of(slot_, kv_head()) : -1;
      multiply_pairs<T>(p(), aligned_, query(), key(), uniform(rows()), smem().tiles);
      body();
    }
  }

  // Calls visit(key, logit2, slope) for this thread's pairs. A hidden one has a logit of -infinity.
  template <class Visit>
  MLA_DEVICE void for_each_pair(Visit visit) const {
    const int row = own_row();
    const uint64_t seen = row < rows() ? split_.view(p(), row).seen(position_) : 0;
    const auto is_seen = [&](int key) MLA_INLINE_LAMBDA {
      return (seen >> key & 1U) != 0 && key_rows()[key] >= 0;
    };
    if (p().bias.exists() || p().softcap_log2 > 0) {
      MLA_NO_UNROLL
      for (int key = own_part(); key < kSide; key += kRowThreads) {
        float bias2 = -kInfinity;
        if (is_seen(key))
          bias2 = p().bias.exists() ? split_.add_bias(p(), 0, row, position_ + key) : 0;
        const Logit logit(p(), pairs(0).at[row][key]);
        visit(key, logit.with_bias(bias2), logit.slope());
      }
      return;
    }
    // This loop is short enough to unroll, and its pairs then do not wait for each other.
    const float scale = p().scale_log2;
    constexpr int kAtOnce = 4;
    MLA_NO_UNROLL
    for (int first = own_part(); first < kSide; first += kAtOnce * kRowThreads) {
      float logits[kAtOnce];
      MLA_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const int key = first + i * kRowThreads;
        const float logit2 = rounded_logit(pairs(0).at[row][key], scale);
        logits[i] = is_seen(key) ? logit2 : -kInfinity;
      }
      MLA_UNROLL
      for (int i = 0; i < kAtOnce; ++i) visit(first + i * kRowThreads, logits[i], scale * kLn2);
    }
  }

  MLA_DEVICE static float weight_of(float logit2, float max2) {
    return logit2 == -kInfinity ? 0.0F : fast_exp2(logit2 - max2);
  }

  // Replaces S by dS and dP by P. It ends with a barrier.
  MLA_DEVICE void differentiate_softmax() const {
    const int own = own_row();
    const RowGradient row = call().row(locate(own));
    for_each_pair([&](int key, float logit2, float slope) MLA_INLINE_LAMBDA {
      const float weight = row.sees_keys() ? weight_of(logit2, row.max2) : 0.0F;
      pairs(0).at[own][key] = row.d_score(weight, pairs(1).at[own][key], slope);
      pairs(1).at[own][key] = row.output_weight(weight);
    });
    __syncthreads();
  }

  const AttentionBackward& call_;
  const Split& split_;
  bool aligned_;
  int turn_ = 0;
  int position_ = 0;  // of the tile's first key
  KeySlot slot_{};    // of the key that this thread loads
};

template <class T>
class RowStatistics : Sweep<T> {
 public:
  MLA_DEVICE RowStatistics(const AttentionBackward& b, const Split& split, bool aligned)
      : Sweep<T>(b, split, aligned) {}

  MLA_DEVICE void run() {
    Softmax softmax;
    double weights = 0;  // this and the next are sums over this thread's keys
    double weighted_dp = 0;
    const auto raise_max = [&](float logit2) MLA_INLINE_LAMBDA {
      const float factor = softmax.raise_max(logit2);
      weights *= factor;
      weighted_dp *= factor;
    };
    this->for_each_tile([&]() MLA_INLINE_LAMBDA {
      const int row = own_row();
      float* logits = this->pairs(0).at[row];
      float top = -kInfinity;
      this->for_each_pair([&](int key, float logit2, float /*slope*/)
                              MLA_INLINE_LAMBDA { top = fmaxf(top, logits[key] = logit2); });
      raise_max(over_lanes<kRowThreads>(top, [](float x, float y) { return fmaxf(x, y); }));
      MLA_UNROLL_TWICE
      for (int key = own_part(); key < kSide; key += kRowThreads) {
        const float weight = this->weight_of(logits[key], softmax.max);
        weights += weight;
        weighted_dp += double{weight} * (weight == 0 ? 0.0F : this->pairs(1).at[row][key]);
      }
    });
    const auto add = [](double x, double y) { return x + y; };
    const RowIndex at = this->locate(own_row());
    const RowGradient row =
        this->call().finish_row(at, softmax.max, over_lanes<kRowThreads>(weights, add),
                                over_lanes<kRowThreads>(weighted_dp, add));
    if (own_row() < this->rows() && own_part() == 0) this->call().row(at) = row;
  }
};

// This sweep also finds the bounds of the keys' sums.
template <class T>
class QueryGradients : Sweep<T> {
  using Sweep<T>::call;
  using Sweep<T>::p;
  using Sweep<T>::smem;

 public:
  MLA_DEVICE QueryGradients(const AttentionBackward& b, const Split& split, bool aligned)
      : Sweep<T>(b, split, aligned) {}

  MLA_DEVICE void run() {
    const TwoRows own = this->query();
    const float largest[2] = {largest_in(own.score_part, p().d_qk),
                              largest_in(own.value_part, p().d_v)};
    if (own_part() < 2)
      smem().largest[own_part()][own_row()] = own_part() == 0 ? largest[0] : largest[1];
    MLA_NO_UNROLL
    for (int col = 0; col < p().d_qk; col += kSteps * kStepCols) sum_columns(col);
  }

 private:
  // The steps of d_q's columns that the registers hold. A wider one takes several sweeps.
  static constexpr int kSteps = MLA_GPU_CUDA || MLA_CDNA > 0 ? 3 : kWaveLanes / 32;

  MLA_DEVICE float largest_in(const GlobalRow& row, int width) const {
    uint32_t bits = 0;
    MLA_NO_UNROLL
    for (int col = own_part() * kChunkValues; col < width; col += kRowThreads * kChunkValues) {
      MLA_UNROLL
      for (const uint32_t pair : row.load(col, this->aligned_).at)
        bits = max(bits, max(pair & 0x7fffU, pair >> 16 & 0x7fffU));
    }
    return T::decode(static_cast<uint16_t>(over_lanes<kRowThreads>(bits, larger_bits)));
  }

  // A row's dS sums to about 0, so what its keys have in common cancels in d_q. The rounding of dS
  // would not, and a second term makes up for that.
  MLA_DEVICE void sum_columns(int first_col) {
    OutputTile sums[kSteps][kWaveUnits];
    OperandScale<T> scales[kLaneLines];
    this->for_each_tile([&]() MLA_INLINE_LAMBDA {
      this->differentiate_softmax();
      if (first_col == 0) raise_bounds();
      const Weights<T, false, 2> d_scores(
          this->pairs(0), scales, [&](int line, float factor) MLA_INLINE_LAMBDA {
            MLA_UNROLL
            for (int i = 0; i < kSteps * kWaveUnits; ++i)
              sums[i / kWaveUnits][i % kWaveUnits].rescale(line, factor);
          });
      const GlobalRow key = this->key().score_part;
      MLA_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const int col = first_col + step * kStepCols;
        if (col < p().d_qk)
          d_scores.add_to(sums[step], key, col, this->aligned_, wave_row() < uniform(this->rows()),
                          smem().tiles);
      }
    });
    const RowForm form{Rounding::kNearestEven, this->aligned_, p().d_qk};
    MLA_UNROLL
    for (int line = 0; line < kLaneLines; ++line) {
      const int row = wave_row() + Mma::line(line);
      char* to = call().d_q.row(this->locate(row));
      MLA_UNROLL
      for (int i = 0; i < kSteps * kWaveUnits; ++i) {
        const int step = i / kWaveUnits;
        const OutputTile::Row values = sums[step][i % kWaveUnits].row(
            line, first_col + step * kStepCols + half_of(i % kWaveUnits) * kSliceCols);
        if (row < this->rows())
          values.template store_whole<T, false>(form, scales[line].inverse(), to);
        keep_order();
      }
    }
  }

  // A key will get each query row's q times dS, and its d_out times P. Here a key has the threads
  // that load it.
  MLA_DEVICE void raise_bounds() const {
    const int key = own_row();
    MLA_NO_UNROLL
    for (int part = 0; part < 2; ++part) {
      uint32_t bound = 0;
      MLA_UNROLL_TWICE
      for (int row = own_part(); row < kSide; row += kRowThreads) {
        const float factor = this->pairs(part).at[row][key];
        bound = max(bound, factor == 0 ? 0 : magnitude_bits(factor * smem().largest[part][row]));
      }
      bound = over_lanes<kRowThreads>(bound, larger_bits);
      if (own_part() == 0 && bound != 0)
        atomicMax(call().sums.bound(this->key_rows()[key], static_cast<KeySums::Part>(part)),
                  bound);
    }
  }
};

template <class T>
class KeyGradients : Sweep<T> {
  using Sweep<T>::call;
  using Sweep<T>::p;
  using Sweep<T>::smem;

 public:
  MLA_DEVICE KeyGradients(const AttentionBackward& b, const Split& split, bool aligned)
      : Sweep<T>(b, split, aligned) {}

  MLA_DEVICE void run() {
    this->for_each_tile([&]() MLA_INLINE_LAMBDA {
      this->differentiate_softmax();
      const auto ignore = [](int /*line*/, float /*factor*/) {};
      OperandScale<T> scales[2][kLaneLines];
      const Weights<T, true, 1> d_scores(this->pairs(0), scales[0], ignore);
      const Weights<T, true, 1> weights(this->pairs(1), scales[1], ignore);
      const TwoRows own = this->query();
      // A cache's values are its keys' first columns, and the two have one sum.
      const int key_cols = round_up(p().d_qk, kStepCols);
      const int value_col = p().has_cache() ? 0 : key_cols;
      MLA_NO_UNROLL
      for (int col = 0; col < max(key_cols, value_col + p().d_v); col += kStepCols) {
        OutputTile sums[kWaveUnits];
        const bool has_value = col >= value_col && col < value_col + p().d_v;
        if (col < key_cols)
          d_scores.add_to(sums, own.score_part, col, this->aligned_, true, smem().tiles);
        if (has_value) {
          rescale(sums,
                  [&](int line) { return scales[0][line].inverse() * scales[1][line].factor(); });
          weights.add_to(sums, own.value_part, col - value_col, this->aligned_, true, smem().tiles);
        }
        rescale(sums, [&](int line) {
          return has_value ? scales[1][line].inverse() : scales[0][line].inverse();
        });
        col < key_cols ? add_to_keys(sums, KeySums::kKey, col, p().d_qk)
                       : add_to_keys(sums, KeySums::kValue, col - value_col, p().d_v);
      }
    });
  }

 private:
  template <class Factor>
  MLA_DEVICE static void rescale(OutputTile (&sums)[kWaveUnits], Factor factor) {
    MLA_UNROLL
    for (int i = 0; OperandScale<T>::kIsNeeded && i < kWaveUnits * kLaneLines; ++i)
      sums[i / kLaneLines].rescale(i % kLaneLines, factor(i % kLaneLines));
  }

  // The sums pass through smem, so that a wave's atomics go to adjacent words.
  MLA_DEVICE void add_to_keys(const OutputTile (&sums)[kWaveUnits], KeySums::Part part,
                              int first_col, int width) const {
    MLA_UNROLL
    for (int i = 0; i < kWaveUnits * kLaneLines; ++i) {
      const OutputTile::Row values = sums[i / kLaneLines].row(i % kLaneLines, 0);
      float* to = this->pairs(half_of(i / kLaneLines)).at[wave_row() + Mma::line(i % kLaneLines)];
      MLA_UNROLL
      for (int quad = 0; quad < kLaneCols; ++quad)
        *reinterpret_cast<Quad*>(to + values.col(quad)) = values.quads[quad];
    }
    __syncthreads();
    const KeySums& all = call().sums;
    MLA_UNROLL_TWICE
    for (int key = wave_index(); key < kSide; key += kThreads / kWaveLanes) {
      const int64_t row = this->key_rows()[key];
      if (row < 0) continue;
      const FixedPoint fixed(*all.bound(row, part));
      // NOLINTNEXTLINE(google-runtime-int): the type that the runtimes' atomics take
      auto* to = reinterpret_cast<unsigned long long*>(all.sums(row, part)) + first_col;
      MLA_UNROLL
      for (int first = 0; first < kStepCols; first += kWaveLanes) {
        const int col = first + lane_index();
        const float term = this->pairs(first / kSliceCols).at[key][col % kSliceCols];
        if (term != 0 && first_col + col < width && fixed.is_finite())
          atomicAdd(to + col, fixed.encode(term));
      }
    }
  }
};

}  // namespace mla::gpu::hip::backward
