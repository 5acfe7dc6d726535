// What mla_prepare means. As in attention.hpp, every pointer is on the host.
#pragma once

#include <mla/prepare.h>

#include <optional>
#include <vector>

#include "src/reference/cache.hpp"

namespace mla::reference {

// One transform of a call.
class Transformer {
 public:
  using Row = std::vector<double>;

  Transformer(const mla_prepare_args& args, const mla_transform& transform);

  // The row before any rounding, or nothing if its token is left out. A pool's state must be as it
  // was before the call.
  std::optional<Row> compute(int token, int head) const;

  // What a row becomes when it is stored and read back.
  Row rounded(const Row& row) const;

  // What the outputs hold for a row. In a cache, its token must not be left out.
  Row stored(int token, int head) const;

  // Stores a row in a cache that is laid out as the transform's.
  void append(void* cache_data, int token, int head, const Row& row) const;

  // A row's weight, without any scale; and the scale that `folded` has on top of that.
  double head_weight(int token, int head) const;
  double folded_scale(int token, int head) const;

  // Does to a copy of a pool's state what the call does to it.
  void save(float* state) const;

 private:
  struct Owner {
    int64_t state;  // the offset of the request's state
    int first_token;
  };

  int64_t position(int token) const;
  int64_t slot(int token) const;
  int pool_row() const { return (t_.pool->overlap + 1) * t_.width; }
  std::optional<Owner> owner(int token) const;
  double pool_input(int token, int col, bool is_gate) const;
  int64_t saved_offset(const Owner& owner, int64_t position, int col, bool is_gate) const;
  Row pool(int token, const Owner& owner) const;
  void normalize(Row& row) const;
  void turn(Row& row, int64_t position) const;
  Row hadamard(const Row& row) const;
  double stored_scale(int token, int head, int group) const;
  bool is_quantized() const {
    return t_.out_format == MLA_FORMAT_E4M3 || t_.out_format == MLA_FORMAT_E2M1;
  }

  mla_prepare_args args_;
  mla_transform t_;
};

}  // namespace mla::reference
