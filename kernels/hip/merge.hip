// Merges the units that a plan divided.
//
// There is a row of blocks for each cut, and the cuts inside one unit share its output evenly. So
// every block reads about as much, whether many units were cut once or one unit many times. In the
// second case a block has few outputs and many parts: its threads then form layers, which share out
// the parts and meet in shared memory, between the two barriers of fold_layers.
//
// In batch-invariant mode the layers follow from a request's pieces alone. Its output is cut into
// strips as wide as a layer, and the blocks deal out the strips of all requests.
#include "kernels/common/launch_order.hpp"
#include "kernels/common/merge.hpp"
#include "kernels/common/store.hpp"
#include "kernels/hip/kernels.hpp"
#include "kernels/hip/partials.hpp"
#include "kernels/hip/wave.hpp"
#include "src/runtime/gpu_launch.hpp"

namespace mla::hip {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocksPerUnit = 4;  // that an SM or CU holds at once
constexpr int kPieceBlocksPerUnit = 3;

// A thread's item is a chunk from each half of a row, which spreads the cost of the weights.
constexpr int kItemChunks = 2;
constexpr int kLeastItems = 4;  // in a block, so that it reads whole pairs of sectors
constexpr int kReadFanIn = 2;
constexpr int kPieceFanIn = 4;
constexpr int kFoldFanIn = 4;

// An item, summed over some of its parts.
struct Merged {
  Values out[kItemChunks] = {};
  Softmax softmax;

  MLA_DEVICE void make_room(float logit) {
    const float factor = softmax.raise_max(logit);
    MLA_UNROLL
    for (Values& values : out) values = scaled(values, factor);
  }

  MLA_DEVICE void add(int chunk, const Values& values, float weight) {
    MLA_UNROLL
    for (int col = 0; col < kChunkValues; ++col) out[chunk].at[col] += weight * values.at[col];
  }
};

struct Shared {
  Values out[kItemChunks][kThreads];
  Softmax softmax[kThreads];
};

struct PieceShared : Shared {
  SplitRequest requests[kLaunchRequests];
  int strips[kLaunchRequests];
  int first_strips[kLaunchRequests];
};
static_assert(kLaunchRequests <= kThreads, "a thread describes a request");

struct Item {
  int row;
  int cols[kItemChunks];
};

// One part of an item, as it was stored.
struct Part {
  Chunk halves[kItemChunks];
  float scales[kItemChunks];
  float lse2;

  MLA_DEVICE void read(const Schedule& s, int partial_row, const Item& item) {
    const PartialRow& row = *s.partial<PartialRow>(partial_row);
    MLA_UNROLL
    for (int chunk = 0; chunk < kItemChunks; ++chunk) {
      const auto col = static_cast<unsigned>(item.cols[chunk]);
      halves[chunk] = *reinterpret_cast<const Chunk*>(&row.values[col]);
      scales[chunk] = row.scales[col / PartialRow::kGroupCols];
    }
    lse2 = s.partial_lse[partial_row];
  }

