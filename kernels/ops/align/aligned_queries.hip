// Copying a call's queries to aligned rows on a GPU.
#include "kernels/gpu/item_steps.hpp"
#include "kernels/ops/align/aligned_queries.hpp"

namespace mla::gpu {

std::string load_aligned_queries(Device& device) { return load_item_steps<AlignedQueries>(device); }

void align_queries(const AlignedQueries& copy, Device& device, void* stream) {
  ForEachItem{device, stream}(copy);
}

}  // namespace mla::gpu
