// Seeded random calls of mla_select, and measuring their results.
#pragma once

#include <mla/select.h>

#include "src/harness/accuracy.hpp"
#include "src/harness/operator_case.hpp"

namespace mla::harness {

struct SelectCall {
  mla_select_args args = MLA_SELECT_ARGS_INIT;
  mla_cache cache = MLA_CACHE_INIT;

  mla_call_info needs(const Client& client);
  mla_status call(const Client& client, const Buffer& workspace);
};

enum class Blocks { kNone, kBest, kCandidates };

// What a selection has beyond a Shape. Fields that mla_select_args also has mean the same.
struct SelectFeatures {
  bool e2m1_q = false;
  int ratio = 1;  // the shape's lengths count keys, and each request has a few tokens more
  mla_expansion expand = MLA_EXPAND_NONE;
  bool has_starts = false;
  bool has_ends = false;
  int keep_first = 0;
  int keep_last = 0;
  Blocks levels = Blocks::kNone;
  int block_size = 8;
  int blocks = 4;
};

class SelectCase : public OnHost<SelectCall> {
 public:
  // Of the shape it takes the lengths, heads, formats, pages, layout, `causal`, `topk` and
  // `positions`. The call asks for scores and counts.
  explicit SelectCase(Shape shape, const SelectFeatures& features = {});

  // The scores must be within the kernel's limit, and the lists exactly right for those scores. At
  // most `max_rows` tokens are compared, evenly spread.
  Accuracy measure(std::string_view kernel, int max_rows = INT_MAX) const;

 private:
  void draw_e2m1_queries(Layout layout, std::array<int, 3> sizes, std::mt19937_64& random);
  void add_features(const SelectFeatures& features, int longest, std::mt19937_64& random);
};

// Whether a list holds these entries, and then only -1.
bool holds_exactly(std::span<const int32_t> list, std::vector<int32_t> entries);

}  // namespace mla::harness
