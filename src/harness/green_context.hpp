// Limiting a thread's CUDA work to some of a GPU's SMs, as servers do to overlap communication with
// attention.
#pragma once

#include <memory>

namespace mla::harness {

// Makes a green context of at least `sms` SMs the thread's current CUDA context, for as long as the
// result lives. A Client that is made meanwhile runs in it. Throws in a build without CUDA 12.4.
std::shared_ptr<void> enter_green_context(int device, int sms);

}  // namespace mla::harness
