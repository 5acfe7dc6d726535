// Video Sparse Attention's own steps on a GPU.
//
// In pooling, a block has one block of one matrix's tokens, and in combining 64 of those. A thread
// has eight columns of every eighth row. In the two products of the coarse attention, a block has
// one tile; see product.hpp. Each kernel's last barrier follows the writing of what its threads
// exchange.
#include "kernels/common/attention/softmax.hpp"
#include "kernels/gpu/item_steps.hpp"
#include "kernels/ops/vsa/product.hpp"

namespace mla::gpu {
namespace {

constexpr int kRowLanes = kMaxVsaWidth / kChunkValues;
constexpr int kRowGroups = 8;
constexpr int kThreads = kRowLanes * kRowGroups;
constexpr int kLaneRows = kBlockTokens / kRowGroups;
static_assert(kThreads == kMaxVsaWidth, "a thread writes one column's mean");

MLA_DEVICE int lane_row(int index) { return index * kRowGroups + thread_index() / kRowLanes; }
MLA_DEVICE int lane_col() { return thread_index() % kRowLanes * kChunkValues; }

// A block's matrix, and its index within that. Neighbouring blocks have neighbouring heads, which
// are often adjacent in memory.
struct Place {
  MLA_DEVICE explicit Place(const Vsa& v)
      : matrix(spread_index() % v.matrices), index(spread_index() / v.matrices) {
    wait_for_prior_kernel();
  }

  int matrix;
  int index;
};

MLA_DEVICE void load_rows(const Vsa& v, const Tensor& tensor, int matrix, int part, int size,
                          Chunk (&chunks)[kLaneRows]) {
  MLA_UNROLL
  for (int i = 0; i < kLaneRows; ++i) {
    chunks[i] =
        v.load(tensor, matrix, part * kBlockTokens + lane_row(i), lane_col(), lane_row(i) < size);
  }
}

struct GroupSums {
  Values at[kRowGroups][kRowLanes];
};

MLA_DEVICE void pool(const Vsa& v, int input, int matrix, int block, int size) {
  Values sums{};
  MLA_NO_UNROLL
  for (int part = 0; part * kBlockTokens < size; ++part) {
    Chunk chunks[kLaneRows];
    load_rows(v, v.inputs[input], matrix, block * v.keys.block_parts() + part,
              size - part * kBlockTokens, chunks);
    MLA_UNROLL
    for (const Chunk& chunk : chunks) {
      const Values values = v.to_floats(chunk);
      MLA_UNROLL
      for (int i = 0; i < kChunkValues; ++i) sums.at[i] += values.at[i];
    }
  }
  auto& groups = smem_as<GroupSums>();
  groups.at[lane_row(0)][thread_index() % kRowLanes] = sums;
  __syncthreads();
  const int col = thread_index();
  float sum = 0;
  MLA_UNROLL
  for (const auto& group : groups.at) sum += group[col / kChunkValues].at[col % kChunkValues];
  if (col < v.width()) v.mean(input, matrix, block, col) = sum / static_cast<float>(max(size, 1));
}

// The blocks of queries come first, then those of keys, then those of values.
__global__ __launch_bounds__(kThreads) void pool_kernel(const MLA_GRID_CONSTANT Vsa v) {
  const auto [matrix, index] = Place(v);
  const int past = index - v.queries.count;
  const int input = past < 0 ? Vsa::kQ : Vsa::kK + past / v.padded_keys();
  const int block = past < 0 ? index : past % v.padded_keys();
  if (input < Vsa::kInputs)
    pool(v, input, matrix, block, v.size(past < 0 ? v.queries : v.keys, matrix, block));
}

using Product = FloatProduct;

MLA_INLINE int tiles(int size) { return ceil_div(size, Product::kSize); }

// A block's tile of a product that has one row for each block of queries.
struct ResultTile : Place {
  MLA_DEVICE ResultTile(const Vsa& v, int cols)
      : Place(v),
        first_row(index / tiles(cols) * Product::kSize),
        first_col(index % tiles(cols) * Product::kSize),
        a_row(min(first_row + Product::fetched_row(), v.queries.count - 1)),
        b_row(min(first_col + Product::fetched_row(), cols - 1)) {}

