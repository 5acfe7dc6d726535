#include "kernels/hopper/tensor_map.hpp"

#include <algorithm>
#include <array>

#include "kernels/gpu/sm90/tile.hpp"
#include "src/runtime/error.hpp"
#include "src/runtime/gpu_api.hpp"

namespace mla::gpu::hopper {
namespace {

using Encoder = decltype(&cuTensorMapEncodeTiled);

Encoder encoder() {
  static const Encoder found = [] {
    Encoder function = nullptr;
    gpu::find_in_driver("cuTensorMapEncodeTiled", function);
    return function;
  }();
  return found;
}

constexpr int kRank = 5;

// Encodes a tensor map of 16-bit values in swizzled atoms, or without `as_atoms`, of plain 32-bit
// words. An axis of size 1 has stride 0 in a Problem, which the driver would reject.
bool encode(CUtensorMap& map, char* data, const int64_t (&sizes)[kRank],
            const int64_t (&strides)[kRank - 1], const cuuint32_t (&box)[kRank],
            CUtensorMapL2promotion promotion, bool as_atoms = true) {
  cuuint64_t wide_sizes[kRank];
  cuuint64_t wide_strides[kRank - 1];
  std::ranges::copy(sizes, wide_sizes);
  std::ranges::transform(strides, wide_strides,
                         [](int64_t stride) { return max<int64_t>(stride, kChunkBytes); });
  const cuuint32_t steps[kRank] = {1, 1, 1, 1, 1};
  return encoder()(&map, as_atoms ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32,
                   kRank, data, wide_sizes, wide_strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                   as_atoms ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE, promotion,
                   CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

bool encode_pages(CUtensorMap& map, int& head_cols, const Problem& p, const Tensor& tensor,
                  int width, cuuint32_t box_atoms) {
  const int64_t cols =
      tensor.head_stride / kValueBytes * (p.kv_heads.value() - 1) + min(width, kAtomCols);
  // TMA pads only the last KV head's part of an atom with zeros.
  if (cols > INT32_MAX || (width < kAtomCols && p.kv_heads.value() > 1)) return false;
  head_cols = static_cast<int>(tensor.head_stride / kValueBytes);

  const PagedKeys& pages = p.sources[0].pages;
  return encode(
      map, tensor.data,
      {cols, kBandRows, ceil_div(width, kAtomCols), pages.page_size.value() / kBandRows,
       pages.num_pages},
      {tensor.token_stride, kAtomRowBytes, tensor.token_stride * kBandRows, tensor.outer_stride},
      {kAtomCols, kBandRows, box_atoms, kWarpBands, 1}, CU_TENSOR_MAP_L2_PROMOTION_NONE);
}

// Whether a warp's keys follow each other in one page.
bool has_whole_boxes(const Problem& p) {
  return !p.queries.sparse() && p.sources[0].pages.page_size.value() % kWarpRows == 0;
}

// The first column of the RoPE part if Q or K stores that apart, and else d_qk.
int rope_col_of(const Problem& p) { return min(p.q.rope_col, p.sources[0].rows.rope_col); }

int last_atom_col(int tile_cols) { return round_up(tile_cols, kAtomCols) - kAtomCols; }

}  // namespace

RowExtents query_extents(const Problem& p, int cols) {
  return {p.batch, p.queries.offsets != nullptr ? p.queries.tokens : p.queries.q_len, p.heads(),
          cols};
}

RowExtents key_extents(const Problem& p, int cols) {
  return {p.batch, p.sources[0].pages.table_len, p.kv_repeats.quotient(p.kv_heads.value()), cols};
}

bool can_map_rows(const Tensor& tensor) {
  constexpr int64_t kStrideLimit = int64_t{1} << 40;
  return (tensor.outer_stride | tensor.token_stride | tensor.head_stride) < kStrideLimit;
}

bool can_map_rows(const Problem& p) {
  const QuantizedTensor& keys = p.sources[0].rows;
  return std::ranges::all_of(std::array{p.q.latent, p.q.rope, keys.latent, keys.rope, p.values},
                             [](const Tensor& tensor) { return can_map_rows(tensor); });
}

bool holds_keys(const Problem& p, int tile_cols) {
  const int rope_col = rope_col_of(p);
  const int last_col = last_atom_col(tile_cols);
  return rope_col == p.d_qk ? p.d_qk <= tile_cols
                            : rope_col <= last_col && p.d_qk - rope_col <= tile_cols - last_col;
}

RowMap map_rows(const Tensor& tensor, RowExtents extents) {
  RowMap rows{{}, tensor.head_stride != 0 ? 1 : 0, tensor.outer_stride != 0 ? 1 : 0};

  if (!encode(rows.map, tensor.data,
              {extents.cols, kBoxRows, extents.tokens, extents.heads, extents.requests},
              {tensor.token_stride, tensor.token_stride, tensor.head_stride, tensor.outer_stride},
              {kAtomCols, kBoxRows, 1, 1, 1}, CU_TENSOR_MAP_L2_PROMOTION_L2_128B)) {
    throw Error(MLA_ERROR_DEVICE, "the driver could not describe q, k or v to TMA");
  }
  return rows;
}

RowMaps map_rows(const Problem& p, const TensorParts& tensor, RowExtents extents, int tile_cols) {
  extents.cols = rope_col_of(p);
  const RowMap main = map_rows(tensor.latent, extents);
  if (extents.cols == p.d_qk) return {main, main, last_atom_col(tile_cols)};
  Tensor rope = tensor.rope;
  if (tensor.rope_col == p.d_qk) {
    rope = tensor.latent;
    rope.data += ptrdiff_t{extents.cols} * kValueBytes;
  }
  extents.cols = p.d_qk - extents.cols;
  return {main, map_rows(rope, extents), 0};
}

QuantizedMap map_quantized_cache(const Problem& p, int pitch) {
  const QuantizedTensor& cache = p.sources[0].rows;
  const PagedKeys& pages = p.sources[0].pages;
  const Packing packing = packing_of(cache.format);
  const bool is_one_run =
      packing.is_block() ? packing.trailing_bytes == 0 : cache.rope_col == p.d_qk;
  constexpr int kWordBytes = sizeof(uint32_t);
  const int bytes = packing.is_block() ? packing.row_bytes() : p.d_qk;
  const Tensor& rows = cache.latent;
  QuantizedMap codes{};
  codes.usable =
      p.aligned && has_whole_boxes(p) && is_one_run &&
      encode(codes.map, rows.data,
             {bytes / kWordBytes, pages.page_size.value(), p.kv_heads.value(), pages.num_pages, 1},
             {rows.token_stride, rows.head_stride, rows.outer_stride, 0},
             {static_cast<cuuint32_t>(pitch / kWordBytes), kWarpRows, 1, 1, 1},
             CU_TENSOR_MAP_L2_PROMOTION_NONE, false);
  return codes;
}

CacheMaps map_cache(const Problem& p, int latent_cols, int half_atoms, bool has_rope_atom) {
  const QuantizedTensor& cache = p.sources[0].rows;
  CacheMaps maps{};
  maps.latent_cols = latent_cols;
  maps.half_atoms = half_atoms;
  if (!has_whole_boxes(p) || cache.rope_col < latent_cols) return maps;
  // The map of a RoPE part that has no columns is only read out of bounds, for its zeros.
  const int rope_cols = p.d_qk - latent_cols;
  Tensor rope = cache.rope;
  if (cache.rope_col == p.d_qk) {
    rope = cache.latent;
    rope.data += ptrdiff_t{rope_cols > 0 ? latent_cols : 0} * kValueBytes;
  }
  maps.usable =
      encode_pages(maps.halves, maps.head_cols, p, cache.latent, latent_cols, half_atoms) &&
      (!has_rope_atom || encode_pages(maps.rope, maps.rope_head_cols, p, rope,
                                      rope_cols > 0 ? rope_cols : kAtomCols, 1));
  return maps;
}

}  // namespace mla::gpu::hopper
