// Running a small step over every row of a call, on the CPU.
//
// A step is a struct that both back ends run: step(row, first, stride) does every `stride`th of a
// row's items, from the `first`. kernels/gpu/row_steps.hpp has the GPU's loop.
#pragma once

#include "kernels/common/numeric/math.hpp"
#include "src/runtime/cpu_device.hpp"

namespace mla::cpu {

// `items` is about the most that a row has.
template <class Step>
void for_each_row(Device& device, int rows, int items, const Step& step) {
  constexpr int kMinItems = 8192;  // fewer are not worth waking a thread for
  share_out(
      device, rows, ceil_div(kMinItems, max(items, 1)),
      [&](int begin, int end) {
        for (int row = begin; row < end; ++row) step(row, 0, 1);
      },
      Subnormals::kKeep);
}

}  // namespace mla::cpu
