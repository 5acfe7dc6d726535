// The build's GPU platform as devices. Defined only in a build that has one.
#pragma once

#include <memory>

#include "src/runtime/device.hpp"

namespace mla {

// 0 if there is no driver.
int count_gpus();

// `overlaps_launches` is asked with the device current; see DeviceProperties.
std::unique_ptr<Device> open_gpu(int index, bool (*overlaps_launches)());

}  // namespace mla
