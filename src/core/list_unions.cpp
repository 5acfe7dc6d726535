#include "src/core/list_unions.hpp"

#include <algorithm>
#include <bit>

#include "src/core/kernel_table.hpp"

namespace mla {
namespace {

// Returns log2 of the queries that share a union in a block of `rows` rows.
int union_log2_of(const Problem& p, int rows) {
  const int longest = std::max({p.sources[0].selection.topk, p.sources[1].selection.topk});
  const int most =
      std::min({rows / p.heads(), kMaxUnionKeys >> padded_list_log2(longest), 1 << kMaxUnionLog2});
  return std::max(static_cast<int>(std::bit_width<unsigned>(most)) - 1, 0);
}

// Whether a call is long enough that the four launches which find and try its unions matter little.
// A prompt's lists share the most, so it may be shorter than a decode step.
bool is_long(const Problem& p, const Device& device) {
  constexpr int kMinPrefillTiles = 128;  // for each SM
  constexpr int kMinDecodeTiles = 512;
  const int64_t keys = p.sources[0].selection.topk + p.sources[1].selection.topk;
  return p.queries.tokens * keys / kTileKeys >=
         int64_t{p.is_prefill ? kMinPrefillTiles : kMinDecodeTiles} *
             device.properties().compute_units;
}

bool may_take_unions(const Problem& p, const Device& device) {
  return p.queries.sparse() && !p.invariant && is_long(p, device);
}

// Places the arrays from address `start` on, and returns their end.
uintptr_t place_arrays(ListUnions& unions, uintptr_t start) {
  const Problem& p = unions.given;
  const auto take = [&]<class T>(T*& array, int64_t count) {
    start = round_up<uintptr_t>(start, kChunkBytes);
    array = std::bit_cast<T*>(start);
    start += count * sizeof(T);
  };
  UnionMembers& members = unions.members;
  for (int index = 0; index < kSources; ++index) {
    const int topk = p.sources[index].selection.topk;
    take(unions.slots[index], int64_t{p.queries.tokens} * topk);
    take(unions.lengths[index], p.queries.tokens);
    members.second_list_word = members.token_words;
    members.token_words += ceil_div(topk << unions.union_log2, kTileKeys);
  }
  take(members.words, int64_t{p.queries.tokens} * members.token_words);
  take(unions.verdict, 1);
  return round_up<uintptr_t>(start, kChunkBytes);
}

}  // namespace

size_t union_bytes(const Context& context, const Problem& p) {
  if (!may_take_unions(p, context.device())) return 0;
  int log2 = 0;
  for (const Kernel& kernel : kernel_table()) {
    if (kernel.serves<Problem>() && kernel.on().unions != nullptr &&
        context.unavailable(kernel).empty())
      log2 = std::max(log2, union_log2_of(p, kernel.on().unions->rows));
  }
  ListUnions unions{p, log2, 0, {}, {}, {}, nullptr};
  return log2 > 0 ? place_arrays(unions, 0) : 0;
}

bool takes_unions(const Context& context, const Kernel& kernel, const Problem& p) {
  const UnionSteps* steps = kernel.on().unions;
  const auto has_int_slots = [](const KeySource& source) {
    return int64_t{source.pages.num_pages} * source.pages.page_size.value() <= INT32_MAX;
  };
  return steps != nullptr && may_take_unions(p, context.device()) && p.queries.tokens > p.batch &&
         p.kv_heads.value() == 1 && p.prefix.groups == 0 && union_log2_of(p, steps->rows) > 0 &&
         std::ranges::all_of(p.sources, has_int_slots) && steps->tile_cost(p) > 0;
}

ListUnions place_unions(const UnionSteps& steps, const Problem& p, void* room) {
  ListUnions unions{p, union_log2_of(p, steps.rows), steps.tile_cost(p), {}, {}, {}, nullptr};
  place_arrays(unions, reinterpret_cast<uintptr_t>(room));
  return unions;
}

Problem united(const ListUnions& unions) {
  Problem p = unions.given;
  p.queries.union_log2 = unions.union_log2;
  p.mask = {};
  p.members = unions.members;
  for (int index = 0; index < p.source_count; ++index) {
    Selection& selection = p.sources[index].selection;
    const int64_t row_bytes = selection.topk * int64_t{sizeof(int32_t)};
    selection = {.indices = {reinterpret_cast<char*>(unions.slots[index]),
                             p.queries.q_len * row_bytes, row_bytes},
                 .lengths = unions.lengths[index],
                 .topk = selection.topk << unions.union_log2,
                 .request_lengths = p.queries.q_len,
                 .token_lengths = 1};
  }
  return p;
}

}  // namespace mla
