// The lists of an attention call that has a window over one cache, and a second cache.
//
// Attention kernels join two caches only through lists. So such a call first writes each token's
// window into its workspace as a list of slots, and then runs as a sparse call. If the second cache
// has no selection either, all tokens share one list of its positions 0, 1, 2 and so on, of which
// each has its own length.
#pragma once

#include <string>

#include "kernels/common/attention/problem.hpp"
#include "src/runtime/device.hpp"

namespace mla {

// Also a step for for_each_row(), whose rows are the tokens.
struct WindowLists {
  int size = 0;  // the keys in a window; 0 if the call needs no such lists
  int batch = 0;
  Queries queries;
  Mask mask;
  PagedKeys pages;  // of the first cache
  FaultFlags faults;

  int second_size = 0;  // the room in the second cache's page table; 0 if that has a selection
  int ratio = 0;        // 0 if a token sees the whole second cache
  const int32_t* second_kv_lens = nullptr;

  int32_t* slots = nullptr;  // these four are in the workspace
  int32_t* lengths = nullptr;
  int32_t* second_lengths = nullptr;
  int32_t* second_positions = nullptr;

  size_t bytes() const {
    const size_t words = size_t{1} * queries.tokens * (size + 2) + second_size;
    return size > 0 ? round_up<size_t>(words * sizeof(int32_t), kChunkBytes) : 0;
  }

  // Places the lists at the start of `workspace`, and points the call's selections at them.
  void place(void* workspace, Problem& p) {
    slots = static_cast<int32_t*>(workspace);
    lengths = slots + int64_t{queries.tokens} * size;
    second_lengths = lengths + queries.tokens;
    second_positions = second_lengths + queries.tokens;
    const auto point = [&](Selection& selection, int32_t* list, int64_t stride,
                           const int32_t* own) {
      selection.indices = {reinterpret_cast<char*>(list), queries.q_len * stride, stride, 0};
      selection.lengths = own;
      selection.request_lengths = queries.q_len;
      selection.token_lengths = 1;
    };
    point(p.sources[0].selection, slots, size * int64_t{sizeof(int32_t)}, lengths);
    if (second_size > 0) point(p.sources[1].selection, second_positions, 0, second_lengths);
  }

  MLA_INLINE void operator()(int row, int first, int stride) const {
    for (int64_t i = int64_t{row} * stride + first; i < second_size;
         i += int64_t{queries.tokens} * stride)
      second_positions[i] = static_cast<int>(i);

    const int request = queries.owner_of(row, batch);
    if (request < 0) {
      if (first == 0) lengths[row] = second_lengths[row] = 0;
      return;
    }
    const QueryRange range = queries.of(request, faults);
    const KeyRange keys = pages.of(request, faults);
    const Visibility visibility = Visibility::of(mask, queries, request, range, keys, faults);
    const int token = row - request * queries.q_len;
    const int begin = visibility.begin(mask, token);
    const int length = visibility.end(mask, token) - begin;
    for (int i = first; i < length; i += stride) {
      const KeySlot slot = pages.locate(keys.pages, begin + i, true, faults);
      slots[int64_t{row} * size + i] =
          slot.present() ? slot.page * pages.page_size.value() + slot.token : -1;
    }
    if (first != 0) return;
    lengths[row] = length;
    if (second_size == 0) return;
    const int position = visibility.diagonal + token - range.first_token;
    const int seen = ratio > 0 ? max(position + 1, 0) / ratio : second_size;
    second_lengths[row] = clamp(min(seen, second_kv_lens[request]), 0, second_size);
  }
};

namespace cpu {
void list_window(const WindowLists& lists, Device& device, void* stream);
}

namespace gpu {
// Returns why the device cannot run list_window(), or "".
std::string load_window(Device& device);
void list_window(const WindowLists& lists, Device& device, void* stream);
}  // namespace gpu

}  // namespace mla
