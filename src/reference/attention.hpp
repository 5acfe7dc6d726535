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

  struct Key {
    const Source* source;
    Place place;
    double bias;
  };

  // The keys that a query sees, and its softmax over them.
  struct Softmax {
    std::vector<double> q;
    int kv_head = 0;
    std::vector<Key> keys;
    std::vector<double> weights;
    std::vector<double> slopes;  // the derivative of each logit by q . key
    double lse = -kInfinity;
    double max_logit = -kInfinity;
    double kept = 1;  // the share of the output that the sink leaves
  };
  Softmax softmax(Query query) const;

  const Source& source() const { return sources_[0]; }

  // The sizes of an array with a row for each query and head, and a query's place in it.
  std::array<int, 3> query_sizes() const;
  std::array<int, 3> index_of(Query query) const;

 private:
  int64_t query_offset(const mla_strides& strides, int heads, int width, Query query) const;
  std::vector<double> read_query(Query query) const;
  std::vector<int64_t> list_of(const mla_selection& selection, Query query) const;
  void list_keys(const Source& source, Query query, std::vector<Key>& keys) const;

  mla_attention_args args_;
  bool is_prefill_;
  std::vector<Source> sources_;
};

}  // namespace mla::reference
