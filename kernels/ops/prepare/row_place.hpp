// Finding where one row of a transform comes from and goes to, and checking its position and slot.
#pragma once

#include "kernels/ops/prepare/prepare.hpp"

namespace mla {

struct alignas(16) RowPlace {
  const char* source = nullptr;  // null unless the row is wanted
  const char* angles = nullptr;  // its position's cosines and sines, if it is wanted and has RoPE
  char* latent = nullptr;        // these three are the parts of its target
  char* rope = nullptr;
  char* scales = nullptr;
  float* folded = nullptr;  // where its head's weight goes, if it has one and is written
  float head_weight = 0;
  bool is_wanted = false;   // whether its values are needed
  bool is_written = false;  // one that is not wanted may still be written, as zeros

  // Returns a row's values, whether or not they are wanted. It is null if there is no such row.
  MLA_DEVICE static const char* values_of(const Transform& t, int row) {
    return row < t.rows ? t.values.row({0, t.heads.quotient(row), t.heads.remainder(row)})
                        : nullptr;
  }

  // Rows from t.rows on are skipped, and those that are not `given` are left out.
  MLA_DEVICE static RowPlace of(const Prepare& p, const Transform& t, int row, bool given = true) {
    RowPlace own;
    if (row >= t.rows) return own;
    const RowIndex at{0, t.heads.quotient(row), t.heads.remainder(row)};
    const bool has_position = t.turn.width > 0 || t.ratio.value() > 1;
    const int64_t position = has_position ? p.positions[at.token] : 0;
    const int64_t given_slot = t.slots.exists() ? t.slots[at.token] : 0;
    const HeadWeights& weights = t.head_weights;
    const float weight =
        weights.folded != nullptr ? read_plain(weights.given.row(at), 0, weights.code) : 0;

    const bool is_in_range = position >= 0 && position < kMaxKeys;
    const int within = is_in_range ? t.ratio.remainder(static_cast<int>(position)) : 0;
    own.is_wanted = given && (!is_in_range || within == t.ratio.value() - 1);
    KeySlot slot{0, 0};
    if (t.slots.exists() && own.is_wanted) {
      slot = slot_to_write(t.pages, given_slot, p.faults);
      own.is_wanted = slot.present();
    }
    if (own.is_wanted &&
        (!is_in_range || (t.turn.width > 0 && position - within >= p.max_positions))) {
      p.faults.raise(Fault::kPosition);
      own.is_wanted = false;
    }
    own.is_written = own.is_wanted || !t.slots.exists();

    const RowIndex to = t.slots.exists() ? RowIndex{slot.page, slot.token, at.head} : at;
    own.latent = QuantizedRow(t.target, to).start();
    own.rope = t.target.rope.row(to);
    own.scales = t.target.scales.row(to);
    if (own.is_written && weights.folded != nullptr) own.folded = weights.folded + row;
    if (!own.is_wanted) return own;
    own.source = t.values.row(at);
    own.head_weight = weight * weights.factor;
    if (t.turn.width > 0)
      own.angles = p.cos_sin + (position - within) * t.turn.width * (bits_of(p.cos_sin_code) / 8);
    return own;
  }

  MLA_DEVICE QuantizedRow target(const Transform& t, const QuantScheme& scheme) const {
    QuantizedTensor alone;
    alone.latent.data = latent;
    alone.rope.data = rope;
    alone.rope_col = t.target.rope_col;
    alone.scales.data = scales;
    return {alone, {0, 0, 0}, scheme};
  }
};

}  // namespace mla
