// The keys of a random case that are in no cache, or shared between requests.
#include <numeric>

#include "src/harness/generate.hpp"
#include "src/reference/cache.hpp"

namespace mla::harness {

void RandomCase::add_keys() {
  keys.format = shape_.format;
  keys.kv_heads = shape_.kv_heads;
  keys.d_qk = shape_.d_qk;
  keys.d_v = shape_.d_v;
  keys.d_rope = shape_.d_rope;
  keys.rope_heads = shape_.shared_rope ? 1 : 0;
  const std::vector<int> first_rows = place_requests();

  const bool is_flat = keys.kv_len == 0;
  const auto place_rows = [&](Array array, int heads, int width, mla_strides& declared) {
    return place(array, keys.format, is_flat ? 1 : args.batch,
                 keys.kv_len + static_cast<int>(keys.tokens), heads, width, declared);
  };
  const int rope = shape_.split_cache || shape_.shared_rope ? keys.d_rope : 0;
  const int rope_heads = shape_.shared_rope ? 1 : keys.kv_heads;
  const Placement k = place_rows(Array::kCache, keys.kv_heads, keys.d_qk - rope, keys.k_strides);
  const Placement v = place_rows(Array::kValues, keys.kv_heads, keys.d_v, keys.v_strides);
  const Placement k_rope =
      rope > 0 ? place_rows(Array::kCacheRope, rope_heads, rope, keys.k_rope_strides) : Placement{};

  const Draw draw(keys.format, MLA_ENCODING_OCP, false);
  for (int request = 0; request < args.batch; ++request) {
    for (int key = 0; key < shape_.kv_lens[request]; ++key) {
      for (int head = 0; head < keys.kv_heads && is_valid_in_block(request, key); ++head) {
        const auto part = [&](const Placement& placement, int its_head) {
          return row(placement, is_flat ? 0 : request, first_rows[request] + key, its_head);
        };
        fill(draw.row(random_, keys.d_qk), part(k, head), part(k_rope, head % rope_heads));
        fill(draw.row(random_, keys.d_v), part(v, head), {});
      }
    }
  }
}

// Sizes the arrays, and says where each request is in them. Lengths are given only where needed.
std::vector<int> RandomCase::place_requests() {
  std::vector<int> first_rows(args.batch);
  std::vector<int32_t> offsets{0};
  for (int turn = 0; turn < args.batch; ++turn) {
    const int request = shape_.keys == Keys::kByStarts ? args.batch - 1 - turn : turn;
    first_rows[request] = lead_of(request) + (shape_.keys == Keys::kByRequest ? 0 : offsets.back());
    offsets.push_back(first_rows[request] + shape_.kv_lens[request]);
  }
  if (shape_.keys == Keys::kByRequest) {
    keys.kv_len = std::max(*std::ranges::max_element(offsets), 1);
    if (std::ranges::count(offsets, keys.kv_len) < args.batch)
      assign(Array::kKvLens, shape_.kv_lens);
    return first_rows;
  }
  keys.tokens = offsets.back() + 1;  // one that no request owns
  if (shape_.keys == Keys::kByOffsets) {
    assign(Array::kPageOffsets, offsets);
  } else {
    assign(Array::kKvStarts, first_rows);
    assign(Array::kKvLens, shape_.kv_lens);
  }
  return first_rows;
}

// Starts a request with its group's keys: the first one's whole pages, and a copy of the rest.
void RandomCase::share_pages(int request) {
  int first = 0;
  auto group = shape_.groups.begin();
  for (; group != shape_.groups.end() && first + group->requests <= request; ++group)
    first += group->requests;
  if (group == shape_.groups.end() || request == first) return;

  const int pages = group->length / cache.page_size;
  for (int index = 0; index < pages; ++index) page_entry(request, index) = page_entry(first, index);
  view<int32_t>(Array::kKvLens)[request] = pages * cache.page_size;
  for (int slot = 0; slot < group->length % cache.page_size; ++slot) {
    append(request);
    for (int head = 0; head < cache.kv_heads; ++head) {
      const auto copy = [&](const Placement& part) {
        fill(row(part, page_entry(first, pages), slot, head),
             row(part, page_entry(request, pages), slot, head), {});
      };
      copy(pools_[0].ropes);
      if (cache.format != MLA_FORMAT_FP8_132_SHUFFLED) {
        copy(pools_[0].keys);
        continue;
      }
      const std::byte* from = row(pools_[0].keys, page_entry(first, pages), 0, head).data();
      std::byte* to = row(pools_[0].keys, page_entry(request, pages), 0, head).data();
      for (int i = 0; i < shape_.d_qk; ++i)
        to[reference::shuffled_offset(slot, i)] = from[reference::shuffled_offset(slot, i)];
    }
  }
}

}  // namespace mla::harness
