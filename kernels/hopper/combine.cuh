// How the warps of a Hopper block combine the partial results of a work item.
//
// The whole chip waits for this code, which runs once and from cold instruction caches. So a lane
// computes every address before the parts are ready, loads all its parts at once, and has few
// instructions left after that.
//
// The output is counted in 16-byte chunks, as if its rows had kMaxDv columns. If there are few
// parts, a lane takes several chunks of a row. If there are many, lanes form layers, which share
// out the parts and reduce by shuffles. The bits of a result depend on that shape, but not on which
// lane or block computes it.
#pragma once

#include "kernels/common/numeric/quantized_row.hpp"
#include "kernels/common/scheduler/combine.hpp"
#include "kernels/gpu/partials.hpp"
#include "kernels/gpu/sm90/copies.cuh"
#include "kernels/gpu/wave.hpp"

namespace mla::gpu::hopper {

inline constexpr int kRowChunks = kMaxDv / kChunkValues;
inline constexpr int kGroupChunks = PartialRow::kGroupCols / kChunkValues;

// Writes a lane's share of a combined row, as store_output() and store_statistics() would. Those
// read the Problem and branch on it; this does so in its constructor, while the parts are still
// awaited.
class CombinedRow {
 public:
  MLA_DEVICE CombinedRow(const Problem& p, RowIndex at, int chunk, bool stores)
      : out_(reinterpret_cast<Chunk*>(p.out.row(at)) + chunk),
        lse_(stores && chunk == 0 && p.lse.data != nullptr ? reinterpret_cast<float*>(p.lse.row(at))
                                                           : nullptr),
        chunks_(stores ? p.d_v / kChunkValues - chunk : 0),
        sink2_(sink_logit(p.sinks, at.head)),
        empty_lse_(reported_lse(-kInfinity, p.empty_lse_is_positive)),
        format_(static_cast<int>(p.format)),
        rounding_(static_cast<int>(p.rounding)) {
    materialize(out_, lse_, chunks_, sink2_, empty_lse_, format_, rounding_);
  }

  // Normalizes and stores kCount chunks, which are kStep chunks apart.
  template <int kStep, int kCount>
  MLA_DEVICE void store(Values (&values)[kCount], Softmax softmax) const {
    const RowEnd end = softmax.finish(sink2_);
    if (lse_ != nullptr) store_global(lse_, softmax.sum == 0 ? empty_lse_ : end.lse2 * kLn2);
    MLA_UNROLL
    for (Values& chunk : values) chunk = scaled(chunk, end.normalizer);
    if (rounding_ != static_cast<int>(Rounding::kNearestEven)) [[unlikely]] {
      MLA_UNROLL
      for (int i = 0; i < kCount * kChunkValues; ++i) {
        float& value = values[i / kChunkValues].at[i % kChunkValues];
        value = before_rounding(value, static_cast<Rounding>(rounding_));
      }
    }
    const auto store_as = [&]<class T>(T) {
      MLA_UNROLL
      for (int i = 0; i < kCount; ++i) {
        if (i * kStep < chunks_) store_global(out_ + i * kStep, rounded<T>(values[i]));
      }
    };
    if (MLA_FP16 && format_ == static_cast<int>(Format::kFp16)) {
      store_as(Fp16());
    } else {
      store_as(Bf16());
    }
  }

 private:
  Chunk* out_;
  float* lse_;
  int chunks_;  // those that the output row has from out_ on, or 0 if the lane stores nothing
  float sink2_;
  float empty_lse_;
  int format_;
  int rounding_;
};

// A lane's kChunks chunks of one part. A part that was never read has no weight.
template <int kChunks>
class StoredChunks {
 public:
  static constexpr int kStep = kRowChunks / kChunks;

  // `weights` is the byte offset from the chunk at `first` to its PartialRow::Weight.
  MLA_DEVICE void read(const char* first, int weights) {
    const auto* groups = reinterpret_cast<const float2*>(first + weights);
    MLA_UNROLL
    for (int i = 0; i < kChunks; ++i) {
      chunks_[i] = load_last_time(reinterpret_cast<const Chunk*>(first) + i * kStep);
      if (i == 0) {
        const float2 weight = load_now(groups);
        scales_[0] = weight.x;
        lse2_ = weight.y;
      } else {
        scales_[i] = load_now(&groups[i * kStep / kGroupChunks].x);
      }
    }
  }

