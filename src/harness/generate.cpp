#include "src/harness/generate.hpp"

#include <algorithm>
#include <climits>
#include <cmath>
#include <numeric>
#include <tuple>

namespace mla::harness {
namespace {

bool has_whole_scale(mla_format format) {
  return format == MLA_FORMAT_E4M3 || format == MLA_FORMAT_E5M2;
}

}  // namespace

void RandomCase::fill(std::span<const std::byte> values, std::span<std::byte> first,
                      std::span<std::byte> second) {
  std::ranges::copy(values.first(first.size()), first.begin());
  std::ranges::copy(values.subspan(first.size()), second.begin());
}

RandomCase::RandomCase(const Shape& shape) : shape_(shape) {
  if (reference::token_bytes(shape.format) != 0) {
    shape_.d_qk = reference::token_values(shape.format);
    shape_.d_v = std::min(shape.d_v, shape_.d_qk);
  }
  if (shape.format == MLA_FORMAT_Q8_0)
    shape_.d_qk =
        (shape.d_qk + reference::kQ8Values - 1) / reference::kQ8Values * reference::kQ8Values;
  const auto fit_page = [](mla_format format, int& page_size) {
    if (format == MLA_FORMAT_FP8_132_SHUFFLED) page_size = (page_size + 15) / 16 * 16;
  };
  fit_page(shape_.format, shape_.page_size);
  fit_page(shape_.second.format, shape_.second.page_size);
  if (shape_.d_rope == 0)
    shape_.d_rope =
        reference::token_bytes(shape.format) != 0 ? 64 : std::max(shape_.d_qk - shape.d_v, 0);
  misaligned = shape.layout == Layout::kMisaligned;
  is_prefill = shape.prefill;

  args.batch = static_cast<int>(shape.kv_lens.size());
  args.heads = shape.heads;
  args.batch_invariant = shape.invariant ? 1 : 0;
  args.products = shape.fp8_products ? MLA_PRODUCTS_FP8 : MLA_PRODUCTS_EXACT;
  if (shape.fast_backward) args.products = MLA_PRODUCTS_FAST_BACKWARD;
  if (shape.int16_products) args.products = MLA_PRODUCTS_INT16;
  args.softcap = shape.softcap;
  args.softmax_scale = static_cast<float>(shape.logit_deviation / std::sqrt(shape_.d_qk));
  args.out_format = shape.out_format;

  place_queries();
  draw_queries();
  draw_masks();
  if (shape.keys != Keys::kPaged) {
    add_keys();
  } else {
    add_source(0, {shape.format, shape.encoding, shape_.page_size, shape.topk, shape.positions});
  }
  if (shape.second.format != 0) add_source(1, shape_.second);
  second.ratio = shape.second.ratio;
  if (!shape.sinks) return;
  // Near the LSE, where they matter.
  std::normal_distribution<float> normal(static_cast<float>(3 * shape.logit_deviation), 2);
  std::ranges::generate(allocate<float>(Array::kSinks, args.heads),
                        [&] { return normal(random_); });
}

RandomCase::Placement RandomCase::place(Array array, mla_format format, int64_t outer, int tokens,
                                        int heads, int width, mla_strides& declared) {
  const int narrow = reference::is_16_bit(format) ? 2 : 1;
  const int element = format == 0 || format == MLA_FORMAT_FP32 ? 4 : narrow;
  const int alignment = format == 0 ? 4 : alignment_of(format);
  int64_t gap = 0;
  if (shape_.layout == Layout::kPadded) gap = 48 / element;
  const bool is_odd =
      shape_.layout == Layout::kMisaligned || (shape_.odd_q_strides && array == Array::kQ);
  if (is_odd) gap = 3 * alignment / element;
  const int64_t row_gap = reference::trailing_bytes(format) != 0 ? 0 : gap;
  int64_t head_stride = width + row_gap;
  int64_t token_stride = heads * head_stride + row_gap;
  const int64_t extent = tokens * token_stride;
  const int64_t outer_stride = gap > 0 ? 2 * extent + gap : extent;
  if (shape_.layout == Layout::kHeadMajor) {
    token_stride = width;
    head_stride = tokens * token_stride;
  }
  if (is_odd || shape_.layout != Layout::kPacked)
    declared = {outer > 1 ? outer_stride : 0, token_stride, head_stride};
  const int lead = misaligned && format != 0 ? alignment : 0;
  allocate<std::byte>(array, lead + ((outer - 1) * outer_stride + extent) * element);
  return {array,
          lead,
          width * element,
          {outer_stride * element, token_stride * element, head_stride * element}};
}

RandomCase::Placement RandomCase::place_by_token(Array array, mla_format format, int heads,
                                                 int width, mla_strides& declared) {
  if (shape_.q_lens.empty())
    return place(array, format, args.batch, shape_.q_len, heads, width, declared);
  return place(array, format, 1, static_cast<int>(args.q_tokens), heads, width, declared);
}

std::span<std::byte> RandomCase::row(const Placement& placement, int outer, int token, int head) {
  const auto [outer_stride, token_stride, head_stride] = placement.strides;
  return view<std::byte>(placement.array)
      .subspan(placement.lead + outer * outer_stride + token * token_stride + head * head_stride,
               placement.width);
}

std::span<std::byte> RandomCase::token_row(const Placement& placement, int request, int token,
                                           int head) {
  if (shape_.q_lens.empty()) return row(placement, request, token, head);
  return row(placement, 0, view<int32_t>(Array::kQOffsets)[request] + token, head);
}

void RandomCase::place_queries() {
  if (shape_.q_lens.empty()) {
    args.q_len = shape_.q_len;
  } else {
    const std::span offsets = allocate<int32_t>(Array::kQOffsets, args.batch + 1);
    offsets[0] = 0;
    std::partial_sum(shape_.q_lens.begin(), shape_.q_lens.end(), offsets.begin() + 1);
    args.q_tokens = std::max(offsets.back() + 1, shape_.token_room);  // no request owns the last
  }
  const bool is_fp16 =
      std::ranges::count(std::array{shape_.format, shape_.second.format, shape_.out_format},
                         MLA_FORMAT_FP16) > 0;
  const mla_format wide = is_fp16 ? MLA_FORMAT_FP16 : MLA_FORMAT_BF16;
  if (shape_.e4m3_q) {
    args.q_format = MLA_FORMAT_E4M3;
    args.q_encoding = shape_.encoding;
    allocate<float>(Array::kQScale, 1)[0] = Draw::kScale;
  }
  if (shape_.float_q) args.q_format = MLA_FORMAT_FP32;
  const mla_format format = args.q_format != 0 ? args.q_format : wide;
  const mla_format out_format = shape_.float_out ? MLA_FORMAT_FP32 : wide;
  if (shape_.float_q || shape_.float_out)
    std::tie(args.q_format, args.out_format) = std::pair(format, out_format);
  q_draw_ = Draw(format, args.q_encoding, false);

  const int rope = shape_.split_q ? shape_.d_rope : 0;
  q_ = place_by_token(Array::kQ, format, args.heads, shape_.d_qk - rope, args.q_strides);
  if (rope > 0)
    q_rope_ = place_by_token(Array::kQRope, format, args.heads, rope, args.q_rope_strides);
  place_by_token(Array::kOut, out_format, args.heads, shape_.d_v, args.out_strides);
  place_by_token(Array::kLse, 0, args.heads, 1, args.lse_strides);
  if (shape_.max_logits)
    place_by_token(Array::kMaxLogits, 0, args.heads, 1, args.max_logits_strides);
}

void RandomCase::draw_queries() {
  for (int request = 0; request < args.batch; ++request) {
    for (int index = 0; index < q_len(request) * args.heads; ++index) {
      const auto part = [&](const Placement& placement) {
        return token_row(placement, request, index / args.heads, index % args.heads);
      };
      fill(q_draw_.row(random_, shape_.d_qk), part(q_), part(q_rope_));
    }
  }
}

void RandomCase::add_source(size_t source, const SecondShape& own) {
  mla_cache& its_cache = cache_of(source);
  its_cache.format = own.format;
  its_cache.encoding = own.encoding;
  its_cache.page_size = own.page_size;
  its_cache.kv_heads = shape_.kv_heads;
  its_cache.d_qk = shape_.d_qk;
  its_cache.d_v = shape_.d_v;
  its_cache.d_rope = shape_.d_rope;
  // Page 0 stays poison, since that is where a wrong lookup is likeliest to land.
  its_cache.num_pages = 1 + (source == 0 ? place_table(source, args) : place_table(source, second));
  pools_[source].draw = Draw(own.format, own.encoding, shape_.uneven);
  place_cache(source);

  std::ranges::fill(allocate<int32_t>(of_source(source, Array::kKvLens), args.batch), 0);
  for (int request = 0; request < args.batch; ++request) {
    if (source == 0) share_pages(request);
    while (view<int32_t>(of_source(source, Array::kKvLens))[request] < shape_.kv_lens[request])
      append(source, request);
  }
  selection_of(source).topk = own.topk;
  selection_of(source).kind = own.positions ? MLA_INDEX_POSITION : MLA_INDEX_SLOT;
  if (own.topk > 0) draw_lists(source);
}

// Returns the pages that the requests need.
template <class Table>
int64_t RandomCase::place_table(size_t source, Table& table) {
  const int page_size = cache_of(source).page_size;
  std::vector<int32_t> counts;
  counts.reserve(shape_.kv_lens.size());
  for (int request = 0; request < args.batch; ++request) {
    const int64_t room =
        int64_t{shape_.kv_lens[request]} + shape_.room + (source == 0 ? lead_of(request) : 0);
    counts.push_back(static_cast<int32_t>((room + page_size - 1) / page_size));
  }
  const int64_t widest = std::max(*std::ranges::max_element(counts), 1);
  const int64_t stride = shape_.layout == Layout::kPacked ? widest : widest + 3;

  std::vector<int64_t>& rows = pools_[source].table_rows;
  int64_t entries = 0;
  for (const int32_t count : counts) {
    rows.push_back(entries);
    entries += shape_.csr ? count : stride;
  }
  table.page_table_len = shape_.csr ? std::max<int64_t>(entries, 1) : widest;
  allocate<int32_t>(of_source(source, Array::kPageTable), std::max<int64_t>(entries, 1));
  if (shape_.csr) {
    rows.push_back(entries);
    std::ranges::copy(
        rows, allocate<int32_t>(of_source(source, Array::kPageOffsets), args.batch + 1).begin());
  } else if (stride != widest) {
    table.page_table_stride = stride;
  }
  int64_t pages = std::reduce(counts.begin(), counts.end(), int64_t{0});
  for (const Group& group : shape_.groups)
    pages -= int64_t{std::max(group.requests - 1, 0)} * (group.length / page_size);
  return pages;
}

void RandomCase::place_cache(size_t source) {
  mla_cache& own = cache_of(source);
  Pool& pool = pools_[source];
  pool.free_pages.resize(own.num_pages - 1);
  std::iota(pool.free_pages.begin(), pool.free_pages.end(), 1);
  std::ranges::shuffle(pool.free_pages, std::mt19937_64(own.num_pages));

  const auto place_pages = [&](Array array, int width, mla_cache_strides& declared) {
    mla_strides strides{};
    const Placement placement = place(of_source(source, array), own.format, own.num_pages,
                                      own.page_size, own.kv_heads, width, strides);
    declared = {strides.request, strides.token, strides.head};
    if (own.encoding == MLA_ENCODING_FNUZ)
      std::ranges::fill(bytes(placement.array), std::byte{0x80});
    return placement;
  };
  const int rope = shape_.split_cache && own.format <= MLA_FORMAT_E5M2 ? own.d_rope : 0;
  pool.keys =
      place_pages(Array::kCache, reference::row_elements(own.format, own.d_qk - rope), own.strides);
  if (rope > 0) pool.ropes = place_pages(Array::kCacheRope, rope, own.rope_strides);
  if (has_whole_scale(own.format))
    allocate<float>(of_source(source, Array::kCacheScale), 1)[0] = Draw::kScale;
  const int trailing = reference::trailing_bytes(own.format);
  if (trailing == 0) return;

  // Its scales are the second part of a drawn row.
  pool.keys.width -= trailing;
  pool.keys.strides[1] = pool.keys.width;
  pool.ropes = {pool.keys.array,
                pool.keys.lead + int64_t{own.page_size} * pool.keys.width,
                trailing,
                {pool.keys.strides[0], trailing, 0}};
}

int32_t& RandomCase::page_entry(int request, int index, size_t source) {
  return view<int32_t>(
      of_source(source, Array::kPageTable))[pools_[source].table_rows[request] + index];
}

int RandomCase::slot_of(int request, int position, size_t source) {
  const int page_size = cache_of(source).page_size;
  if (source == 0) position += lead_of(request);
  return page_entry(request, position / page_size, source) * page_size + position % page_size;
}

RandomCase::ByteRange RandomCase::append(size_t source, int request) {
  Pool& pool = pools_[source];
  const int page_size = cache_of(source).page_size;
  const int index = view<int32_t>(of_source(source, Array::kKvLens))[request]++;
  const int position = index + (source == 0 ? lead_of(request) : 0);
  const int slot = position % page_size;
  int32_t& page = page_entry(request, position / page_size, source);
  if (page < 0) {
    page = pool.free_pages.back();
    pool.free_pages.pop_back();
  }
  for (int head = 0; head < shape_.kv_heads && is_valid_in_block(request, index); ++head) {
    const std::span values = pool.draw.row(random_, shape_.d_qk);
    if (cache_of(source).format != MLA_FORMAT_FP8_132_SHUFFLED) {
      fill(values, row(pool.keys, page, slot, head), row(pool.ropes, page, slot, head));
      // Rows are drawn from a few thousand. Unless that is wanted, index keys must not tie so
      // often.
      if (cache_of(source).format == MLA_FORMAT_FP8_132 && !shape_.uneven) {
        const std::span codes = row(pool.keys, page, slot, head).first(shape_.d_qk);
        for (int turn = 0; turn < 2; ++turn)
          std::swap(codes[random_() % codes.size()], codes[random_() % codes.size()]);
      }
      continue;
    }
    std::byte* start = row(pool.keys, page, 0, head).data();
    for (int i = 0; i < shape_.d_qk; ++i) start[reference::shuffled_offset(slot, i)] = values[i];
    std::ranges::copy(values.subspan(shape_.d_qk), row(pool.ropes, page, slot, head).begin());
  }
  const std::span added = row(pool.keys, page, slot, 0);
  return {static_cast<size_t>(added.data() - bytes(pool.keys.array).data()), added.size()};
}

void RandomCase::draw_lists(size_t source) {
  mla_selection& own = selection_of(source);
  pools_[source].lists =
      place_by_token(of_source(source, Array::kIndices), 0, 1, own.topk, own.strides);
  own.strides.head = 0;
  if (shape_.list_lengths) {
    const int64_t tokens =
        shape_.q_lens.empty() ? int64_t{args.batch} * shape_.q_len : args.q_tokens;
    std::ranges::generate(
        allocate<int32_t>(of_source(source, Array::kListLengths), is_prefill ? tokens : args.batch),
        [&] { return static_cast<int32_t>(random_() % (own.topk + 1)); });
  }
  for (int request = 0; request < args.batch; ++request) {
    std::vector<int> deck(shape_.kv_lens[request]);
    std::iota(deck.begin(), deck.end(), 0);
    size_t listed = 0;  // by the query before, whose keys are at the front of the deck
    for (int token = 0; token < q_len(request); ++token) {
      const std::span indices = list(request, token, source);
      const auto shared = static_cast<size_t>(shape_.list_overlap * static_cast<double>(listed));
      const int later = shape_.causal_lists ? q_len(request) - 1 - token : 0;
      const size_t seen = std::max(shape_.kv_lens[request] - later, 0);
      for (size_t i = 0; i < std::min(indices.size(), seen); ++i) {
        std::swap(deck[i],
                  deck[i + random_() % ((i < std::min(shared, listed) ? listed : seen) - i)]);
        indices[i] = own.kind == MLA_INDEX_POSITION ? deck[i] : slot_of(request, deck[i], source);
      }
      listed = std::min(indices.size(), seen);
      if (shape_.holes > 0) spoil(source, request, token);
    }
  }
}

void RandomCase::spoil(size_t source, int request, int token) {
  const mla_cache& own = cache_of(source);
  const bool holds_slots = selection_of(source).kind == MLA_INDEX_SLOT;
  const std::array<int32_t, 4> holes{
      -1, INT_MIN, INT_MAX,
      holds_slots ? static_cast<int32_t>(own.num_pages * own.page_size) : shape_.kv_lens[request]};
  std::bernoulli_distribution is_hole(shape_.holes);
  for (int32_t& index : list(request, token, source)) {
    if (is_hole(random_)) index = holes[random_() % holes.size()];
  }
}

}  // namespace mla::harness
