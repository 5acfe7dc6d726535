// Taking one row of a transform through its norm, RoPE, Hadamard rotation and store.
//
// A back end supplies `Lanes`, which are kStepLanes lanes that each hold a chunk of the present
// step. On a GPU a thread is one or four of them, and on the CPU they are an array. In these, `col`
// is a lane's first column within the step:
//
//   each(f)             calls f(col, own)
//   exchange(mask, f)   calls f(col, own, other), where `other` is what lane ^ mask held before
//   sum(width, f)       returns the lanes' total of s = f(first + col, s), over the steps of a row
//   by_group(n, g, f)   calls f(col, own, g(largest_magnitude() over the lane's group of n lanes))
#pragma once

#include "kernels/ops/prepare/row_place.hpp"

namespace mla {

// The formats of a transform's rows. A kernel that knows some of them passes them as constants, and
// the compiler drops the code for all others.
struct RowFormats {
  Code code;  // of the values, or of a pooled row
  bool aligned;
  bool has_cache;
  Packing packing;

  MLA_INLINE static RowFormats of(const Transform& t) {
    return {t.pool.exists() ? Code::kFloat : t.code, t.aligned, t.slots.exists(), t.packing};
  }
};

class TransformedRow {
 public:
  MLA_DEVICE TransformedRow(const Prepare& p, const Transform& t, const RowPlace& place)
      : p_(p), t_(t), place_(place) {}

  // `source` is the place's, or a pooled row. Every lane of a wave must call this for the same
  // transform, since lanes exchange values.
  template <class Lanes>
  MLA_DEVICE void run(Lanes& lanes, const char* source, const RowFormats& formats) const {
    const auto read = [&](int col) MLA_INLINE_LAMBDA {
      return read_chunk(source, col, formats.code, formats.aligned,
                        place_.is_wanted && col < t_.width);
    };
    const Moments moments = measure([&](auto add) MLA_INLINE_LAMBDA {
      return lanes.sum(t_.norm.width, [&](int col, float sum) MLA_INLINE_LAMBDA {
        return add_chunk(col, read(col), sum, add);
      });
    });
    MLA_NO_UNROLL
    for (int first = 0; first < t_.width; first += kStepWidth) {
      lanes.each([&](int col, Values& own) MLA_INLINE_LAMBDA { own = read(first + col); });
      const bool turns =
          first < t_.turn.first_col + t_.turn.width && first + kStepWidth > t_.turn.first_col;
      transform_step(lanes, {first, turns, moments}, formats.aligned);
      store_step(lanes, first, formats);
    }
  }

  // The same where each step has lanes of its own, which already hold it from column `first` on, or
  // zeros if it is not wanted.
  // over_row(value) sums a value over all of the row's threads, and with_formats(f) calls f with
  // the row's formats, which must be aligned.
  template <class Lanes, class OverRow, class WithFormats>
  MLA_DEVICE void run_held(Lanes& lanes, int first, OverRow over_row,
                           WithFormats with_formats) const {
    const Moments moments = measure([&](auto add) MLA_INLINE_LAMBDA {
      float sum = 0;
      lanes.each([&](int col, const Values& own)
                     MLA_INLINE_LAMBDA { sum += add_chunk(first + col, own, 0, add); });
      return over_row(sum);
    });
    transform_step(lanes, {first, t_.turn.width > 0, moments}, true);
    with_formats([&](const RowFormats& formats)
                     MLA_INLINE_LAMBDA { store_step(lanes, first, formats); });
  }

 private:
  static constexpr int kAngles = kChunkValues / 2;  // the cosines or sines that are read at once

  struct Moments {
    float mean = 0;
    float factor = 1;  // the reciprocal of the deviation
  };

  struct Step {
    int first;   // column
    bool turns;  // whether any lane of the wave may have a RoPE column
    Moments moments;
  };

  template <class Add>
  MLA_DEVICE float add_chunk(int col, const Values& values, float before, Add add) const {
    float sum = before;
    MLA_UNROLL
    for (const float value : values.at) sum = add(value, sum);
    return col < t_.norm.width ? sum : before;
  }

  // total(add) folds the row's normed values with sum = add(value, sum). The variance is taken
  // around the mean in a pass of its own, so that a large mean cannot swamp it.
  template <class Total>
  MLA_DEVICE Moments measure(Total total) const {
    Moments moments;
    if (t_.norm.width == 0) return moments;
    const float share = fast_reciprocal(static_cast<float>(t_.norm.width));
    float squares = 0;
    if (t_.norm.subtracts_mean) [[unlikely]] {
      const float mean = moments.mean = total([](float value, float sum) { return sum + value; }) /
                                        static_cast<float>(t_.norm.width);
      squares =
          total([&](float value, float sum) { return fmaf(value - mean, value - mean, sum); });
    } else {
      squares = total([](float value, float sum) { return fmaf(value, value, sum); });
    }
    moments.factor = 1 / sqrtf(fmaf(squares, share, t_.norm.epsilon));
    return moments;
  }

