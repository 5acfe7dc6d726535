#include "kernels/hopper/tensor_map.hpp"

#include "kernels/hopper/tile.hpp"
#include "src/runtime/gpu_api.hpp"

namespace mla::hopper {
namespace {

using Encoder = decltype(&cuTensorMapEncodeTiled);

// Looked up at run time, so that the library loads on machines with no driver.
Encoder encoder() {
  static const Encoder found = [] {
    constexpr const char* kName = "cuTensorMapEncodeTiled";
    void* address = nullptr;
#if CUDART_VERSION >= 12050
    constexpr unsigned kIntroducedIn = 12000;
    const cudaError_t result =
        cudaGetDriverEntryPointByVersion(kName, &address, kIntroducedIn, cudaEnableDefault);
#else
    const cudaError_t result = cudaGetDriverEntryPoint(kName, &address, cudaEnableDefault);
#endif
    if (result != cudaSuccess) gpu::take_error(result);
    return reinterpret_cast<Encoder>(address);
  }();
  return found;
}

bool encode(CUtensorMap& map, int& head_cols, const Problem& p, const Tensor& tensor,
            cuuint32_t atoms, cuuint32_t box_atoms) {
  constexpr int kRank = 5;
  const int64_t cols = tensor.head_stride / kValueBytes * (p.kv_heads.value() - 1) + kAtomCols;
  if (cols > INT32_MAX) return false;
  head_cols = static_cast<int>(tensor.head_stride / kValueBytes);

  const auto wide = [](int64_t value) { return static_cast<cuuint64_t>(value); };
  const cuuint64_t sizes[kRank] = {wide(cols), kBandRows, atoms,
                                   wide(p.sources[0].pages.page_size.value() / kBandRows),
                                   wide(p.sources[0].pages.num_pages)};
  // A single page has stride 0 in a Problem, but the encoder wants a real one.
  const cuuint64_t strides[kRank - 1] = {wide(tensor.token_stride), kAtomRowBytes,
                                         wide(tensor.token_stride * kBandRows),
                                         wide(greater<int64_t>(tensor.outer_stride, kChunkBytes))};
  const cuuint32_t box[kRank] = {kAtomCols, kBandRows, box_atoms, kWarpBands, 1};
  const cuuint32_t steps[kRank] = {1, 1, 1, 1, 1};
  return encoder()(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, kRank, tensor.data, sizes, strides, box,
                   steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                   CU_TENSOR_MAP_L2_PROMOTION_NONE,
                   CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

}  // namespace

std::string load_map_encoder() {
  return encoder() != nullptr ? "" : "the driver has no cuTensorMapEncodeTiled";
}

CacheMaps map_cache(const Problem& p) {
  const CodedTensor& cache = p.sources[0].rows;
  CacheMaps maps{};
  if (p.queries.sparse || p.sources[0].pages.page_size.value() % kWarpRows != 0 ||
      cache.split < kMaxDv) {
    return maps;
  }
  Tensor rope = cache.rope;
  if (cache.split == p.d_qk) {
    rope = cache.latent;
    rope.data += ptrdiff_t{kMaxDv} * kValueBytes;
  }
  maps.usable =
      encode(maps.halves, maps.head_cols, p, cache.latent, kSides * kHalfAtoms, kHalfAtoms) &&
      (p.d_qk == kMaxDv || encode(maps.rope, maps.rope_head_cols, p, rope, 1, 1));
  return maps;
}

}  // namespace mla::hopper
