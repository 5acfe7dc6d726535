// The gradients of Video Sparse Attention's coarse part, for one chunk of matrices whose coarse
// attention has just been recomputed. They are steps for ForEachItem, in their order. The last adds
// to the gradients of the sparse part, which attention's backward pass has left in d_inputs.
#pragma once

#include "kernels/common/attention/softmax.hpp"
#include "kernels/ops/vsa/vsa.hpp"

namespace mla {

// An item's place among a chunk's matrices, if each has `blocks` blocks of `chunks` items. An item
// has eight columns.
struct BlockItem {
  MLA_INLINE BlockItem(int64_t index, int blocks, int chunks)
      : row(index / chunks),
        col(static_cast<int>(index % chunks) * kChunkValues),
        matrix(static_cast<int>(row / blocks)),
        block(static_cast<int>(row % blocks)) {}

  int64_t row;  // which counts the blocks of all the matrices
  int col;
  int matrix;
  int block;
};

struct VsaBackward {
  Vsa v;
  Tensor d_out;
  Tensor d_inputs[Vsa::kInputs];
  Tensor d_gate;  // d_gate.data may be null

  // What the softmax of a block of queries comes to.
  struct Row {
    float max2;
    float normalizer;
    float mean_dp;  // the sum over the keys of P * dP, where dP = d_coarse . the value's mean
  };

  // These have a row for each block of queries in the chunk.
  float* d_coarse = nullptr;  // of v.width() values
  Row* rows = nullptr;
  float* d_scores = nullptr;  // of v.padded_keys() values
  bool aligned = false;       // as Vsa::aligned, for the gradients too

  MLA_INLINE int64_t query_blocks() const { return int64_t{v.matrices} * v.queries.count; }
  MLA_INLINE int col_chunks() const { return ceil_div(v.d, int{kChunkValues}); }
  MLA_INLINE int key_chunks() const { return ceil_div(v.keys.count, int{kChunkValues}); }

  // These two take eight values of a block's token. Unless it `is_valid`, they are zeros.
  MLA_INLINE Values load(const Tensor& tensor, const BlockItem& at, int token,
                         bool is_valid) const {
    return v.to_floats(is_valid ? row(tensor, at, token).load(at.col, v.d, aligned) : Chunk{});
  }
  MLA_INLINE void store(const Tensor& tensor, const BlockItem& at, int token, bool is_valid,
                        const Values& values) const {
    row(tensor, at, token)
        .store(at.col, v.d, aligned, is_valid ? encode(values, v.code(), {}) : Chunk{});
  }

 private:
  MLA_INLINE QuantizedRow row(const Tensor& tensor, const BlockItem& at, int token) const {
    return v.row(tensor, at.matrix, at.block * v.keys.block_tokens + token);
  }
};

MLA_INLINE Values& eight_at(float* first) { return *reinterpret_cast<Values*>(first); }

MLA_INLINE void add_scaled(Values& sums, float factor, const Values values) {
  MLA_UNROLL
  for (int i = 0; i < kChunkValues; ++i) sums.at[i] = fmaf(factor, values.at[i], sums.at[i]);
}

// d_coarse and d_gate.
struct GateGradients {
  VsaBackward b;

  int64_t count() const { return b.query_blocks() * b.col_chunks(); }

  MLA_INLINE void operator()(int64_t index) const {
    const Vsa& v = b.v;
    const BlockItem at(index, v.queries.count, b.col_chunks());
    const int size = v.size(v.queries, at.matrix, at.block);
    const Values coarse = eight_at(v.coarse_row(at.matrix, at.block) + at.col);
    const bool has_gate = v.gate.data != nullptr;
    Values sums{};
    for (int token = 0; token < v.queries.room(at.block); ++token) {
      Values d_out = b.load(b.d_out, at, token, token < size);
      const Values gates = b.load(v.gate, at, token, has_gate && token < size);
      MLA_UNROLL
      for (int i = 0; i < kChunkValues; ++i) {
        sums.at[i] = fmaf(d_out.at[i], has_gate ? gates.at[i] : 1.0F, sums.at[i]);
        d_out.at[i] *= coarse.at[i];
      }
      if (b.d_gate.data != nullptr) b.store(b.d_gate, at, token, token < size, d_out);
    }
    eight_at(b.d_coarse + at.row * v.width() + at.col) = sums;
  }
};

// Leaves dP in d_scores.
struct ValueProducts {
  VsaBackward b;

  int64_t count() const { return b.query_blocks() * b.key_chunks(); }

  MLA_INLINE void operator()(int64_t index) const {
    const Vsa& v = b.v;
    const BlockItem at(index, v.queries.count, b.key_chunks());
    const float* d_coarse = b.d_coarse + at.row * v.width();
    float* means = &v.mean(Vsa::kV, at.matrix, at.col, 0);
    Values sums{};
    for (int col = 0; col < v.d; ++col, means += v.padded_keys())
      add_scaled(sums, d_coarse[col], eight_at(means));
    eight_at(b.d_scores + at.row * v.padded_keys() + at.col) = sums;
  }
};

struct SummarizeRows {
  VsaBackward b;