  int first_row;
  int first_col;
  int a_row;
  int b_row;
};

__global__ __launch_bounds__(Product::kThreads) void logits_kernel(const MLA_GRID_CONSTANT Vsa v) {
  const ResultTile tile(v, v.padded_keys());
  if (tile.first_row >= v.queries.count) return;
  const Product product(smem_as<Product::SharedStorage>(),
                        &v.mean(Vsa::kQ, tile.matrix, tile.a_row, 0),
                        &v.mean(Vsa::kK, tile.matrix, tile.b_row, 0), v.width(),
                        [&](float q) { return q * v.scale_log2; });
  const int col = tile.first_col + Product::col();
  bool has_keys[kQuadValues];
  MLA_UNROLL
  for (int j = 0; j < kQuadValues; ++j) has_keys[j] = v.size(v.keys, tile.matrix, col + j) > 0;
  MLA_UNROLL
  for (int i = 0; i < kQuadValues; ++i) {
    const int row = tile.first_row + Product::row() + i;
    const bool has_queries = v.size(v.queries, tile.matrix, row) > 0;
    Quad logits;
    MLA_UNROLL
    for (int j = 0; j < kQuadValues; ++j)
      logits.at[j] = has_queries && has_keys[j] ? product.sums[i].at[j] : -kInfinity;
    if (row < v.queries.count && col < v.padded_keys())
      *reinterpret_cast<Quad*>(v.logit_row(tile.matrix, row) + col) = logits;
  }
}

struct CoarseStorage {
  Product::SharedStorage product;
  float normalizers[Product::kSize];
};

__global__ __launch_bounds__(Product::kThreads) void coarse_kernel(const MLA_GRID_CONSTANT Vsa v) {
  const ResultTile tile(v, v.width());
  if (tile.first_row >= v.queries.count) return;
  const float* logits = v.logit_row(tile.matrix, tile.a_row);
  Softmax softmax;
  for (int col = Product::fetched_col(); col < v.padded_keys(); col += kVsaDepthStep) {
    const Quad four = *reinterpret_cast<const Quad*>(logits + col);
    softmax.max =
        fmaxf(softmax.max, fmaxf(fmaxf(four.at[0], four.at[1]), fmaxf(four.at[2], four.at[3])));
  }
  MLA_UNROLL
  for (int mask = 1; mask < Product::kRowLanes; mask *= 2)
    softmax.max = fmaxf(softmax.max, shuffle_xor(softmax.max, mask));

  auto& smem = smem_as<CoarseStorage>();
  const Product product(smem.product, logits, &v.mean(Vsa::kV, tile.matrix, 0, tile.b_row),
                        v.padded_keys(), [&](float logit) { return softmax.add(logit); });
  MLA_UNROLL
  for (int mask = 1; mask < Product::kRowLanes; mask *= 2)
    softmax.sum += shuffle_xor(softmax.sum, mask);
  if (Product::fetched_col() == 0)
    smem.normalizers[Product::fetched_row()] = softmax.finish().normalizer;
  __syncthreads();
  const int col = tile.first_col + Product::col();
  MLA_UNROLL
  for (int i = 0; i < kQuadValues; ++i) {
    const int row = tile.first_row + Product::row() + i;
    if (row < v.queries.count && col < v.width()) {
      *reinterpret_cast<Quad*>(v.coarse_row(tile.matrix, row) + col) =
          scaled(product.sums[i], smem.normalizers[Product::row() + i]);
    }
  }
}

__global__ __launch_bounds__(kThreads) void combine_kernel(const MLA_GRID_CONSTANT Vsa v) {
  const auto [matrix, part] = Place(v);
  if (part >= v.queries.parts() || lane_col() >= v.d) return;
  const int block = part / v.queries.block_parts();
  const int size = v.queries.part_size(v.heads.quotient(matrix), part, v.faults);
  Chunk sparse[kLaneRows];
  Chunk gates[kLaneRows];
  load_rows(v, v.out, matrix, part, size, sparse);
  load_rows(v, v.gate, matrix, part, v.gate.data != nullptr ? size : 0, gates);
  const Values coarse = *reinterpret_cast<const Values*>(v.coarse_row(matrix, block) + lane_col());
  MLA_UNROLL
  for (int i = 0; i < kLaneRows; ++i) {
    const int token = part * kBlockTokens + lane_row(i);
    if (token < v.queries.tokens)
      v.store(matrix, token, lane_col(), lane_row(i) < size, sparse[i], gates[i], coarse);
  }
}

std::string load(Device& device) {
  std::string reason = load_item_steps<ExpandLists>(device);
  for (const auto kernel : {pool_kernel, logits_kernel, coarse_kernel, combine_kernel}) {
    if (reason.empty()) reason = gpu::load(device, kernel, sizeof(CoarseStorage));
  }
  return reason;
}

void attend_coarsely(const Vsa& v, Device& device, void* stream) {
  const auto launch = [&](void (*kernel)(Vsa), int blocks, int threads, size_t smem_bytes) {
    gpu::launch(device, stream, {gpu::spread(v.matrices * blocks), threads, smem_bytes}, kernel, v);
  };
  const int row_tiles = tiles(v.queries.count);
  launch(pool_kernel, v.queries.count + 2 * v.padded_keys(), kThreads, sizeof(GroupSums));
  launch(logits_kernel, row_tiles * tiles(v.padded_keys()), Product::kThreads,
         sizeof(Product::SharedStorage));
  launch(coarse_kernel, row_tiles * tiles(v.width()), Product::kThreads, sizeof(CoarseStorage));
}

void expand_lists(const Vsa& v, Device& device, void* stream) {
  ForEachItem{device, stream}(ExpandLists{v});
}

void combine(const Vsa& v, Device& device, void* stream) {
  gpu::launch(device, stream, {gpu::spread(v.matrices * v.queries.parts()), kThreads},
              combine_kernel, v);
}

}  // namespace

Kernel vsa_kernel() {
  return {"hip_vsa", "video sparse attention: pooling, coarse attention in float32, and the gate",
          gpu::kPlatform, load, Steps<Vsa>{kPortableVsa, attend_coarsely, expand_lists, combine}};
}

}  // namespace mla::gpu
