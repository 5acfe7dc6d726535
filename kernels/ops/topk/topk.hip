// Top-k on a GPU. A block takes a row. If the row is long, the block first filters it, and if such
// rows are few, a cluster of blocks does.
#include <algorithm>
#include <array>

#include "kernels/gpu/dependent_launch.hpp"
#include "kernels/ops/topk/row_filter.hpp"
#include "src/runtime/gpu_launch.hpp"

namespace mla::gpu {
namespace {

// Writes a row's results. position(i) gives entry i of the `count` that were chosen.
template <int kThreads, class Position>
MLA_DEVICE void write_list(const Topk& t, int row, int count, Position position) {
  constexpr int kAtOnce = 4;  // so that one lookup of a page does not wait for the one before
  int32_t* list = t.indices + row * t.indices_stride;
  if (thread_index() == 0 && t.counts != nullptr) t.counts[row] = count;
  MLA_NO_UNROLL
  for (int first = thread_index(); first < t.k; first += kAtOnce * kThreads) {
    int entries[kAtOnce];
    MLA_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      entries[i] = first + i * kThreads < count ? position(first + i * kThreads) : -1;
      if (t.tables != nullptr && entries[i] >= 0) entries[i] = t.slot(row, entries[i]);
    }
    MLA_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * kThreads < t.k) list[first + i * kThreads] = entries[i];
    }
  }
}

template <class Search>
MLA_DEVICE void search_whole_row(const Topk& t, int row, typename Search::SharedStorage& smem) {
  Search search(smem, t, row);
  search.find_threshold();
  int32_t* list = t.indices + row * t.indices_stride;
  const int count = search.list(list, t.k);
  __syncthreads();
  write_list<Search::kThreads>(t, row, count, [&](int place) { return list[place]; });
}

template <class Search>
__global__ __launch_bounds__(Search::kThreads) void search_kernel(const Topk t) {
  wait_for_prior_kernel();
  allow_next_kernel();
  if (spread_index() < t.rows)
    search_whole_row<Search>(t, spread_index(), smem_as<typename Search::SharedStorage>());
}

__global__ __launch_bounds__(RowFilter::kThreads, 2) void filter_kernel(const Topk t) {
  using Search = RowFilter::Search;
  auto& smem = smem_as<RowFilter::SharedStorage>();
  Cluster::sync();
  wait_for_prior_kernel();
  allow_next_kernel();
  const int row = spread_index() / Cluster::blocks();
  if (row >= t.rows) return;
  const int length = t.length(row);
  RowFilter filter(smem, t.scores + row * t.scores_stride, length);
  const int candidates = length > RowFilter::kRoom ? filter.find_candidates(t.k) : INT32_MAX;
  if (Cluster::rank() > 0) return;
  if (candidates > RowFilter::kRoom) return search_whole_row<Search>(t, row, smem.search);
  write_list<Search::kThreads>(t, row, filter.choose(candidates, t.k),
                               [&](int place) { return smem.positions[place]; });
}

struct Form {
  void (*kernel)(Topk);
  int threads;
  size_t smem_bytes;
};

template <class Search>
Form form_of() {
  return {search_kernel<Search>, Search::kThreads, sizeof(typename Search::SharedStorage)};
}

std::array<Form, 3> search_forms() {
  return {form_of<RowSearch<8>>(), form_of<RowSearch<10>>(), form_of<RowSearch<12>>()};
}

// Returns the smem to ask for. Blocks that overlap the kernel before them would crowd onto the
// first SMs to have room, so if each can have an SM, they ask for too much to share one.
size_t filter_smem_bytes(const Device& device, int blocks) {
  const DeviceProperties& properties = device.properties();
  const bool spreads = properties.overlaps_launches && blocks <= properties.compute_units;
  return max(sizeof(RowFilter::SharedStorage),
             spreads ? properties.block_smem_bytes / 2 + 1024 : 0);
}

std::string load(Device& device) {
  const std::string reason = gpu::load_all(device, search_forms());
  return reason.empty() ? gpu::load(device, filter_kernel, filter_smem_bytes(device, 1)) : reason;
}

// Returns the blocks that filter each row: as many as have an SM each, and enough scores.
int cluster_blocks(const Topk& t, const Device& device) {
  constexpr int kLeastShare = 8192;
  // The code that overlaps launches is that for sm_90 and later, which also has clusters.
  const int most = device.properties().overlaps_launches ? kMaxClusterBlocks : 1;
  int blocks = 1;
  while (blocks < most && t.len / (2 * blocks) >= kLeastShare &&
         t.rows <= device.properties().compute_units / (2 * blocks))
    blocks *= 2;
  return blocks;
}

void run(const Topk& t, Device& device, void* stream) {
  constexpr int kAmpleScores = 16;  // scores for each thread
  if (t.len > 2 * RowFilter::kRoom && t.k <= RowFilter::kMaxK) {
    const int blocks = cluster_blocks(t, device);
    gpu::launch(device, stream,
                {gpu::spread(t.rows * blocks), RowFilter::kThreads,
                 filter_smem_bytes(device, t.rows * blocks), blocks},
                filter_kernel, t);
    return;
  }
  const std::array all = search_forms();
  const Form form = *std::find_if(all.begin(), all.end() - 1, [&](const Form& each) {
    return t.len <= kAmpleScores * each.threads;
  });
  gpu::launch(device, stream, {gpu::spread(t.rows), form.threads, form.smem_bytes}, form.kernel, t);
}

}  // namespace

Kernel topk_kernel() {
  return {"hip_topk", "top-k: a radix select, after a filter if the rows are long", gpu::kPlatform,
          load, Steps<Topk>{kPortableTopk, run}};
}

}  // namespace mla::gpu