  MLA_DEVICE float lse2() const { return lse2_; }

  MLA_DEVICE void add_to(Values (&sums)[kChunks], float weight) const {
    MLA_UNROLL
    for (int i = 0; i < kChunks; ++i) {
      const Values values = decode(chunks_[i], Code::kFp16, {});
      MLA_UNROLL
      for (int col = 0; col < kChunkValues; ++col)
        sums[i].at[col] = fmaf(weight * scales_[i], values.at[col], sums[i].at[col]);
    }
  }

 private:
  Chunk chunks_[kChunks] = {};
  float scales_[kChunks] = {};
  float lse2_ = -kInfinity;
};

// The parts that a lane loads at once: every 2^layers_log2-th part from `first` on.
template <int kChunks, int kParts>
class LaneParts {
 public:
  MLA_DEVICE LaneParts(const Schedule& s, const SplitWorkItem& work_item, int row, int chunk,
                       int first, int layers_log2, bool reads) {
    const auto address = [&](int part) {
      return reinterpret_cast<const char*>(
                 s.partial<PartialRow>(work_item.partial_row(s, part, row))) +
             ptrdiff_t{chunk} * kChunkBytes;
    };
    const int layers = 1 << layers_log2;
    first_ = address(first);
    second_ = address(first + layers);
    stride_ = static_cast<int>(address(2) - address(1)) * layers;
    weights_ = (kRowChunks - chunk) * kChunkBytes + chunk / kGroupChunks * int{sizeof(float2)};
    count_ = reads ? (work_item.parts() - first + layers - 1) >> layers_log2 : 0;
    max_count_ = (work_item.parts() - (first & -layers) + layers - 1) >> layers_log2;
    materialize(first_, second_, stride_, weights_, count_);
  }

  // Loads the parts, and returns their largest LSE.
  MLA_DEVICE float read() {
    for_each([&](int i) {
      if (i < count_)
        parts_[i].read(i == 0 ? first_ : second_ + int64_t{i - 1} * stride_, weights_);
    });
    float top = -kInfinity;
    MLA_UNROLL
    for (const auto& part : parts_) top = fmaxf(top, part.lse2());
    return top;
  }

  MLA_DEVICE void add_to(Values (&sums)[kChunks], Softmax& softmax) const {
    for_each([&](int i) { parts_[i].add_to(sums, softmax.add(parts_[i].lse2())); });
  }

 private:
  // Calls `use` with the index of each part that any lane has. It may add a few more, to save
  // branches.
  template <class Use>
  MLA_DEVICE void for_each(Use use) const {
    constexpr int kBetweenExits = kChunks == 1 ? 3 : 1;
    MLA_UNROLL
    for (int i = 0; i < kParts; ++i) {
      if (i >= 2 && i % kBetweenExits == 0 && i >= max_count_) break;
      use(i);
    }
  }

  const char* first_;
  const char* second_;  // parts after the second are stride_ bytes apart
  int stride_;
  int weights_;
  int count_;
  int max_count_;
  StoredChunks<kChunks> parts_[kParts];
};

// How the first kThreads threads of a block share out a combine.
template <int kThreads>
class CombineShape {
 public:
  CombineShape() = default;

  // Chooses the shape for a block with about `chunks` chunks to write. With `is_invariant`, it
  // depends on `parts` alone.
  MLA_DEVICE CombineShape(int parts, int chunks, bool is_invariant)
      : lane_chunks_(1), layers_log2_(0) {
    while (2 * lane_chunks_ * max(parts, 2) <= kSlots &&
           (is_invariant || lane_chunks_ * kThreads < chunks))
      lane_chunks_ *= 2;
    if (lane_chunks_ > 1) return;
    // A further layer of otherwise idle lanes is worth its shuffles if it saves each lane three
    // parts.
    const auto wants_layer = [&] {
      const bool has_room = !is_invariant && chunks << (layers_log2_ + 1) <= kThreads;
      return (has_room ? 6 : kMaxParts) << layers_log2_ < parts;
    };
    while (layers_log2_ < kMaxLayersLog2 && wants_layer()) ++layers_log2_;
  }

  // A block's share must be a multiple of this.
  MLA_DEVICE int grain() const { return lane_chunks_ > 1 ? kRowChunks : 2; }

