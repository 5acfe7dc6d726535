// How waves combine the partial results of a work item.
//
// A task is 16 columns of one output row, and a wave takes several at once. If it has few tasks
// with many parts each, its lanes form layers, which share out the parts and reduce by shuffles.
// The bits of a result depend on the number of layers, but not on which lane or block computes it.
#pragma once

#include "kernels/common/numeric/store.hpp"
#include "kernels/common/scheduler/combine.hpp"
#include "kernels/gpu/dependent_launch.hpp"
#include "kernels/gpu/partials.hpp"
#include "kernels/gpu/wave.hpp"

namespace mla::gpu {

// A task takes one chunk from each half of a group of columns, so that two chunks share the cost of
// the group's weight.
inline constexpr int kTaskChunks = 2;
inline constexpr int kTaskStride = PartialRow::kGroupCols / kTaskChunks;
inline constexpr int kGroupTasks = kTaskStride / kChunkValues;

MLA_INLINE constexpr int tasks_in_row(int d_v) {
  return ceil_div(d_v, PartialRow::kGroupCols) * kGroupTasks;
}

// With more layers, no two lanes would read the same 32-byte sector.
inline constexpr int kMaxLayers = kWaveLanes / 2;

// The tasks that some waves have to do, and the layers that they form.
struct Tasks {
  Span span;
  int layers_log2;
};

// Returns log2 of the most layers that keep `threads` busy, with at least two parts in each.
MLA_INLINE int layers_log2_for(int parts, int tasks, int threads) {
  int log2 = 0;
  while (2 << log2 < parts && tasks << (log2 + 1) <= threads && 2 << log2 <= kMaxLayers) ++log2;
  return log2;
}

// The same for batch-invariant mode, which may depend only on `parts`: enough layers for each lane
// to load all its parts at once, if possible.
MLA_INLINE int invariant_layers_log2(int parts, int fan_in) {
  int log2 = 0;
  while (fan_in << log2 < parts && 2 << log2 <= kMaxLayers) ++log2;
  return log2;
}

MLA_DEVICE unsigned first_col_of(unsigned task_in_row) {
  return task_in_row / kGroupTasks * PartialRow::kGroupCols +
         task_in_row % kGroupTasks * kChunkValues;
}

// One split's part of a task, as it was stored. A part that was never read has no weight.
struct StoredPart {
  Chunk chunks[kTaskChunks] = {};
  PartialRow::Weight weight{0, -kInfinity};

  MLA_DEVICE void read(const PartialRow& row, unsigned col) {
    MLA_UNROLL
    for (unsigned chunk = 0; chunk < kTaskChunks; ++chunk)
      chunks[chunk] =
          load_last_time(reinterpret_cast<const Chunk*>(&row.values[col + chunk * kTaskStride]));
    weight = row.weights[col / PartialRow::kGroupCols];
  }
};

template <int kCount>
MLA_DEVICE float top_lse2(const StoredPart (&parts)[kCount]) {
  float top = -kInfinity;
  MLA_UNROLL
  for (const StoredPart& part : parts) top = fmaxf(top, part.weight.lse2);
  return top;
}

class TaskSum {
 public:
  MLA_DEVICE void add(const StoredPart& part, float weight) {
    const float factor = weight * part.weight.scale;
    for_each_value([&](float& value, int chunk, int col) {
      const auto code = static_cast<uint16_t>(part.chunks[chunk].at[col / 2] >> (col % 2 * 16));
      value = fmaf(factor, Fp16::decode(code), value);
    });
  }

  MLA_DEVICE void scale(float factor) {
    for_each_value([&](float& value, int, int) { value *= factor; });
  }

  MLA_DEVICE void add_lane(int mask) {
    for_each_value([&](float& value, int, int) { value += shuffle_xor(value, mask); });
  }

  MLA_DEVICE void store(const Problem& p, char* row, int col) const {
    MLA_UNROLL
    for (int chunk = 0; chunk < kTaskChunks; ++chunk) {
      const int first = col + chunk * kTaskStride;
      if (first >= p.d_v) break;
      if (MLA_FP16 && p.format == Format::kFp16) {
        store_output<Fp16>(p, row, first, out_[chunk]);
      } else {
        store_output<Bf16>(p, row, first, out_[chunk]);
      }
    }
  }

 private:
  template <class Visit>
  MLA_DEVICE void for_each_value(Visit visit) {
    MLA_UNROLL
    for (int i = 0; i < kTaskChunks * kChunkValues; ++i)
      visit(out_[i / kChunkValues].at[i % kChunkValues], i / kChunkValues, i % kChunkValues);
  }

  Values out_[kTaskChunks] = {};
};

// Does the share of `tasks` that falls to wave `wave` of `waves`. Each lane has kFanIn parts in
// flight at a time.
//
// A wave waits for the attention kernel as late as it can, and not at all if it has no tasks.
template <int kFanIn, class Source>
MLA_DEVICE void combine_tasks(const Problem& p, const Schedule& s, const Source& source,
                              Divisor row_tasks, Tasks tasks, int wave, int waves) {
  const int layers = 1 << tasks.layers_log2;
  const int width = kWaveLanes >> tasks.layers_log2;
  MLA_NO_UNROLL
  for (int first = tasks.span.begin + wave * width; first < tasks.span.end;
       first += waves * width) {
    const int lane = unhoisted_lane_index();
    const int task = first + (lane & (width - 1));
    const int row = row_tasks.quotient(task);
    const unsigned col = first_col_of(row_tasks.remainder(task));
    const int end = task < tasks.span.end ? source.parts() : 0;
    const RowIndex at = source.locate(p, row);
    char* out = p.out.row(at);
    TaskSum sum;
    Softmax softmax;
    MLA_NO_UNROLL
    for (int round = 0; round < source.parts(); round += kFanIn * layers) {
      const int part = round + (lane << tasks.layers_log2) / kWaveLanes;
      StoredPart parts[kFanIn];
      int stored[kFanIn];
      MLA_UNROLL
      for (int i = 0; i < kFanIn; ++i)
        stored[i] = source.partial_row(s, min(part + i * layers, source.parts()), row);
      wait_for_prior_kernel();
      MLA_UNROLL
      for (int i = 0; i < kFanIn; ++i) {
        if (part + i * layers < end)
          parts[i].read(*s.partial<PartialRow>(stored[i], static_cast<int>(col / kMaxDv),
                                               value_panels(p.d_v)),
                        col % kMaxDv);
      }
      sum.scale(softmax.raise_max(top_lse2(parts)));
      MLA_UNROLL
      for (int i = 0; i < kFanIn; ++i) {
        if (round + i * layers >= source.parts()) break;
        sum.add(parts[i], softmax.add(parts[i].weight.lse2));
      }
    }

    float top = softmax.max;
    MLA_NO_UNROLL
    for (int mask = width; mask < kWaveLanes; mask *= 2) top = fmaxf(top, shuffle_xor(top, mask));
    if (layers > 1) sum.scale(softmax.raise_max(top));
    MLA_NO_UNROLL
    for (int mask = width; mask < kWaveLanes; mask *= 2) {
      softmax.sum += shuffle_xor(softmax.sum, mask);
      sum.add_lane(mask);
    }
    if (lane >= width || task >= tasks.span.end) continue;
    const RowEnd row_end = softmax.finish(sink_logit(p.sinks, at.head));
    sum.scale(row_end.normalizer);
    sum.store(p, out, static_cast<int>(col));
    if (col == 0) store_combined_statistics(p, s, source, row, row_end.lse2);
  }
}

}  // namespace mla::gpu
