// mla_merge on a GPU. A thread takes eight columns. A block takes whole rows, so that one barrier
// can keep a row's new LSE from overwriting an old one that is still being read.
#include "kernels/gpu/dependent_launch.hpp"
#include "kernels/gpu/wave.hpp"
#include "kernels/ops/merge/merge.hpp"
#include "src/runtime/gpu_launch.hpp"

namespace mla::gpu {
namespace {

constexpr int kThreads = 256;

__global__ __launch_bounds__(kThreads) void states_kernel(const MLA_GRID_CONSTANT StateMerge m,
                                                          const int block_rows) {
  const int within = m.row_chunks.quotient(thread_index());
  const int col = m.row_chunks.remainder(thread_index()) * kChunkValues;
  wait_for_prior_kernel();
  allow_next_kernel();
  MergedRow row(m, within < block_rows ? spread_index() * block_rows + within : m.rows.count);
  if (row.exists()) row.merge(col);
  __syncthreads();
  if (row.exists() && col == 0) row.store_statistics();
}

}  // namespace

std::string load_states(Device& device) { return gpu::load(device, states_kernel); }

void merge_states(const StateMerge& m, Device& device, void* stream) {
  const int block_rows = kThreads / m.row_chunks.value();
  gpu::launch(device, stream, {gpu::spread(ceil_div(m.rows.count, block_rows)), kThreads},
              states_kernel, m, block_rows);
}

}  // namespace mla::gpu
