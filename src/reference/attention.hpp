// What mla_decode and mla_prefill mean, as plain float64 loops over host memory. Nothing in this
// folder shares code with the library.
#pragma once

#include <vector>

#include "src/reference/source.hpp"
#include "src/reference/visibility.hpp"

namespace mla::reference {

struct Result {
  std::vector<double> out;
  double lse;
  double max_logit;
};

// Reads arguments that the library accepts, whose pointers are all on the host. Bad device data has
// the effect that mla.h lists for its fault.
class Attention {
 public:
  Attention(const mla_attention_args& args, bool is_prefill);

  int batch() const { return args_.batch; }
  int heads() const { return args_.heads; }
  mla_format format() const { return args_.out_format; }
  int d_v() const { return sources_[0].d_v; }
  int q_len(int request) const;

  Result compute(Query query) const;

  // What the outputs hold for a query. One that the call lacks is NaN.
  Result stored(Query query) const;

 private:
  struct Key {
    const Source* source;
    Place place;
    double bias;
  };

  int64_t query_offset(const mla_strides& strides, int heads, int width, Query query) const;
  std::vector<double> read_query(Query query) const;
  std::vector<int64_t> list_of(const mla_selection& selection, Query query) const;
  void list_keys(const Source& source, Query query, std::vector<Key>& keys) const;

  mla_attention_args args_;
  bool is_prefill_;
  std::vector<Source> sources_;
};

}  // namespace mla::reference
