// The gradients of Video Sparse Attention's coarse part on a GPU.
#include "kernels/gpu/item_steps.hpp"
#include "kernels/ops/backward/vsa.hpp"

namespace mla::gpu {

Kernel vsa_backward_kernel() {
  using Own = VsaBackwardSteps<InOrder>;
  return {"hip_vsa_backward", "video sparse attention's coarse gradients: a thread for each sum",
          kPlatform, Own::load, Steps<VsaBackward>{kPortableVsa, Own::run}};
}

}  // namespace mla::gpu
