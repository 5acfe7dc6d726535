// The backward passes that are steps for ForEachItem alone, on a GPU.
#include "kernels/gpu/item_steps.hpp"
#include "kernels/ops/backward/scan_steps.hpp"
#include "kernels/ops/backward/vsa.hpp"

namespace mla::gpu {

Kernel vsa_backward_kernel() {
  using Own = VsaBackwardSteps<InOrder>;
  return {"hip_vsa_backward", "video sparse attention's coarse gradients: a thread for each sum",
          kPlatform, Own::load, Steps<VsaBackward>{kPortableVsa, Own::run}};
}

Kernel scan_backward_kernel() {
  using Own = ScanBackwardSteps<InOrder>;
  return {"hip_scan_backward", "the scan's gradients: a thread for each sum", kPlatform, Own::load,
          Steps<ScanBackward>{kPortableScan, Own::run}};
}

}  // namespace mla::gpu