  int64_t count() const { return b.query_blocks(); }

  MLA_INLINE void operator()(int64_t index) const {
    const Vsa& v = b.v;
    const BlockItem at(index, v.queries.count, 1);
    Softmax softmax;
    float weighted_dp = 0;
    for (int first = 0; first < v.keys.count; first += kChunkValues) {
      const Values logits = eight_at(v.logit_row(at.matrix, at.block) + first);
      const Values dp = eight_at(b.d_scores + index * v.padded_keys() + first);
      MLA_UNROLL
      for (int i = 0; i < kChunkValues; ++i) {
        if (first + i >= v.keys.count) continue;
        weighted_dp *= softmax.raise_max(logits.at[i]);
        weighted_dp = fmaf(softmax.add(logits.at[i]), dp.at[i], weighted_dp);
      }
    }
    const float normalizer = softmax.finish().normalizer;
    b.rows[index] = {softmax.max, normalizer, weighted_dp * normalizer};
  }
};

// Replaces the logits by P, and dP by dS.
struct ScoreGradients {
  VsaBackward b;

  int64_t count() const { return b.query_blocks() * b.key_chunks(); }

  MLA_INLINE void operator()(int64_t index) const {
    const Vsa& v = b.v;
    const BlockItem at(index, v.queries.count, b.key_chunks());
    const VsaBackward::Row row = b.rows[at.row];
    Values& logits = eight_at(v.logit_row(at.matrix, at.block) + at.col);
    Values& d_scores = eight_at(b.d_scores + at.row * v.padded_keys() + at.col);
    Values weights = logits;
    Values dp = d_scores;
    MLA_UNROLL
    for (int i = 0; i < kChunkValues; ++i) {
      weights.at[i] =
          row.normalizer == 0 ? 0.0F : fast_exp2(weights.at[i] - row.max2) * row.normalizer;
      dp.at[i] = weights.at[i] * (dp.at[i] - row.mean_dp) * v.scale_log2 * kLn2;
    }
    logits = weights;
    d_scores = dp;
  }
};

// An item is eight columns of a block of Q, K or V. It finds the gradient of that mean, and shares
// it out among the block's valid tokens.
struct SpreadMeans {
  VsaBackward b;

  MLA_INLINE int blocks() const { return b.v.queries.count + 2 * b.v.keys.count; }
  int64_t count() const { return int64_t{b.v.matrices} * blocks() * b.col_chunks(); }

  MLA_INLINE void operator()(int64_t index) const {
    const Vsa& v = b.v;
    BlockItem at(index, blocks(), b.col_chunks());
    const int past = at.block - v.queries.count;
    const int input = past < 0 ? Vsa::kQ : Vsa::kK + past / v.keys.count;
    if (past >= 0) at.block = past % v.keys.count;
    const VsaBlocks& side = past < 0 ? v.queries : v.keys;
    const int size = v.size(side, at.matrix, at.block);
    const Values sum = d_mean(input, at);
    for (int token = 0; token < side.room(at.block); ++token) {
      Values values = b.load(b.d_inputs[input], at, token, token < size);
      add_scaled(values, 1 / static_cast<float>(max(size, 1)), sum);
      b.store(b.d_inputs[input], at, token, token < size, values);
    }
  }

 private:
  // The gradient of a mean is a weighted sum of rows: dS times the means of the other side for Q
  // and K, and P times d_coarse for V.
  MLA_INLINE Values d_mean(int input, const BlockItem& at) const {
    const Vsa& v = b.v;
    const bool is_q = input == Vsa::kQ;
    const int64_t first_row = int64_t{at.matrix} * v.queries.count;
    const float* weights = (input == Vsa::kV ? v.logits : b.d_scores) +
                           first_row * v.padded_keys() +
                           at.block * (is_q ? int64_t{v.padded_keys()} : 1);
    float* rows = input == Vsa::kV ? b.d_coarse + first_row * v.width()
                  : is_q           ? &v.mean(Vsa::kK, at.matrix, 0, 0)
                                   : &v.mean(Vsa::kQ, at.matrix, 0, 0);
    const int step = is_q ? 1 : v.padded_keys();
    Values sums{};
    for (int left = is_q ? v.keys.count : v.queries.count; left > 0;
         --left, weights += step, rows += v.width())
      add_scaled(sums, *weights, eight_at(rows + at.col));
    return sums;
  }
};

template <template <class...> class List>
using VsaBackwardSteps =
    List<GateGradients, ValueProducts, SummarizeRows, ScoreGradients, SpreadMeans>;

namespace cpu {
Kernel vsa_backward_kernel();
}

namespace gpu {
Kernel vsa_backward_kernel();
}

}  // namespace mla