  MLA_DEVICE void add_to(Merged& merged) const {
    const float weight = merged.softmax.add(lse2);
    MLA_UNROLL
    for (int chunk = 0; chunk < kItemChunks; ++chunk) {
      Values values;
      MLA_UNROLL
      for (int col = 0; col < kChunkValues; ++col) {
        values.at[col] =
            Fp16::decode(static_cast<uint16_t>(halves[chunk].at[col / 2] >> (col % 2 * 16)));
      }
      merged.add(chunk, values, weight * scales[chunk]);
    }
  }
};

// Counts rather than searches, which takes one trip to memory and stays in range whatever the plan.
MLA_DEVICE SplitUnit find_unit(const Problem& p, const Schedule& s, int index, const Cut& cut,
                               Cut other) {
  int before = 0;
  int cuts = 0;
  for (int first = 0; first < s.workers; first += kThreads) {
    const bool divides = other.divides_unit_of(cut);
    before += __syncthreads_count(divides && first + thread_index() < index);
    cuts += __syncthreads_count(divides);
    other = s.cut(first + kThreads + thread_index());
  }
  return SplitUnit::of(p, s, cut, index - before, cuts);
}

// Sums parts first, first + step, ... of an item.
template <int kFanIn, class Split>
MLA_DEVICE Merged read_parts(const Schedule& s, const Split& unit, const Item& item, int first,
                             int step) {
  Merged merged;
  MLA_NO_UNROLL
  for (; first < unit.parts(); first += kFanIn * step) {
    Part parts[kFanIn];
    float top = -kInfinity;
    MLA_UNROLL
    for (int i = 0; i < kFanIn; ++i) {
      const int part = first + i * step;
      parts[i].read(s, unit.partial_row(s, part < unit.parts() ? part : first, item.row), item);
      top = fmaxf(top, parts[i].lse2);
    }
    merged.make_room(top);
    MLA_UNROLL
    for (int i = 0; i < kFanIn; ++i) {
      if (first + i * step < unit.parts()) parts[i].add_to(merged);
    }
  }
  return merged;
}

// Leaves in each of the first `width` threads the sum of all that are a multiple of that apart.
MLA_DEVICE void fold_layers(Merged& merged, int width) {
  auto& shared = shared_memory<Shared>();
  const int thread = thread_index();
  for (int holders = kThreads, keepers = 0; holders > width; holders = keepers) {
    keepers = greater(holders / kFoldFanIn, width);
    __syncthreads();
    if (thread < holders) {
      MLA_UNROLL
      for (int chunk = 0; chunk < kItemChunks; ++chunk)
        shared.out[chunk][thread] = merged.out[chunk];
      shared.softmax[thread] = merged.softmax;
    }
    __syncthreads();
    if (thread >= keepers) continue;
    float top = -kInfinity;
    MLA_UNROLL
    for (int i = 1; i < kFoldFanIn; ++i)
      top = fmaxf(top, shared.softmax[(thread + i * keepers) & (holders - 1)].max);
    merged.make_room(top);
    MLA_UNROLL
    for (int i = 1; i < kFoldFanIn; ++i) {
      const int other = thread + i * keepers;
      if (other >= holders) break;
      const float weight = merged.softmax.add_state(shared.softmax[other]);
      MLA_UNROLL
      for (int chunk = 0; chunk < kItemChunks; ++chunk)
        merged.add(chunk, shared.out[chunk][other], weight);
    }
  }
}

// `layers` is a power of two.
template <class T, int kFanIn, class Split>
MLA_DEVICE void merge_items(const Problem& p, const Schedule& s, const Split& unit,
                            Divisor row_items, Span items, int layers) {
  const int width = kThreads / layers;
  const int place = thread_index() & (width - 1);
  const int layer = thread_index() * layers / kThreads;
  for (int first = items.begin; first < items.end; first += width) {
    const bool busy = first + place < items.end;
    const int col = row_items.remainder(first + place) * kChunkValues;
    const Item item{row_items.quotient(first + place),
                    {col, col + row_items.value() * kChunkValues}};
    Merged merged = read_parts<kFanIn>(s, unit, item, busy ? layer : unit.parts(), layers);
    fold_layers(merged, width);
    if (layer > 0 || !busy) continue;
    const RowIndex at = unit.locate(p, item.row);
    char* out = p.out.row(at);
    const float lse2 = merged.softmax.lse2();
    const float normalizer = merged.softmax.normalizer() * sink_factor(p.sinks, at.head, lse2);
    MLA_UNROLL
    for (int chunk = 0; chunk < kItemChunks; ++chunk) {
      if (item.cols[chunk] >= p.d_v) break;
      store_output<T>(p, out, item.cols[chunk], scaled(merged.out[chunk], normalizer));
    }
    if (col == 0) store_merged_statistics(p, s, unit, item.row, at, lse2);
  }
}

// No thread reads more than two rounds of pieces, if a block has the layers for that.
MLA_DEVICE int layers_of(const SplitRequest& split) {
  int layers = 1;
  while (layers * 2 * kPieceFanIn < split.parts() && 2 * layers * kLeastItems <= kThreads)
    layers *= 2;
  return layers;
}

template <class T>
__global__ __launch_bounds__(kThreads, kPieceBlocksPerUnit) void pieces_kernel(
    const MLA_GRID_CONSTANT Problem p, const Schedule s, const Divisor row_items) {
  allow_next_kernel();
  prefetch_parameter(p);
  auto& shared = shared_memory<PieceShared>();
  const int count = s.end_request - s.first_request;
  const int mine = thread_index();
  if (mine < count) {
    const SplitRequest split = SplitRequest::of(p, s.first_request + mine);
    shared.requests[mine] = split;
    shared.strips[mine] = ceil_div(split.rows() * row_items.value() * layers_of(split), kThreads);
  }
  __syncthreads();
  int end_strip = INT32_MAX;
  if (mine < count) {
    end_strip = 0;
    for (int request = 0; request <= mine; ++request) end_strip += shared.strips[request];
    shared.first_strips[mine] = end_strip - shared.strips[mine];
  }

  // Even an idle block waits, or what follows in the stream could overtake the attention.
  wait_for_prior_kernel();
  for (auto strip = static_cast<int>(blockIdx.x);; strip += static_cast<int>(gridDim.x)) {
    const int request = __syncthreads_count(end_strip <= strip);
    if (request == count) return;
    const SplitRequest split = shared.requests[request];
    const int layers = layers_of(split);
    const int width = kThreads / layers;
    const int begin = (strip - shared.first_strips[request]) * width;
    merge_items<T, kPieceFanIn>(p, s, split, row_items,
                                {begin, lesser(begin + width, split.rows() * row_items.value())},
                                layers);
  }
}

template <class T>
__global__ __launch_bounds__(kThreads,
                             kBlocksPerUnit) void merge_kernel(const MLA_GRID_CONSTANT Problem p,
                                                               const Schedule s,
                                                               const Divisor row_items) {
  allow_next_kernel();
  prefetch_parameter(p);
  // The attention kernel let this one start only once the plan and the offsets were in place.
  const int index = static_cast<int>(blockIdx.y) + 1;
  const SplitUnit unit = find_unit(p, s, index, s.cut(index), s.cut(thread_index()));

  // Items are counted through the unit's rows. If some blocks get none, they are a cut's last,
  // which keeps the busy ones on different SMs.
  const int items = unit.block.rows * row_items.value();
  const int share =
      round_up(ceil_div(items, greater(unit.cuts, 1) * static_cast<int>(gridDim.x)), kLeastItems);
  const int begin = (static_cast<int>(blockIdx.x) * unit.cuts + index - unit.first_cut) * share;
  const int end = lesser(begin + share, items);
  int layers = 1;
  while (layers * kReadFanIn < unit.parts() && 2 * layers * greater(share, kLeastItems) <= kThreads)
    layers *= 2;

  // One block must wait even if idle, or what follows in the stream could overtake the attention.
  if (begin < end || (index == 1 && blockIdx.x == 0)) wait_for_prior_kernel();
  merge_items<T, kReadFanIn>(p, s, unit, row_items, {begin, end}, layers);
}

}  // namespace

