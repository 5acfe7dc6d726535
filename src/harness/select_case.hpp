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

class SelectCase : public OnHost<SelectCall> {
 public:
  // Of the shape it takes the lengths, heads, formats, pages, layout, `causal`, `topk` and
  // `positions`. The call asks for scores and counts.
  explicit SelectCase(Shape shape);

  // The scores must be within the kernel's limit, and the lists exactly right for those scores. At
  // most `max_rows` tokens are compared, evenly spread.
  Accuracy measure(std::string_view kernel, int max_rows = INT_MAX) const;
};

// Whether a list holds these positions, as they are or as `slots`, and then only -1.
bool holds_exactly(std::span<const int32_t> list, std::vector<int32_t> positions,
                   std::span<const int64_t> slots = {});

}  // namespace mla::harness
