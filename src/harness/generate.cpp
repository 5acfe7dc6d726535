#include "src/harness/generate.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "src/reference/reference.hpp"

namespace mla::harness {
namespace {

constexpr size_t kPoolValues = size_t{1} << 20;

std::vector<uint16_t> draw_pool(mla_format format) {
  std::mt19937_64 random(format);
  std::normal_distribution<double> normal;
  std::vector<uint16_t> pool(kPoolValues);
  std::ranges::generate(pool, [&] { return reference::bits_of(format, normal(random)); });
  return pool;
}

// Rows are copied from random places in this, since drawing gigabytes value by value takes minutes.
const std::vector<uint16_t>& normal_pool(mla_format format) {
  if (format == MLA_FORMAT_FP16) {
    static const std::vector<uint16_t> fp16 = draw_pool(format);
    return fp16;
  }
  static const std::vector<uint16_t> bf16 = draw_pool(format);
  return bf16;
}

}  // namespace

RandomCase::RandomCase(const Shape& shape) : shape_(shape) {
  if (shape_.d_rope == 0) shape_.d_rope = shape.d_qk - shape.d_v;
  lead = shape.layout == Layout::kMisaligned ? 1 : 0;
  args.batch = static_cast<int>(shape.kv_lens.size());
  args.heads = shape.heads;
  args.mask = shape.causal ? MLA_MASK_CAUSAL : MLA_MASK_NONE;
  args.softmax_scale = static_cast<float>(shape.logit_deviation / std::sqrt(shape.d_qk));
  cache.format = shape.format;
  cache.page_size = shape.page_size;
  cache.kv_heads = shape.kv_heads;
  cache.d_qk = shape.d_qk;
  cache.d_v = shape.d_v;
  cache.d_rope = shape.d_rope;

  place_queries();
  place_cache();
  draw_queries();
  std::ranges::fill(allocate<int32_t>(Array::kKvLens, args.batch), 0);
  for (int request = 0; request < args.batch; ++request) {
    for (int token = 0; token < shape.kv_lens[request]; ++token) append(request);
  }
}

template <class T, class Strides>
RandomCase::Placement RandomCase::place(Array array, int64_t outer, int tokens, int heads,
                                        int width, Strides& declared) {
  int64_t gap = 0;
  if (shape_.layout == Layout::kPadded) gap = 24;
  if (shape_.layout == Layout::kMisaligned) gap = 3;
  int64_t head_stride = width + gap;
  int64_t token_stride = heads * head_stride + gap;
  const int64_t extent = tokens * token_stride;
  const int64_t outer_stride = gap > 0 ? 2 * extent : extent;
  if (shape_.layout == Layout::kHeadMajor) {
    token_stride = width;
    head_stride = tokens * token_stride;
  }
  if (shape_.layout != Layout::kPacked)
    declared = {outer > 1 ? outer_stride : 0, token_stride, head_stride};
  allocate<T>(array, lead + (outer - 1) * outer_stride + extent);
  return {array, width, {outer_stride, token_stride, head_stride}};
}

void RandomCase::place_queries() {
  int outer = args.batch;
  int tokens = shape_.q_len;
  if (shape_.q_lens.empty()) {
    args.q_len = tokens;
  } else {
    const std::span offsets = allocate<int32_t>(Array::kQOffsets, args.batch + 1);
    offsets[0] = 0;
    std::partial_sum(shape_.q_lens.begin(), shape_.q_lens.end(), offsets.begin() + 1);
    outer = 1;
    tokens = offsets.back() + 1;  // one that no request owns
    args.q_tokens = tokens;
  }
  const int rope = shape_.split_q ? shape_.d_rope : 0;
  q_ = place<uint16_t>(Array::kQ, outer, tokens, args.heads, shape_.d_qk - rope, args.q_strides);
  if (rope > 0)
    q_rope_ = place<uint16_t>(Array::kQRope, outer, tokens, args.heads, rope, args.q_rope_strides);
  place<uint16_t>(Array::kOut, outer, tokens, args.heads, shape_.d_v, args.out_strides);
  place<float>(Array::kLse, outer, tokens, args.heads, 1, args.lse_strides);
}

void RandomCase::place_cache() {
  std::vector<int32_t> counts;
  counts.reserve(shape_.kv_lens.size());
  for (const int length : shape_.kv_lens) {
    counts.push_back(static_cast<int32_t>((int64_t{length} + shape_.room + shape_.page_size - 1) /
                                          shape_.page_size));
  }
  const int64_t used = std::reduce(counts.begin(), counts.end(), int64_t{0});
  const int64_t widest = std::max(*std::ranges::max_element(counts), 1);
  const int64_t stride = shape_.layout == Layout::kPacked ? widest : widest + 3;
  int64_t entries = 0;
  for (const int32_t count : counts) {
    table_rows_.push_back(entries);
    entries += shape_.csr ? count : stride;
  }
  args.page_table_len = shape_.csr ? std::max<int64_t>(entries, 1) : widest;
  allocate<int32_t>(Array::kPageTable, std::max<int64_t>(entries, 1));
  if (shape_.csr) {
    table_rows_.push_back(entries);
    std::ranges::copy(table_rows_, allocate<int32_t>(Array::kPageOffsets, args.batch + 1).begin());
  } else if (stride != widest) {
    args.page_table_stride = stride;
  }

  // Page 0 stays poison, since that is where a wrong lookup is likeliest to land.
  cache.num_pages = used + 1;
  free_pages_.resize(used);
  std::iota(free_pages_.begin(), free_pages_.end(), 1);
  std::ranges::shuffle(free_pages_, std::mt19937_64(used));

  const auto place_pages = [&](Array array, int width, mla_cache_strides& declared) {
    return place<uint16_t>(array, cache.num_pages, shape_.page_size, shape_.kv_heads, width,
                           declared);
  };
  const int rope = shape_.split_cache ? shape_.d_rope : 0;
  keys_ = place_pages(Array::kCache, shape_.d_qk - rope, cache.strides);
  if (rope > 0) key_ropes_ = place_pages(Array::kCacheRope, rope, cache.rope_strides);
}

std::span<uint16_t> RandomCase::row(const Placement& placement, int outer, int token, int head) {
  const auto [outer_stride, token_stride, head_stride] = placement.strides;
  return view<uint16_t>(placement.array)
      .subspan(lead + outer * outer_stride + token * token_stride + head * head_stride,
               placement.width);
}

void RandomCase::draw_row(const Placement& latent, const Placement& rope, int outer, int token,
                          int head) {
  const uint16_t* values = &normal_pool(shape_.format)[random_() % (kPoolValues - shape_.d_qk)];
  std::copy_n(values, latent.width, row(latent, outer, token, head).begin());
  std::copy_n(values + latent.width, rope.width, row(rope, outer, token, head).begin());
}

void RandomCase::draw_queries() {
  const bool ragged = !shape_.q_lens.empty();
  const int tokens = ragged ? view<int32_t>(Array::kQOffsets).back() : shape_.q_len;
  for (int outer = 0; outer < (ragged ? 1 : args.batch); ++outer) {
    for (int token = 0; token < tokens; ++token) {
      for (int head = 0; head < args.heads; ++head) draw_row(q_, q_rope_, outer, token, head);
    }
  }
}

int32_t& RandomCase::page_entry(int request, int index) {
  return view<int32_t>(Array::kPageTable)[table_rows_[request] + index];
}

RandomCase::ByteRange RandomCase::append(int request) {
  const int position = view<int32_t>(Array::kKvLens)[request]++;
  const int slot = position % shape_.page_size;
  int32_t& page = page_entry(request, position / shape_.page_size);
  if (slot == 0) {
    page = free_pages_.back();
    free_pages_.pop_back();
  }
  for (int head = 0; head < shape_.kv_heads; ++head) draw_row(keys_, key_ropes_, page, slot, head);
  const auto added = std::as_bytes(row(keys_, page, slot, 0));
  return {static_cast<size_t>(added.data() - bytes(Array::kCache).data()), added.size()};
}

std::span<uint16_t> RandomCase::key(int request, int position, int kv_head) {
  return row(keys_, page_entry(request, position / shape_.page_size), position % shape_.page_size,
             kv_head);
}

std::span<uint16_t> RandomCase::query(int request, int token, int head) {
  if (shape_.q_lens.empty()) return row(q_, request, token, head);
  return row(q_, 0, view<int32_t>(Array::kQOffsets)[request] + token, head);
}

}  // namespace mla::harness
