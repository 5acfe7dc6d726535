// Running a small step over every row of a call, on a GPU. kernels/ops/for_each_row.hpp says what a
// step is. One block or several share out each row's items.
#pragma once

#include "kernels/gpu/dependent_launch.hpp"
#include "kernels/gpu/wave.hpp"
#include "src/runtime/gpu_launch.hpp"

namespace mla::gpu {

inline constexpr int kRowStepThreads = 256;

template <class Step>
__global__ __launch_bounds__(kRowStepThreads) void row_step_kernel(const Step step, const int rows,
                                                                   const int row_blocks) {
  wait_for_prior_kernel();
  allow_next_kernel();
  const int row = spread_index() / row_blocks;
  if (row < rows)
    step(row, spread_index() % row_blocks * kRowStepThreads + thread_index(),
         row_blocks * kRowStepThreads);
}

template <class Step>
std::string load_row_step(Device& device) {
  return load(device, row_step_kernel<Step>);
}

// `items` is about the most that a row has. A row gets several blocks only while the GPU has room.
template <class Step>
void for_each_row(Device& device, void* stream, int rows, int items, const Step& step) {
  constexpr int kResidentBlocks = 4;
  const int room = ceil_div(kResidentBlocks * device.properties().compute_units, rows);
  const int row_blocks = clamp(ceil_div(items, kRowStepThreads), 1, room);
  launch(device, stream, {spread(rows * row_blocks), kRowStepThreads}, row_step_kernel<Step>, step,
         rows, row_blocks);
}

}  // namespace mla::gpu
