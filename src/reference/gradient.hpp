// What the backward calls mean. Every pointer is on the host, those of `forward` too.
#pragma once

#include <mla/backward.h>

#include <array>
#include <map>
#include <vector>

namespace mla::reference {

// The right values of one of a call's arrays of gradients, and where the call stores its own.
struct Gradient {
  using Index = std::array<int, 3>;

  const char* name;
  const void* stored;  // null if the call does not ask for it
  mla_format format;
  Index sizes;
  int width;
  mla_strides strides{};

  std::map<Index, std::vector<double>> rows{};  // any other row is zeros
  double term_squares = 0;                      // of what add_term() was given

  std::vector<double>& row(Index at) { return rows.try_emplace(at, width).first->second; }

  // For a vector of a few long sums, any of which may nearly cancel.
  void add_term(int col, double term) {
    row({})[col] += term;
    term_squares += term * term;
  }

  std::vector<double> stored_row(Index at) const;
};

// Each is quick where d_out is 0.
std::vector<Gradient> gradients_of(const mla_prefill_backward_args& args);
std::vector<Gradient> gradients_of(const mla_scan_backward_args& args);
// The forward call's `blocks` give the choice.
std::vector<Gradient> gradients_of(const mla_vsa_backward_args& args);

}  // namespace mla::reference
