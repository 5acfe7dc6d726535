// Merges the units that a plan divided.
//
// There is a row of blocks for each cut, and the cuts inside one unit share its output evenly. So
// every block reads about as much, whether many units were cut once or one unit many times. In the
// second case a block has few outputs and many parts: its threads then form layers, which share out
// the parts and meet in shared memory, between the two barriers of merge_quads.
#include "kernels/common/merge.hpp"

#include <cstdlib>
#include "kernels/common/launch_order.hpp"
#include "kernels/hip/kernels.hpp"
#include "kernels/hip/store.hpp"
#include "src/runtime/gpu_launch.hpp"

namespace mla::hip {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxLayers = 32;
constexpr int kPartsInFlight = 4;

// Four columns of one row, summed over some of its parts.
struct Merged {
  Quad out{};
  Softmax softmax;

  template <int kCount>
  MLA_DEVICE void absorb(const float (&lse2)[kCount], const Quad (&parts)[kCount]) {
    float top = lse2[0];
    MLA_UNROLL
    for (int i = 1; i < kCount; ++i) top = fmaxf(top, lse2[i]);
    out = scaled(out, softmax.raise_max(top));
    MLA_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const float weight = softmax.add(lse2[i]);
      MLA_UNROLL
      for (int col = 0; col < kQuadValues; ++col) out.at[col] += weight * parts[i].at[col];
    }
  }

  MLA_DEVICE Quad normalized() const { return scaled(out, softmax.normalizer()); }
};

struct Shared {
  Quad out[kThreads];
  float lse2[kThreads];
};

// Counts rather than searches, which takes one trip to memory and stays in range whatever the plan.
MLA_DEVICE SplitUnit find_unit(const Problem& p, const Schedule& s, int index, const Cut& cut) {
  int before = 0;
  int cuts = 0;
  for (int first = 0; first < s.workers; first += kThreads) {
    const int other = first + thread_index();
    const bool divides = divides_unit(p, s, other, cut);
    before += __syncthreads_count(divides && other < index);
    cuts += __syncthreads_count(divides);
  }
  return SplitUnit::of(p, s, cut, index - before, cuts);
}

// Merges the parts that `read` gives for indices first, first + step, ... short of end.
template <class Read>
MLA_DEVICE Merged merge_parts(int first, int end, int step, Read read) {
  Merged merged;
  for (; first < end; first += kPartsInFlight * step) {
    float lse2[kPartsInFlight];
    Quad parts[kPartsInFlight];
    MLA_UNROLL
    for (int i = 0; i < kPartsInFlight; ++i) {
      lse2[i] = -kInfinity;
      parts[i] = {};
      if (first + i * step < end) read(first + i * step, lse2[i], parts[i]);
    }
    merged.absorb(lse2, parts);
  }
  return merged;
}

// Merges quads `begin` to `end` of a unit, counted through its rows.
template <class T>
MLA_DEVICE void merge_quads(const Problem& p, const Schedule& s, const SplitUnit& unit, int begin,
                            int end, const Divisor& row_quads) {
  auto& shared = shared_memory<Shared>();
  int layers = 1;
  while (layers < kMaxLayers && layers * kPartsInFlight < unit.parts() &&
         2 * layers * (end - begin) <= kThreads) {
    layers *= 2;
  }
  const int width = kThreads / layers;
  const int layer = thread_index() / width;

  for (; begin < end; begin += width) {
    const int quad = begin + thread_index() % width;
    const int row = row_quads.quotient(quad);
    const int col = row_quads.remainder(quad) * kQuadValues;
    Merged merged = merge_parts(
        layer, quad < end ? unit.parts() : 0, layers, [&](int part, float& lse2, Quad& out) {
          const ptrdiff_t at = unit.partial_row(s, part, row);
          lse2 = s.partial_lse[at];
          out = *reinterpret_cast<const Quad*>(s.partial_out + at * s.partial_width + col);
        });
    if (layers > 1) {
      __syncthreads();
      shared.out[thread_index()] = merged.normalized();
      shared.lse2[thread_index()] = merged.softmax.lse2();
      __syncthreads();
      merged = merge_parts(thread_index(), layer == 0 ? kThreads : 0, width,
                           [&](int thread, float& lse2, Quad& out) {
                             lse2 = shared.lse2[thread];
                             out = shared.out[thread];
                           });
    }
    if (layer > 0 || quad >= end) continue;
    store_quad<T>(p, p.out.row(unit.block.locate(p, row)), col, merged.normalized());
    if (col == 0) unit.block.store_lse(p, row, merged.softmax.lse2());
  }
}

template <class T>
__global__ __launch_bounds__(kThreads) void merge_kernel(const Problem p, const Schedule s,
                                                         const Divisor row_quads) {
  allow_next_kernel();
  // The attention kernel let this one start only once the plan and the offsets were in place.
  const int index = static_cast<int>(blockIdx.y) + 1;
  const Cut cut = s.cut(p, index);
  if (cut.tile == 0) {
    // One block must wait, or what follows in the stream could overtake the attention kernel.
    if (index == 1 && blockIdx.x == 0) wait_for_prior_kernel();
    return;
  }
  const SplitUnit unit = find_unit(p, s, index, cut);
  const int quads = unit.block.rows * row_quads.value();
  const int row_blocks = static_cast<int>(gridDim.x);
  const int share = ceil_div(quads, unit.cuts * row_blocks);
  const int begin = ((index - unit.first_cut) * row_blocks + static_cast<int>(blockIdx.x)) * share;
  wait_for_prior_kernel();
  merge_quads<T>(p, s, unit, begin, lesser(begin + share, quads), row_quads);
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
  const Divisor row_quads(s.partial_width / kQuadValues);
  // A quad a thread if the chip can hold that many blocks at once.
  const int kBlocksPerUnit = getenv("T_MB") ? atoi(getenv("T_MB")) : 6;
  const int cuts = s.workers - 1;
  const int resident = kBlocksPerUnit * launch.device.properties().compute_units;
  const int row_blocks =
      clamp(resident / cuts, 1, ceil_div(s.slot_rows * row_quads.value(), kThreads));
  with_format(launch.problem.format, [&]<class T>(T) {
    gpu::launch(launch.device, launch.stream, {dim3(row_blocks, cuts), kThreads, sizeof(Shared)},
                merge_kernel<T>, launch.problem, s, row_quads);
  });
}

}  // namespace mla::hip