  template <class Lanes>
  MLA_DEVICE void transform_step(Lanes& lanes, const Step& step, bool aligned) const {
    if (t_.norm.width > 0) normalize(lanes, step, aligned);
    if (step.turns) apply_rope(lanes, step.first, aligned);
    if (t_.hadamard > 0) apply_hadamard(lanes);
  }

  template <class Lanes>
  MLA_DEVICE void store_step(Lanes& lanes, int first, const RowFormats& formats) const {
    const Packing& packing = formats.packing;
    const RowPlace place = place_;
    const CacheRow target{
        place.target(t_, packing.scheme),
        packing,
        t_.width,
        formats.aligned,
        t_.min_scale_log2,
        packing.is_block() || packing.scheme.scale == Code::kNone ? 1 : t_.target.whole_scale()};
    const int written = place.is_written ? t_.width - first : 0;
    const bool is_scale_unstored =
        !formats.has_cache && packing.is_block() && t_.target.scales.data == nullptr;
    lanes.by_group(
        group_chunks(packing),
        [&](uint32_t largest) MLA_INLINE_LAMBDA { return target.scale_code(largest); },
        [&](int col, const Values& own, uint32_t code) MLA_INLINE_LAMBDA {
          if (col < written) store(target, formats.has_cache, first + col, own, code);
          if (col == 0 && first == 0 && place.folded != nullptr)
            *place.folded =
                place.head_weight * (is_scale_unstored ? target.row.decode_scale(code) : 1);
        });
  }

  template <class Lanes>
  MLA_DEVICE void normalize(Lanes& lanes, const Step& step, bool aligned) const {
    const Norm& norm = t_.norm;
    const int normed = place_.is_wanted ? norm.width - step.first : 0;
    if (norm.subtracts_mean) [[unlikely]] {
      lanes.each([&](int col, Values& own) MLA_INLINE_LAMBDA {
        MLA_UNROLL
        for (float& value : own.at) value -= col < normed ? step.moments.mean : 0;
      });
    }
    lanes.each([&](int col, Values& own) MLA_INLINE_LAMBDA {
      own = scaled(own, col < normed ? step.moments.factor : 1);
    });
    const auto apply = [&](const char* given, auto operation) MLA_INLINE_LAMBDA {
      lanes.each([&](int col, Values& own) MLA_INLINE_LAMBDA {
        if (col >= normed) return;
        const Values other = read_chunk(given, step.first + col, norm.code, aligned);
        MLA_UNROLL
        for (int i = 0; i < kChunkValues; ++i) own.at[i] = operation(own.at[i], other.at[i]);
      });
    };
    if (norm.weight != nullptr && norm.code == Code::kBf16 && aligned) {
      // The commonest weights take no branch, so that the loads of a thread's chunks overlap.
      constexpr uint32_t kOnes = 0x3f803f80;
      lanes.each([&](int col, Values& own) MLA_INLINE_LAMBDA {
        const Chunk codes = col < normed
                                ? load_codes(norm.weight + (step.first + col) * kValueBytes, 16)
                                : Chunk{kOnes, kOnes, kOnes, kOnes};
        const Values weights = decode(codes, Code::kBf16, {});
        MLA_UNROLL
        for (int i = 0; i < kChunkValues; ++i) own.at[i] *= weights.at[i];
      });
    } else if (norm.weight != nullptr) {
      apply(norm.weight, [](float value, float weight) { return value * weight; });
    }
    if (norm.bias != nullptr) [[unlikely]]
      apply(norm.bias, [](float value, float bias) { return value + bias; });
  }

