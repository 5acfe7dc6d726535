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

bool encode(CUtensorMap& map, const Problem& p, const Tensor& tensor, cuuint32_t atoms,
 cuuint32_t box_atoms) {
  constexpr int kRank = 5;
  const auto wide = [](int64_t value) { return static_cast<cuuint64_t>(value); };
  // An axis of size 1 has stride 0 in a Problem, but the encoder wants a real one.
  const auto stride = [&](int64_t bytes) { return wide(bytes == 0 ? kAtomRowBytes : bytes); };
  const cuuint64_t sizes[kRank] = {kAtomCols, wide(p.keys.page_size.value()), atoms,
                                   wide(p.kv_heads.value()), wide(p.keys.num_pages)};
  const cuuint64_t strides[kRank - 1] = {stride(tensor.token_stride), kAtomRowBytes,
                                         stride(tensor.head_stride), stride(tensor.outer_stride)};
  const cuuint32_t box[kRank] = {kAtomCols, kBandRows, box_atoms, 1, 1};
  const cuuint32_t steps[kRank] = {1, 1, 1, 1, 1};
  return encoder()(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, kRank, tensor.data, sizes, strides, box,
                   steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                   CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                   CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

}  // namespace

std::string load_map_encoder() {
  return encoder() != nullptr ? "" : "the driver has no cuTensorMapEncodeTiled";
}

CacheMaps map_cache(const Problem& p) {
  CacheMaps maps{};
  if (p.keys.page_size.value() % kBandRows != 0 || p.keys.num_pages == 0 || p.cache.split < kMaxDv) {
    return maps;
  }
  Tensor rope = p.cache.rope;
  if (p.cache.split == p.d_qk) {
    rope = p.cache.latent;
    rope.data += ptrdiff_t{kMaxDv} * kValueBytes;
  }
  maps.usable = encode(maps.halves, p, p.cache.latent, kSides * kHalfAtoms, kHalfAtoms) &&
                (p.d_qk == kMaxDv || encode(maps.rope, p, rope, 1, 1));
  return maps;
}

}  // namespace mla::hopper
