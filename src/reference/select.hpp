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

  // Of the keys that a token sees, in the order of its scores.
  struct Row {
    std::vector<double> scores;
    std::vector<double> magnitudes;  // what each score would be if no term cancelled or were cut
    std::vector<int64_t> positions;
    std::vector<int64_t> slots;
    int64_t seen_tokens = 0;
  };

  int tokens() const;
  int max_keys() const;
  int list_size() const;
  Row score(int token) const;

  // The lists that follow from a row's scores, with no padding.
  std::vector<int32_t> list(const Row& row, std::span<const double> scores) const;
  std::vector<int32_t> best_blocks(std::span<const double> scores) const;

 private:
  static constexpr int kDepth = 128;

  Row score(int request, int token, int whole_token, int later_tokens) const;
  std::vector<int64_t> positions_of(int whole_token, int64_t seen) const;
  int64_t offset(const mla_strides& strides, int width, int request, int token, int head) const;
  std::array<double, kDepth> read_query(int request, int token, int head) const;

  mla_select_args args_;
  Source keys_;
};

}  // namespace mla::reference