  // Combines a span of chunks. Calls `ready` before it reads any part, and gives up if that returns
  // false.
  template <class Ready>
  MLA_DEVICE void combine(const Problem& p, const Schedule& s, const SplitWorkItem& work_item,
                          Span chunks, Ready ready) const {
    dispatch<1>(p, s, work_item, chunks, ready);
    if (p.max_logits.data == nullptr) [[likely]]
      return;
    // A row's max logit is written by the block that has the row's first chunk.
    const int row = ceil_div(chunks.begin, kRowChunks) + static_cast<int>(threadIdx.x);
    if (ready() && row * kRowChunks < chunks.end)
      *reinterpret_cast<float*>(p.max_logits.row(work_item.locate(p, row))) =
          combined_max2(s, work_item, row) * kLn2;
  }

 private:
  static constexpr int kSlots = 16;  // the chunks that a lane reads at once
  // A lane's parts at one chunk each; 132 parts then fit eight layers.
  static constexpr int kMaxParts = 17;
  static constexpr int kMaxLayersLog2 = 4;  // with more layers, no two lanes would share a sector

  template <int kChunks, class Ready>
  MLA_DEVICE void dispatch(const Problem& p, const Schedule& s, const SplitWorkItem& work_item,
                           Span chunks, Ready ready) const {
    if constexpr (kChunks < kSlots / 2) {
      if (lane_chunks_ > kChunks) return dispatch<2 * kChunks>(p, s, work_item, chunks, ready);
    }
    run<kChunks>(p, s, work_item, {chunks.begin / kChunks, chunks.end / kChunks},
                 kChunks == 1 ? layers_log2_ : 0, ready);
  }

  // A task is kChunks of a row.
  template <int kChunks, class Ready>
  MLA_DEVICE static void run(const Problem& p, const Schedule& s, const SplitWorkItem work_item,
                             Span tasks, int layers_log2, Ready ready) {
    constexpr int kParts = kChunks == 1 ? kMaxParts : kSlots / kChunks;
    constexpr int kRowTasks = StoredChunks<kChunks>::kStep;
    const int width = kWarpLanes >> layers_log2;
    const int warp = uniform(static_cast<int>(threadIdx.x / kWarpLanes));
    const int begin = tasks.begin + warp * width;
    // An idle warp runs the loop at once without loads or stores, which warms the instruction cache
    // for the others.
    const bool warms_code = warp == kThreads / kWarpLanes - 1 && begin >= tasks.end;
    MLA_NO_UNROLL
    for (int first = warms_code ? tasks.end - 1 : begin; first < tasks.end;
         first += kThreads >> layers_log2) {
      const int lane = unhoisted_lane_index();
      const auto task = static_cast<unsigned>(min(first + (lane & (width - 1)), tasks.end - 1));
      const auto row = static_cast<int>(task / kRowTasks);
      const auto chunk = static_cast<int>(task % kRowTasks);
      const bool stores = !warms_code && lane < width && first + lane < tasks.end;
      const CombinedRow output(p, work_item.locate(p, row), chunk, stores);
      Values sums[kChunks] = {};
      Softmax softmax;
      int done = 0;
      do {
        LaneParts<kChunks, kParts> parts(s, work_item, row, chunk,
                                         done + (lane << layers_log2) / kWarpLanes, layers_log2,
                                         !warms_code);
        if (!warms_code && !ready()) return;
        float top = parts.read();
        across_layers(width, [&](int mask) { top = fmaxf(top, shuffle_xor(top, mask)); });
        const float factor = softmax.raise_max(top);
        if constexpr (kChunks == 1) sums[0] = scaled(sums[0], factor);
        parts.add_to(sums, softmax);
        done += kParts << layers_log2;
      } while (kChunks == 1 && done < work_item.parts());

      across_layers(width, [&](int mask) {
        softmax.sum += shuffle_xor(softmax.sum, mask);
        MLA_UNROLL
        for (float& value : sums[0].at) value += shuffle_xor(value, mask);
      });
      output.store<kRowTasks>(sums, softmax);
    }
  }

  template <class Step>
  MLA_DEVICE static void across_layers(int width, Step step) {
    MLA_NO_UNROLL
    for (int mask = width; mask < kWarpLanes; mask *= 2) step(mask);
  }

  int lane_chunks_;
  int layers_log2_;
};

}  // namespace mla::gpu::hopper
