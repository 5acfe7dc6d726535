#include "src/reference/source.hpp"

#include <algorithm>

namespace mla::reference {
namespace {

int value_width(const mla_keys& keys) { return keys.d_v != 0 ? keys.d_v : keys.d_qk; }

int rope_width(const mla_keys& keys) {
  return keys.d_rope != 0 ? keys.d_rope : std::max(keys.d_qk - value_width(keys), 0);
}

// One array of keys in no cache, read as if each request were a page.
Cache as_cache(const mla_keys& keys, const void* data, const mla_strides& strides, int heads,
               int width) {
  mla_cache cache = MLA_CACHE_INIT;
  cache.format = keys.format;
  cache.page_size = keys.kv_len;
  cache.kv_heads = heads;
  cache.d_qk = width;
  cache.data = const_cast<void*>(data);
  cache.strides = {strides.request, strides.token, strides.head};
  return Cache(cache);
}

Cache first_array(const mla_attention_args& args) {
  if (args.keys == nullptr) return Cache(*args.cache);
  const mla_keys& keys = *args.keys;
  return as_cache(keys, keys.k, keys.k_strides, keys.kv_heads != 0 ? keys.kv_heads : args.heads,
                  keys.d_qk - (keys.k_rope != nullptr ? rope_width(keys) : 0));
}

}  // namespace

Source::Source(const mla_second_cache& second) : table_(second), first_(*second.cache) {}

Source::Source(const mla_attention_args& args)
    : table_{0,
             0,
             args.cache,
             args.selection,
             args.kv_lens,
             args.page_table,
             args.page_table_len,
             args.page_table_stride,
             args.page_offsets,
             0},
      starts_(args.kv_starts),
      keys_(args.keys),
      first_(first_array(args)) {
  kv_heads = first_.args().kv_heads;
  d_qk = keys_ != nullptr ? keys_->d_qk : first_.args().d_qk;
  d_v = keys_ != nullptr ? value_width(*keys_) : first_.args().d_v;
  d_rope = keys_ != nullptr ? rope_width(*keys_) : first_.args().d_rope;
  pages_ = static_cast<int>(first_.args().num_pages);
  page_size_ = first_.args().page_size;
  if (keys_ == nullptr) return;
  pages_ = keys_->kv_len != 0 ? args.batch : 1;
  page_size_ = static_cast<int>(keys_->kv_len + keys_->tokens);
  values_ = as_cache(*keys_, keys_->v, keys_->v_strides, kv_heads, d_v);
  if (keys_->k_rope != nullptr)
    ropes_ = as_cache(*keys_, keys_->k_rope, keys_->k_rope_strides,
                      keys_->rope_heads == 1 ? 1 : kv_heads, d_rope);
}

Source::Extent Source::extent(int request) const {
  const bool is_paged = keys_ == nullptr;
  const int64_t size = is_paged ? table_.page_table_len : keys_->kv_len + keys_->tokens;
  int64_t begin =
      is_paged ? request * (table_.page_table_stride != 0 ? table_.page_table_stride : size) : 0;
  int64_t end = begin + size;
  if (const int32_t* offsets = is_paged ? table_.page_offsets : keys_->offsets) {
    begin = offsets[request];
    end = offsets[request + 1];
    if (begin < 0 || end < begin || end > size) return {};
  }
  const int64_t room = (end - begin) * (is_paged ? first_.args().page_size : 1);
  const int64_t start = starts_ != nullptr ? starts_[request] : 0;
  if (start < 0 || start > room) return {};
  const int64_t length = table_.kv_lens != nullptr ? table_.kv_lens[request] : room - start;
  return {length, std::clamp<int64_t>(length, 0, room - start), start + (is_paged ? 0 : begin),
          is_paged ? table_.page_table + begin : nullptr};
}

std::optional<Place> Source::find(int request, const Extent& extent, int64_t key) const {
  if (key < 0 || key >= extent.readable) return {};
  const int64_t at = extent.first + key;
  if (keys_ != nullptr) return Place{keys_->kv_len != 0 ? request : 0, static_cast<int>(at)};
  const int64_t page_size = first_.args().page_size;
  const int page = extent.pages[at / page_size];
  return page >= 0 ? find_slot(page * page_size + at % page_size) : std::nullopt;
}

std::optional<Place> Source::find_slot(int64_t slot) const {
  const mla_cache& cache = first_.args();
  if (slot < 0 || slot >= cache.num_pages * cache.page_size) return {};
  return Place{static_cast<int>(slot / cache.page_size), static_cast<int>(slot % cache.page_size)};
}

void Source::read_key(Place place, int head, std::span<double> key) const {
  first_.read(place.page, place.slot, head, key);
  if (ropes_)
    ropes_->read(place.page, place.slot, head % ropes_->args().kv_heads,
                 key.subspan(d_qk - d_rope));
}

void Source::read_value(Place place, int head, std::span<double> key) const {
  (values_ ? *values_ : first_).read(place.page, place.slot, head, key);
}

}  // namespace mla::reference
