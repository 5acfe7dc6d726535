// Top-k on a GPU. A block takes a row, or a cluster of blocks does if the row is long.
#include <algorithm>
#include <array>

#include "kernels/ops/topk/row_search.hpp"
#include "src/runtime/gpu_launch.hpp"

namespace mla::gpu {
namespace {

template <class Search>
__global__ __launch_bounds__(Search::kThreads,
                             2) void search_kernel(const MLA_GRID_CONSTANT Topk t) {
  const auto row = static_cast<int>((blockIdx.y * gridDim.x + blockIdx.x) / Cluster::blocks());
  if (row < t.rows) Search::run(t, row);
}

struct Form {
  void (*kernel)(Topk);
  int threads;
  int round_scores;
  size_t smem_bytes;
};

template <class Search>
Form form_of() {
  return {search_kernel<Search>, Search::kThreads, Search::kRoundScores,
          sizeof(typename Search::SharedStorage)};
}

std::array<Form, 3> forms() {
  return {form_of<RowSearch<8, 8>>(), form_of<RowSearch<10, 16>>(), form_of<RowSearch<11, 32>>()};
}

// Returns the smem to ask for. Blocks that overlap the kernel before them would crowd onto the
// first SMs to have room, so if each can have an SM, they ask for too much to share one.
size_t smem_bytes(const Form& form, const Device& device, int blocks) {
  const DeviceProperties& properties = device.properties();
  const bool spreads = properties.overlaps_launches && blocks <= properties.compute_units;
  return max(form.smem_bytes, spreads ? properties.block_smem_bytes / 2 + 1024 : 0);
}

std::string load(Device& device) {
  std::array all = forms();
  for (Form& form : all) form.smem_bytes = smem_bytes(form, device, 1);
  return gpu::load_all(device, all);
}

// Returns the blocks for each row: two if one cannot hold it, and more while each has an SM and
// enough scores.
int cluster_blocks(const Topk& t, const Form& form, const Device& device) {
  constexpr int kLeastShare = 4096;
  // The code that overlaps launches is that for sm_90 and later, which also has clusters.
  if (!device.properties().overlaps_launches) return 1;
  int blocks = t.len > form.round_scores ? 2 : 1;
  while (blocks < kMaxClusterBlocks && t.len / (2 * blocks) >= kLeastShare &&
         t.rows <= device.properties().compute_units / (2 * blocks))
    blocks *= 2;
  return blocks;
}

void run(const Topk& t, Device& device, void* stream) {
  const std::array all = forms();
  const Form form = *std::find_if(all.begin(), all.end() - 1,
                                  [&](const Form& each) { return t.len <= each.round_scores; });
  const int blocks = cluster_blocks(t, form, device);
  dim3 grid = gpu::spread(t.rows);
  grid.x *= blocks;
  const int all_blocks = min(t.rows, device.properties().compute_units + 1) * blocks;
  gpu::launch(device, stream, {grid, form.threads, smem_bytes(form, device, all_blocks), blocks},
              form.kernel, t);
}

}  // namespace

Kernel topk_kernel() {
  return {"hip_topk", "top-k: a radix select, by a cluster of blocks if a row is long",
          gpu::kPlatform, load, Steps<Topk>{kPortableTopk, run}};
}

}  // namespace mla::gpu