std::string load_merge(Device& device) {
  std::string reason;
  for_each_format([&]<class T>(T) {
    for (const auto kernel : {merge_kernel<T>, pieces_kernel<T>}) {
      if (reason.empty()) reason = gpu::load(device, kernel, sizeof(PieceShared));
    }
  });
  return reason;
}

void merge(const Launch& launch) {
  const Problem& p = launch.problem;
  const Schedule& s = launch.schedule;
  const Divisor row_items(ceil_div(p.d_v, kItemChunks * kChunkValues));
  const int units = launch.device.properties().compute_units;
  with_format(p.format, [&]<class T>(T) {
    if (p.invariant) {
      gpu::launch(launch.device, launch.stream,
                  {dim3(kPieceBlocksPerUnit * units), kThreads, sizeof(PieceShared)},
                  pieces_kernel<T>, p, s, row_items);
      return;
    }
    // An item a thread, but never a second wave of blocks.
    const int cuts = s.workers - 1;
    const int row_blocks = clamp(kBlocksPerUnit * units / cuts, 1,
                                 ceil_div(s.slot_rows * row_items.value(), kThreads));
    gpu::launch(launch.device, launch.stream, {dim3(row_blocks, cuts), kThreads, sizeof(Shared)},
                merge_kernel<T>, p, s, row_items);
  });
}

}  // namespace mla::hip
