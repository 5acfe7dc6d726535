// The backward passes that are steps for ForEachItem alone, on the CPU.
#include "kernels/ops/backward/scan_steps.hpp"
#include "kernels/ops/backward/vsa.hpp"
#include "kernels/ops/for_each_item.hpp"

namespace mla::cpu {

Kernel vsa_backward_kernel() {
  return {"cpu_vsa_backward", "video sparse attention's coarse gradients: threads", Platform::kCpu,
          needs_no_loading, Steps<VsaBackward>{kPortableVsa, VsaBackwardSteps<InOrder>::run}};
}

Kernel scan_backward_kernel() {
  return {"cpu_scan_backward", "the scan's gradients: threads", Platform::kCpu, needs_no_loading,
          Steps<ScanBackward>{kPortableScan, ScanBackwardSteps<InOrder>::run}};
}

}  // namespace mla::cpu
