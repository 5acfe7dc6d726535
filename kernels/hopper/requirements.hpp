// What the Hopper kernels need of a device and of a call.
#pragma once

#include "kernels/hip/kernels.hpp"
#include "kernels/hopper/tile.hpp"

namespace mla::hopper {

inline std::string load_common(Device& device) {
  const std::string& architecture = device.properties().architecture;
  return architecture == "sm_90" ? hip::load_plan(device)
                                 : "needs an sm_90 GPU, not " + architecture;
}

inline const char* rope_limits(const Problem& p) {
  const int second_split = p.source_count > 1 ? p.sources[1].rows.split : p.d_qk;
  for (const int split : {p.q.split, p.sources[0].rows.split, second_split}) {
    if (split != p.d_qk && split != p.d_qk - kAtomCols)
      return "a separate RoPE part is not 64 wide";
  }
  return nullptr;
}

// For the kernels that read caches.
inline const char* latent_limits(const Problem& p) {
  if (p.d_v != kMaxDv || (p.d_qk != kMaxDqk && p.d_qk != kMaxDv))
    return "d_qk/d_v is not 576/512 or 512/512";
  return rope_limits(p);
}

}  // namespace mla::hopper
