// Video Sparse Attention's own steps on the CPU. Threads share out the blocks of each.
#include <algorithm>
#include <numeric>

#include "kernels/common/attention/softmax.hpp"
#include "kernels/ops/for_each_item.hpp"
#include "kernels/ops/vsa/vsa.hpp"

namespace mla::cpu {
namespace {

template <class Body>
void for_each_block(const Vsa& v, Device& device, int blocks, Body body) {
  share_out(device, v.matrices * blocks, 1, [&](int begin, int end) {
    for (int index = begin; index < end; ++index) body(index / blocks, index % blocks);
  });
}

void pool_block(const Vsa& v, int input, int matrix, int block) {
  const int size = v.size(input == Vsa::kQ ? v.queries : v.keys, matrix, block);
  for (int col = 0; col < v.width(); col += kChunkValues) {
    Values sums{};
    for (int row = 0; row < size; ++row) {
      const Values values = v.to_floats(
          v.load(v.inputs[input], matrix, block * v.keys.block_tokens + row, col, true));
      for (int i = 0; i < kChunkValues; ++i) sums.at[i] += values.at[i];
    }
    for (int i = 0; i < kChunkValues; ++i)
      v.mean(input, matrix, block, col + i) = sums.at[i] / static_cast<float>(max(size, 1));
  }
}

void attend_means(const Vsa& v, int matrix, int block) {
  const bool is_empty = v.size(v.queries, matrix, block) == 0;
  const float* q = &v.mean(Vsa::kQ, matrix, block, 0);
  float* logits = v.logit_row(matrix, block);
  Softmax softmax;
  for (int key = 0; key < v.keys.count; ++key) {
    const float dot = std::transform_reduce(q, q + v.d, &v.mean(Vsa::kK, matrix, key, 0), 0.0F);
    logits[key] = is_empty || v.size(v.keys, matrix, key) == 0 ? -kInfinity : dot * v.scale_log2;
    softmax.raise_max(logits[key]);
  }
  float* out = v.coarse_row(matrix, block);
  std::fill_n(out, v.width(), 0.0F);
  for (int key = 0; key < v.keys.count; ++key) {
    const float weight = softmax.add(logits[key]);
    for (int col = 0; col < v.d; ++col) out[col] += weight * v.mean(Vsa::kV, matrix, key, col);
  }
  for (int col = 0; col < v.d; ++col) out[col] *= softmax.finish().normalizer;
}

void attend_coarsely(const Vsa& v, Device& device, void* /*stream*/) {
  for_each_block(v, device, v.keys.count, [&](int matrix, int block) {
    pool_block(v, Vsa::kK, matrix, block);
    pool_block(v, Vsa::kV, matrix, block);
  });
  for_each_block(v, device, v.queries.count, [&](int matrix, int block) {
    pool_block(v, Vsa::kQ, matrix, block);
    attend_means(v, matrix, block);
  });
}

void expand_lists(const Vsa& v, Device& device, void* /*stream*/) {
  ForEachItem{device}(ExpandLists{v});
}

void combine(const Vsa& v, Device& device, void* /*stream*/) {
  for_each_block(v, device, v.queries.count, [&](int matrix, int block) {
    const int size = v.size(v.queries, matrix, block);
    const auto* coarse = reinterpret_cast<const Values*>(v.coarse_row(matrix, block));
    for (int row = 0; row < v.queries.room(block); ++row) {
      const int token = block * v.keys.block_tokens + row;
      for (int col = 0; col < v.d; col += kChunkValues) {
        v.store(matrix, token, col, row < size, v.load(v.out, matrix, token, col, true),
                v.load(v.gate, matrix, token, col, v.gate.data != nullptr),
                coarse[col / kChunkValues]);
      }
    }
  });
}

}  // namespace

Kernel vsa_kernel() {
  return {"cpu_vsa", "video sparse attention: pooling, coarse attention and the gate, on threads",
          Platform::kCpu, needs_no_loading,
          Steps<Vsa>{kPortableVsa, attend_coarsely, expand_lists, combine}};
}

}  // namespace mla::cpu
