// Taking one row of a transform through its norm, RoPE, Hadamard rotation and store.
//
// A back end supplies `Lanes`, which are kStepLanes lanes that each hold a chunk of the present
// step. On a GPU a thread is one or four of them, and on the CPU they are an array. In these, `col`
// is a lane's first column within the step:
//
//   each(f)             calls f(col, own)
//   exchange(mask, f)   calls f(col, own, other), where `other` is what lane ^ mask held before
//   sum(width, f)       returns the lanes' total of s = f(first + col, s), over the steps of a row
//   with_largest(n, f)  calls f(col, own, largest_magnitude() over the lane's group of n lanes)
#pragma once

#include "kernels/ops/prepare/prepare.hpp"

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
  // Rows from t.rows on are skipped, and those that are not `given` are left out.
  MLA_DEVICE TransformedRow(const Prepare& p, const Transform& t, int row, bool given = true)
      : p_(p), t_(t), row_(row), at_{0, t.heads.quotient(row), t.heads.remainder(row)} {
    if (row >= t.rows) return;
    is_wanted_ = given;
    const bool has_position = t.turn.width > 0 || t.ratio.value() > 1;
    const int64_t position = has_position ? p.positions[at_.token] : 0;
    const bool is_in_range = position >= 0 && position < kMaxKeys;
    const int within = is_in_range ? t.ratio.remainder(static_cast<int>(position)) : 0;
    if (is_in_range && within != t.ratio.value() - 1) is_wanted_ = false;
    if (t.slots.exists() && is_wanted_) {
      slot_ = slot_to_write(t.pages, t.slots[at_.token], p.faults);
      is_wanted_ = slot_.present();
    }
    if (is_wanted_ &&
        (!is_in_range || (t.turn.width > 0 && position - within >= p.max_positions))) {
      p.faults.raise(Fault::kPosition);
      is_wanted_ = false;
    }
    is_written_ = is_wanted_ || !t.slots.exists();
    if (is_wanted_ && t.turn.width > 0)
      angles_ = p.cos_sin + (position - within) * t.turn.width * (bits_of(p.cos_sin_code) / 8);
  }

  // Whether the row's values are needed. One that is left out may still be written, as zeros.
  MLA_DEVICE bool is_wanted() const { return is_wanted_; }
  MLA_DEVICE bool is_written() const { return is_written_; }

  MLA_DEVICE const char* values() const { return t_.values.row(at_); }

  // `source` is values(), or a pooled row. Every lane of a wave must call this for the same
  // transform, since lanes exchange values.
  template <class Lanes>
  MLA_DEVICE void run(Lanes& lanes, const char* source, const RowFormats& formats) const {
    const auto read = [&](int col) MLA_INLINE_LAMBDA {
      return read_chunk(source, col, formats.code, formats.aligned, is_wanted_ && col < t_.width);
    };
    const Moments moments = measure(lanes, read);
    const QuantizedRow target(t_.target,
                              formats.has_cache ? RowIndex{slot_.page, slot_.token, at_.head} : at_,
                              formats.packing.scheme);
    MLA_NO_UNROLL
    for (int first = 0; first < t_.width; first += kStepWidth) {
      lanes.each([&](int col, Values& own) MLA_INLINE_LAMBDA { own = read(first + col); });
      lanes.each([&](int col, Values& own) MLA_INLINE_LAMBDA {
        if (is_wanted_ && first + col < t_.norm.width)
          normalize(first + col, moments, formats.aligned, own);
      });
      if (first < t_.turn.first_col + t_.turn.width && first + kStepWidth > t_.turn.first_col)
        apply_rope(lanes, first);
      if (t_.hadamard > 0) apply_hadamard(lanes);
      lanes.with_largest(group_chunks(formats.packing),
                         [&](int col, const Values& own, uint32_t largest) MLA_INLINE_LAMBDA {
                           if (is_written_ && first + col < t_.width)
                             store(target, formats, first + col, own, largest);
                         });
    }
  }

 private:
  struct Moments {
    float mean = 0;
    float factor = 1;  // the reciprocal of the deviation
  };

  // The variance is taken around the mean in a pass of its own, so that a large mean cannot swamp
  // it.
  template <class Lanes, class Read>
  MLA_DEVICE Moments measure(Lanes& lanes, Read read) const {
    Moments moments;
    if (t_.norm.width == 0) return moments;
    MLA_NO_UNROLL
    for (int power = t_.norm.subtracts_mean ? 1 : 2; power <= 2; ++power) {
      const float total = lanes.sum(t_.norm.width, [&](int col, float before) MLA_INLINE_LAMBDA {
        const Values values = read(col);
        float sum = before;
        MLA_UNROLL
        for (const float value : values.at)
          sum = fmaf(value - moments.mean, power == 2 ? value - moments.mean : 1, sum);
        return col < t_.norm.width ? sum : before;
      });
      const float mean = total / static_cast<float>(t_.norm.width);
      if (power == 1) moments.mean = mean;
      if (power == 2) moments.factor = 1 / sqrtf(mean + t_.norm.epsilon);
    }
    return moments;
  }

  MLA_DEVICE void normalize(int col, Moments moments, bool aligned, Values& own) const {
    const Norm& norm = t_.norm;
    MLA_UNROLL
    for (float& value : own.at) value = (value - moments.mean) * moments.factor;
    if (norm.weight != nullptr) {
      const Values weights = read_chunk(norm.weight, col, norm.code, aligned);
      MLA_UNROLL
      for (int i = 0; i < kChunkValues; ++i) own.at[i] *= weights.at[i];
    }
    if (norm.bias != nullptr) {
      const Values biases = read_chunk(norm.bias, col, norm.code, aligned);
      MLA_UNROLL
      for (int i = 0; i < kChunkValues; ++i) own.at[i] += biases.at[i];
    }
  }

  template <class Lanes>
  MLA_DEVICE void apply_rope(Lanes& lanes, int first) const {
    const Turn& turn = t_.turn;
    const int pairs = turn.width / 2;
    const auto start_of = [&](int col) MLA_INLINE_LAMBDA {
      const int start = first + col - turn.first_col;
      return angles_ != nullptr && start < turn.width ? start : -1;
    };
    if (!turn.pairs_halves) {
      lanes.each([&](int col, Values& own) MLA_INLINE_LAMBDA {
        const int start = start_of(col);
        if (start < 0) return;
        const auto cosines = read_angles<kChunkValues / 2>(start / 2);
        const auto sines = scaled(read_angles<kChunkValues / 2>(pairs + start / 2), turn.sine_sign);
        const Values before = own;
        MLA_UNROLL
        for (int i = 0; i < kChunkValues; ++i)
          own.at[i] = fmaf(before.at[i], cosines.at[i / 2],
                           (i % 2 != 0 ? before.at[i ^ 1] : -before.at[i ^ 1]) * sines.at[i / 2]);
      });
      return;
    }
    lanes.exchange(pairs / kChunkValues,
                   [&](int col, Values& own, const Values& other) MLA_INLINE_LAMBDA {
                     const int start = start_of(col);
                     if (start < 0) return;
                     const int angle = start < pairs ? start : start - pairs;
                     const Values cosines = read_angles<kChunkValues>(angle);
                     const Values sines = scaled(read_angles<kChunkValues>(pairs + angle),
                                                 start < pairs ? -turn.sine_sign : turn.sine_sign);
                     MLA_UNROLL
                     for (int i = 0; i < kChunkValues; ++i)
                       own.at[i] = fmaf(own.at[i], cosines.at[i], other.at[i] * sines.at[i]);
                   });
  }

  // Reads consecutive values of the position's row of cos_sin, with one branch on their format.
  template <int kCount>
  MLA_DEVICE Vector<float, kCount> read_angles(int first) const {
    Vector<float, kCount> values;
    const auto read_as = [&](Code code) MLA_INLINE_LAMBDA {
      MLA_UNROLL
      for (int i = 0; i < kCount; ++i) values.at[i] = read_plain(angles_, first + i, code);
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

  MLA_DEVICE void store(const QuantizedRow& row, const RowFormats& formats, int col,
                        const Values& values, uint32_t largest) const {
    const Packing& packing = formats.packing;
    float unstored_scale = 1;
    if (packing.scheme.latent == Code::kFloat) {
      write_floats(reinterpret_cast<float*>(row.start()), col, values, formats.aligned);
    } else if (formats.has_cache || !packing.is_block()) {
      const float whole_scale = packing.is_block() ? 1 : t_.target.whole_scale();
      CacheRow{row, packing, t_.width, formats.aligned, t_.min_scale_log2, whole_scale}.store(
          col, values, largest);
    } else {
      const uint32_t code = choose_scale(packing.scheme, largest, t_.min_scale_log2);
      const float scale = row.decode_scale(code);
      row.store(col, t_.width, formats.aligned, quantize(packing, values, scale));
      if (t_.target.scales.data == nullptr) {
        unstored_scale = scale;
      } else if (col % (1 << packing.scheme.group_log2) == 0) {
        store_scale(col >> packing.scheme.group_log2, code);
      }
    }
    const HeadWeights& weights = t_.head_weights;
    if (col == 0 && weights.folded != nullptr) {
      const float weight = is_wanted_ ? read_plain(weights.given.row(at_), 0, weights.code) : 0;
      weights.folded[row_] = weight * weights.factor * unstored_scale;
    }
  }

  // Stores a scale of `out`. Unlike those of a cache, a row's words need not be contiguous.
  MLA_DEVICE void store_scale(int group, uint32_t code) const {
    char* first = t_.target.scales.row(at_);
    if (t_.packing.scheme.scale == Code::kFloat) {
      *reinterpret_cast<float*>(first + group * t_.scale_word_stride) = bit_cast<float>(code);
    } else {
      first[group / 4 * t_.scale_word_stride + group % 4] = static_cast<char>(code);
    }
  }

  const Prepare& p_;
  const Transform& t_;
  int row_;
  RowIndex at_;
  KeySlot slot_{0, 0};
  bool is_wanted_ = false;
  bool is_written_ = false;
  const char* angles_ = nullptr;
};

}  // namespace mla
