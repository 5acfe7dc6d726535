// What mla_select and mla_topk mean. As in attention.hpp, every pointer is on the host.
#pragma once

#include <mla/select.h>

#include <span>
#include <vector>

#include "src/reference/source.hpp"

namespace mla::reference {

// In order of position, and with no padding.
std::vector<int32_t> topk(std::span<const double> scores, int k);

class Selector {
 public:
  explicit Selector(const mla_select_args& args);

  // Of the keys that a token sees.
  struct Row {
    std::vector<double> scores;
    std::vector<double> magnitudes;  // what each score would be if no term cancelled or were cut
    std::vector<int64_t> slots;
  };

  int tokens() const;
  int max_keys() const;
  Row score(int token) const;

 private:
  Row score(int request, int token, int later_tokens) const;

  mla_select_args args_;
  Source keys_;
};

}  // namespace mla::reference
