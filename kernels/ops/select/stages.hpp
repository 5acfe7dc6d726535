// The small steps of mla_select around its scoring and its top-k, which every back end shares. A
// call runs only those that it needs, in the order of Stage.
#pragma once

#include "kernels/ops/select/select.hpp"

namespace mla {

// A step for for_each_row().
struct SelectStage {
  Select s;

  // About the most items that a row has.
  int items() const {
    if (s.stage == Stage::kKeep) return s.keep_first + s.keep_last;
    return s.stage == Stage::kScoreBlocks ? s.max_blocks() : s.list_size;
  }

  MLA_INLINE void operator()(int row, int first, int stride) const {
    if (s.stage == Stage::kKeep) keep(row, first, stride);
    if (s.stage == Stage::kScoreBlocks) score_blocks(row, first, stride);
    if (s.stage == Stage::kList) list(row, first, stride);
  }

 private:
  // Raises the scores of a row's first and last keys. An absent key keeps its -infinity, since the
  // lists must name only keys that have a slot.
  MLA_INLINE void keep(int row, int first, int stride) const {
    const int length = s.lengths[row];
    const int kept = min(s.keep_first + s.keep_last, length);
    for (int i = first; i < kept; i += stride) {
      float& score = s.scores[row * s.scores_stride + (i < s.keep_first ? i : length - kept + i)];
      if (score != -kInfinity) score = kInfinity;
    }
  }

  MLA_INLINE void score_blocks(int row, int first, int stride) const {
    const int size = s.block_size.value();
    const int length = s.lengths[row];
    const int count = ceil_div(length, size);
    if (first == 0) s.block_counts[row] = count;
    for (int block = first; block < count; block += stride) {
      float best = block == count - 1 ? kInfinity : -kInfinity;
      for (int key = block * size; key < min((block + 1) * size, length); ++key)
        best = max(best, s.scores[row * s.scores_stride + key]);  // which passes over NaN
      s.block_scores[int64_t{row} * s.max_blocks() + block] = best;
    }
  }

  // Turns the indices of a row's best scores into its list.
  MLA_INLINE void list(int row, int first, int stride) const {
    const int each = s.expands ? s.ratio.value() : 1;
    const int whole = s.chosen_counts[row] * each;
    const int tail = s.list_size > s.topk * each ? s.ratio.remainder(s.seen_tokens[row]) : 0;
    if (first == 0 && s.counts != nullptr) s.counts[row] = whole + tail;
    for (int i = first; i < s.list_size; i += stride) {
      int entry = i < whole + tail ? s.seen_tokens[row] - (whole + tail - i) : -1;
      if (i < whole) {
        const int rank = s.expands ? s.ratio.quotient(i) : i;
        const int position = s.position_of(row, s.chosen[int64_t{row} * s.topk + rank]);
        entry = position * each + (i - rank * each);
        if (s.gives_slots) {
          const KeySlot slot = s.pages.locate(s.tables[row], position, position >= 0, s.faults);
          entry = slot.present() ? slot.page * s.pages.page_size.value() + slot.token : -1;
        }
      }
      s.lists[row * s.lists_stride + i] = entry;
    }
  }
};

}  // namespace mla