  template <class Lanes>
  MLA_DEVICE void apply_rope(Lanes& lanes, int first, bool aligned) const {
    const Turn& turn = t_.turn;
    const int pairs = turn.width / 2;
    const auto start_of = [&](int col) MLA_INLINE_LAMBDA {
      const int start = first + col - turn.first_col;
      return place_.angles != nullptr && start < turn.width ? start : -1;
    };
    if (!turn.pairs_halves) {
      lanes.each([&](int col, Values& own) MLA_INLINE_LAMBDA {
        const int start = start_of(col);
        if (start < 0) return;
        const auto cosines = read_angles(start / 2, aligned);
        const auto sines = scaled(read_angles(pairs + start / 2, aligned), turn.sine_sign);
        const Values before = own;
        MLA_UNROLL
        for (int i = 0; i < kChunkValues; ++i)
          own.at[i] = fmaf(before.at[i], cosines.at[i / 2],
                           (i % 2 != 0 ? before.at[i ^ 1] : -before.at[i ^ 1]) * sines.at[i / 2]);
      });
      return;
    }
    lanes.exchange(
        pairs / kChunkValues, [&](int col, Values& own, const Values& other) MLA_INLINE_LAMBDA {
          const int start = start_of(col);
          if (start < 0) return;
          const int angle = start < pairs ? start : start - pairs;
          MLA_UNROLL
          for (int half = 0; half < kChunkValues; half += kAngles) {
            const auto cosines = read_angles(angle + half, aligned);
            const auto sines = scaled(read_angles(pairs + angle + half, aligned),
                                      start < pairs ? -turn.sine_sign : turn.sine_sign);
            MLA_UNROLL
            for (int i = 0; i < kAngles; ++i)
              own.at[half + i] =
                  fmaf(own.at[half + i], cosines.at[i], other.at[half + i] * sines.at[i]);
          }
        });
  }

  // Reads consecutive values of the position's row of cos_sin, with one branch on their format.
  MLA_DEVICE Vector<float, kAngles> read_angles(int first, bool aligned) const {
    Vector<float, kAngles> values;
    const auto read_as = [&](Code code) MLA_INLINE_LAMBDA {
      const char* own = place_.angles + first * (bits_of(code) / 8);
      if (aligned && code == Code::kFloat) {
        values = *reinterpret_cast<const Vector<float, kAngles>*>(own);
        return;
      }
      MLA_UNROLL
      for (int i = 0; i < kAngles; ++i) values.at[i] = read_plain(own, i, code);
    };
    if (p_.cos_sin_code == Code::kFloat) {
      read_as(Code::kFloat);
    } else {
      read_as(p_.cos_sin_code == Code::kBf16 ? Code::kBf16 : Code::kFp16);
    }
    return values;
  }

  // The fast Walsh-Hadamard transform: three stages within each chunk, and the rest between lanes.
  template <class Lanes>
  MLA_DEVICE void apply_hadamard(Lanes& lanes) const {
    lanes.each([&](int /*col*/, Values& own) MLA_INLINE_LAMBDA {
      own = scaled(own, t_.hadamard_factor);
      MLA_UNROLL
      for (int mask = 1; mask < kChunkValues; mask *= 2) {
        const Values before = own;
        MLA_UNROLL
        for (int i = 0; i < kChunkValues; ++i)
          own.at[i] = before.at[i ^ mask] + ((i & mask) != 0 ? -before.at[i] : before.at[i]);
      }
    });
    MLA_NO_UNROLL
    for (int mask = 1; mask * kChunkValues < t_.hadamard; mask *= 2) {
      lanes.exchange(mask, [&](int col, Values& own, const Values& other) MLA_INLINE_LAMBDA {
        const float sign = (col & mask * kChunkValues) != 0 ? -1.0F : 1.0F;
        MLA_UNROLL
        for (int i = 0; i < kChunkValues; ++i) own.at[i] = fmaf(own.at[i], sign, other.at[i]);
      });
    }
  }

  // `code` is from CacheRow::scale_code().
  MLA_DEVICE void store(const CacheRow& target, bool has_cache, int col, const Values& values,
                        uint32_t code) const {
    const Packing& packing = target.packing;
    if (packing.scheme.latent == Code::kFloat) {
      write_floats(reinterpret_cast<float*>(target.row.start()), col, values, target.aligned);
    } else if (has_cache || !packing.is_block()) {
      target.store_scaled(col, values, code);
    } else {
      target.row.store(col, t_.width, target.aligned,
                       quantize(packing, values, target.row.decode_scale(code)));
      if (t_.target.scales.data != nullptr && col % (1 << packing.scheme.group_log2) == 0)
        store_scale(col >> packing.scheme.group_log2, code);
    }
  }

  // Stores a scale of `out`. Unlike those of a cache, a row's words need not be contiguous.
  MLA_DEVICE void store_scale(int group, uint32_t code) const {
    const bool is_byte = t_.packing.scheme.scale != Code::kFloat;
    char* place = place_.scales + scale_offset(group, t_.scale_word_stride, is_byte);
    if (is_byte) {
      *place = static_cast<char>(code);
    } else {
      *reinterpret_cast<float*>(place) = bit_cast<float>(code);
    }
  }

  const Prepare& p_;
  const Transform& t_;
  const RowPlace& place_;
};

}  // namespace mla
