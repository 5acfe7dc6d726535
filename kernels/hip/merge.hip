// Merges the units that a plan divided.
//
// There is a row of blocks for each cut, and the cuts inside one unit share its output evenly. So
// every block reads about as much, whether many units were cut once or one unit many times. In the
// second case a block has few outputs and many parts: its threads then form layers, which share out
// the parts and meet in shared memory, between the two barriers of fold_layers.
#include "kernels/common/launch_order.hpp"
#include "kernels/common/merge.hpp"
#include "kernels/hip/kernels.hpp"
#include "kernels/hip/partials.hpp"
#include "kernels/hip/store.hpp"
#include "src/runtime/gpu_launch.hpp"

namespace mla::hip {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocksPerUnit = 4;  // that an SM or CU holds at once

// A thread's item is a chunk from each half of a row, which spreads the cost of the weights.
constexpr int kItemChunks = 2;
constexpr int kLeastItems = 4;  // in a block, so that it reads whole pairs of sectors
constexpr int kReadFanIn = 2;
constexpr int kFoldFanIn = 4;

using Values = Vector<float, kChunkValues>;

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
    other = s.cut(p, first + kThreads + thread_index());
  }
  return SplitUnit::of(p, s, cut, index - before, cuts);
}

// Sums parts first, first + step, ... of an item.
MLA_DEVICE Merged read_parts(const Schedule& s, const SplitUnit& unit, const Item& item, int first,
                             int step) {
  static_assert(kReadFanIn == 2, "written out for two");
  Merged merged;
  MLA_NO_UNROLL
  for (; first < unit.parts(); first += kReadFanIn * step) {
    const bool has_second = first + step < unit.parts();
    Part one;
    Part two;
    one.read(s, unit.partial_row(s, first, item.row), item);
    two.read(s, unit.partial_row(s, has_second ? first + step : first, item.row), item);
    merged.make_room(fmaxf(one.lse2, two.lse2));
    one.add_to(merged);
    if (has_second) two.add_to(merged);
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

template <class T>
__global__ __launch_bounds__(kThreads, kBlocksPerUnit) void merge_kernel(const Problem p,
                                                                         const Schedule s,
                                                                         const Divisor row_items) {
  allow_next_kernel();
  // The attention kernel let this one start only once the plan and the offsets were in place.
  const int index = static_cast<int>(blockIdx.y) + 1;
  const SplitUnit unit = find_unit(p, s, index, s.cut(p, index), s.cut(p, thread_index()));

  // Items are counted through the unit's rows. If some blocks get none, they are a cut's last,
  // which keeps the busy ones on different SMs.
  const int items = unit.block.rows * row_items.value();
  const int share =
      round_up(ceil_div(items, greater(unit.cuts, 1) * static_cast<int>(gridDim.x)), kLeastItems);
  const int begin = (static_cast<int>(blockIdx.x) * unit.cuts + index - unit.first_cut) * share;
  const int end = lesser(begin + share, items);
  int width = kThreads;
  int layers = 1;
  for (; layers * kReadFanIn < unit.parts() && width / 2 >= greater(share, kLeastItems);
       layers *= 2)
    width /= 2;
  const int place = thread_index() & (width - 1);
  const int layer = thread_index() * layers / kThreads;

  // One block must wait even if idle, or what follows in the stream could overtake the attention.
  if (begin < end || (index == 1 && blockIdx.x == 0)) wait_for_prior_kernel();
  for (int first = begin; first < end; first += width) {
    const bool busy = first + place < end;
    const int col = row_items.remainder(first + place) * kChunkValues;
    const Item item{row_items.quotient(first + place),
                    {col, col + row_items.value() * kChunkValues}};
    Merged merged = read_parts(s, unit, item, busy ? layer : unit.parts(), layers);
    fold_layers(merged, width);
    if (layer > 0 || !busy) continue;
    char* out = p.out.row(unit.block.locate(p, item.row));
    const float lse2 = merged.softmax.lse2();
    const float normalizer =
        merged.softmax.normalizer() * unit.block.sink_factor(p, item.row, lse2);
    MLA_UNROLL
    for (int chunk = 0; chunk < kItemChunks; ++chunk) {
      if (item.cols[chunk] >= p.d_v) break;
      store_output<T>(p, out, item.cols[chunk], scaled(merged.out[chunk], normalizer));
    }
    if (col == 0) unit.store_statistics(p, s, item.row, lse2);
  }
}

}  // namespace

std::string load_merge(Device& device) {
  std::string reason;
  for_each_format([&]<class T>(T) {
    if (reason.empty()) reason = gpu::load(device, merge_kernel<T>, sizeof(Shared));
  });
  return reason;
}

void merge(const Launch& launch) {
  const Schedule& s = launch.schedule;
  const Divisor row_items(ceil_div(launch.problem.d_v, kItemChunks * kChunkValues));
  // An item a thread, but never a second wave of blocks.
  const int cuts = s.workers - 1;
  const int resident = kBlocksPerUnit * launch.device.properties().compute_units;
  const int row_blocks =
      clamp(resident / cuts, 1, ceil_div(s.slot_rows * row_items.value(), kThreads));
  with_format(launch.problem.format, [&]<class T>(T) {
    gpu::launch(launch.device, launch.stream, {dim3(row_blocks, cuts), kThreads, sizeof(Shared)},
                merge_kernel<T>, launch.problem, s, row_items);
  });
}

}  // namespace mla::hip
