// The gradients of Video Sparse Attention's coarse part, for one chunk of matrices whose coarse
// attention has just been recomputed. They are steps for ForEachItem, in their order. The last adds
// to the gradients of the sparse part, which attention's backward pass has left in d_inputs.
#pragma once

#include "kernels/common/attention/softmax.hpp"
#include "kernels/ops/vsa/vsa.hpp"

namespace mla {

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
  float* d_coarse = nullptr;  // of d values
  Row* rows = nullptr;
  float* d_scores = nullptr;  // of one value for each block of keys

  MLA_INLINE int64_t query_blocks() const { return int64_t{v.matrices} * v.queries.count; }

  MLA_INLINE char* row(const Tensor& tensor, int matrix, int block, int token) const {
    const int whole = v.first_matrix + matrix;
    return tensor.row(
        {v.heads.quotient(whole), block * v.keys.block_tokens + token, v.heads.remainder(whole)});
  }

  MLA_INLINE float probability(int matrix, int block, int key) const {
    const Row own = rows[int64_t{matrix} * v.queries.count + block];
    return own.normalizer == 0
               ? 0.0F
               : fast_exp2(v.logit_row(matrix, block)[key] - own.max2) * own.normalizer;
  }
};

// An item's place among the chunk's blocks of queries, each of which has `cols` items.
struct BlockItem {
  MLA_INLINE BlockItem(const Vsa& v, int64_t index, int cols)
      : row(index / cols),
        col(static_cast<int>(index % cols)),
        matrix(static_cast<int>(row / v.queries.count)),
        block(static_cast<int>(row % v.queries.count)) {}

  int64_t row;
  int col;
  int matrix;
  int block;
};

// d_coarse and d_gate.
struct GateGradients {
  VsaBackward b;

  int64_t count() const { return b.query_blocks() * b.v.d; }

  MLA_INLINE void operator()(int64_t index) const {
    const Vsa& v = b.v;
    const auto [row, col, matrix, block] = BlockItem(v, index, v.d);
    const int size = v.size(v.queries, matrix, block);
    const float coarse = v.coarse_row(matrix, block)[col];
    float sum = 0;
    for (int token = 0; token < v.queries.room(block); ++token) {
      const float d_out =
          token < size ? read_plain(b.row(b.d_out, matrix, block, token), col, v.code()) : 0.0F;
      const bool is_gated = v.gate.data != nullptr && token < size;
      sum +=
          is_gated ? d_out * read_plain(b.row(v.gate, matrix, block, token), col, v.code()) : d_out;
      if (b.d_gate.data != nullptr)
        write_plain(b.row(b.d_gate, matrix, block, token), col, v.code(),
                    token < size ? d_out * coarse : 0.0F);
    }
    b.d_coarse[index] = sum;
  }
};

// Leaves dP in d_scores.
struct ValueProducts {
  VsaBackward b;

  int64_t count() const { return b.query_blocks() * b.v.keys.count; }

  MLA_INLINE void operator()(int64_t index) const {
    const auto [row, key, matrix, block] = BlockItem(b.v, index, b.v.keys.count);
    float sum = 0;
    for (int col = 0; col < b.v.d; ++col)
      sum = fmaf(b.d_coarse[row * b.v.d + col], b.v.mean(Vsa::kV, matrix, key, col), sum);
    b.d_scores[index] = sum;
  }
};

struct SummarizeRows {
  VsaBackward b;

  int64_t count() const { return b.query_blocks(); }

  MLA_INLINE void operator()(int64_t index) const {
    const BlockItem at(b.v, index, 1);
    const float* logits = b.v.logit_row(at.matrix, at.block);
    Softmax softmax;
    for (int key = 0; key < b.v.keys.count; ++key) softmax.max = fmaxf(softmax.max, logits[key]);
    float weighted_dp = 0;
    for (int key = 0; key < b.v.keys.count; ++key)
      weighted_dp =
          fmaf(softmax.add(logits[key]), b.d_scores[index * b.v.keys.count + key], weighted_dp);
    const float normalizer = softmax.finish().normalizer;
    b.rows[index] = {softmax.max, normalizer, weighted_dp * normalizer};
  }
};

struct ScoreGradients {
  VsaBackward b;

  int64_t count() const { return b.query_blocks() * b.v.keys.count; }

  MLA_INLINE void operator()(int64_t index) const {
    const auto [row, key, matrix, block] = BlockItem(b.v, index, b.v.keys.count);
    b.d_scores[index] = b.probability(matrix, block, key) *
                        (b.d_scores[index] - b.rows[row].mean_dp) * b.v.scale_log2 * kLn2;
  }
};

// An item is one column of a block of Q, K or V. It finds the gradient of that mean, and shares it
// out among the block's valid tokens.
struct SpreadMeans {
  VsaBackward b;

  MLA_INLINE int blocks() const { return b.v.queries.count + 2 * b.v.keys.count; }
  int64_t count() const { return int64_t{b.v.matrices} * blocks() * b.v.d; }

  MLA_INLINE void operator()(int64_t index) const {
    const Vsa& v = b.v;
    const auto [of_all, col] = Cell(index, v.d);
    const Cell at(of_all, blocks());
    const auto matrix = static_cast<int>(at.row);
    const int past = at.col - v.queries.count;
    const int input = past < 0 ? Vsa::kQ : Vsa::kK + past / v.keys.count;
    const int block = past < 0 ? at.col : past % v.keys.count;
    const VsaBlocks& side = past < 0 ? v.queries : v.keys;
    const int size = v.size(side, matrix, block);
    const float share = d_mean(input, matrix, block, col) / static_cast<float>(max(size, 1));
    for (int token = 0; token < side.room(block); ++token) {
      char* row = b.row(b.d_inputs[input], matrix, block, token);
      write_plain(row, col, v.code(), token < size ? read_plain(row, col, v.code()) + share : 0.0F);
    }
  }

 private:
  MLA_INLINE float d_mean(int input, int matrix, int block, int col) const {
    const Vsa& v = b.v;
    const int64_t first_row = int64_t{matrix} * v.queries.count;
    float sum = 0;
    if (input == Vsa::kQ) {
      for (int key = 0; key < v.keys.count; ++key)
        sum = fmaf(b.d_scores[(first_row + block) * v.keys.count + key],
                   v.mean(Vsa::kK, matrix, key, col), sum);
      return sum;
    }
    for (int query = 0; query < v.queries.count; ++query) {
      const int64_t row = first_row + query;
      sum += input == Vsa::kK
                 ? b.d_scores[row * v.keys.count + block] * v.mean(Vsa::kQ, matrix, query, col)
                 : b.probability(matrix, query, block) * b.d_coarse[row * v.d + col];
    }
    return sum;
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
