// One validated mla_cache_append, and its arithmetic. A back end only shares out the chunks between
// threads, and finds the largest magnitude in each scale group.
#pragma once

#include "kernels/ops/cache/cache_row.hpp"

namespace mla {

struct Rotation {
  Integers positions;  // absent if the call applies no RoPE
  const char* cos_sin = nullptr;
  Code code = Code::kFloat;  // of cos_sin
  int max_positions = 0;
  int pairs = 0;
  bool interleaved = false;
};

struct Append {
  int rows = 0;  // tokens * KV heads
  Divisor kv_heads;
  int d_qk = 0;
  bool aligned = false;  // as Problem::aligned
  Integers slots;
  QuantizedTensor keys;
  QuantizedTensor cache;
  PagedKeys pages;
  Rotation rotation;
  FaultFlags faults;
};

// Moves one row from the keys to the cache.
class AppendedRow {
 public:
  // Rows from a.rows on are skipped. `packing` is the cache's.
  MLA_INLINE AppendedRow(const Append& a, int row, const Packing& packing, bool aligned)
      : a_(a), packing_(packing), aligned_(aligned), width_(packing.width(a.d_qk)) {
    const int token = a.kv_heads.quotient(min(row, a.rows - 1));
    head_ = a.kv_heads.remainder(row);
    source_ = QuantizedRow(a.keys, {0, token, head_}, a.keys.scheme_of_16_bits());
    packing_.scheme.fnuz = a.cache.scheme.fnuz;
    slot_ = row < a.rows ? a.slots[token] : -1;
    position_ = a.rotation.positions.exists() ? a.rotation.positions[token] : 0;
    if (!packing.is_block()) whole_scale_ = a.cache.whole_scale();
  }

  // Finds the row's cache slot, and returns whether it has one. The row's loads need not wait for
  // this.
  MLA_INLINE bool locate_slot() {
    const KeySlot slot = slot_to_write(a_.pages, slot_, a_.faults);
    wanted_ = slot.present();
    target_ = QuantizedRow(a_.cache, {max(slot.page, 0), slot.token, head_}, packing_);
    if (!a_.rotation.positions.exists() || !wanted_) return wanted_;
    wanted_ = position_ >= 0 && position_ < a_.rotation.max_positions;
    if (wanted_) {
      angles_ =
          a_.rotation.cos_sin + position_ * 2 * a_.rotation.pairs * (bits_of(a_.rotation.code) / 8);
    } else {
      a_.faults.raise(Fault::kPosition);
    }
    return wanted_;
  }

  MLA_INLINE int group_chunks() const { return mla::group_chunks(packing_); }

  MLA_INLINE Chunk load(int col) const {
    return col < width_ ? source_.load(col, width_, aligned_) : Chunk{};
  }

  MLA_INLINE Values values(int col, const Chunk& codes) const {
    Values values = decode(codes, source_.code(col), source_.scheme());
    const int first = width_ - 2 * a_.rotation.pairs;
    if (angles_ == nullptr || col + kChunkValues <= first) return values;
    MLA_UNROLL
    for (int i = 0; i < kChunkValues; ++i) {
      if (col + i >= first && col + i < width_) values.at[i] = turn(values.at[i], col + i - first);
    }
    return values;
  }

  // Quantizes and stores a chunk. `largest` is largest_magnitude() over the chunk's scale group.
  MLA_INLINE void store(int col, const Values& values, uint32_t largest) const {
    if (!wanted_ || col >= width_) return;
    CacheRow{target_, packing_, width_, aligned_, min_scale_log2(packing_.scheme), whole_scale_}
        .store(col, values, largest);
  }

 private:
  // Returns value `index` of the RoPE part after its rotation.
  MLA_INLINE float turn(float value, int index) const {
    const int pairs = a_.rotation.pairs;
    const bool is_second = a_.rotation.interleaved ? index % 2 != 0 : index >= pairs;
    const int apart = a_.rotation.interleaved ? 1 : pairs;
    const int angle = a_.rotation.interleaved ? index / 2 : index - (is_second ? pairs : 0);
    const int other_col = width_ - 2 * pairs + index + (is_second ? -apart : apart);
    const uint16_t bits = *reinterpret_cast<const uint16_t*>(source_.column(other_col));
    const float other = source_.code(0) == Code::kFp16 ? Fp16::decode(bits) : Bf16::decode(bits);
    const float sine = read_plain(angles_, pairs + angle, a_.rotation.code);
    return fmaf(value, read_plain(angles_, angle, a_.rotation.code),
                (is_second ? other : -other) * sine);
  }

  const Append& a_;
  Packing packing_;
  bool aligned_;
  int width_;
  int head_;
  int64_t slot_;
  int64_t position_;
  float whole_scale_ = 1;
  bool wanted_ = false;
  QuantizedRow source_;
  QuantizedRow target_;
  const char* angles_ = nullptr;
};

}  // namespace mla
