// What mla_decode and mla_prefill mean, as plain float64 loops over host memory. Nothing in this
// folder shares code with the library.
#pragma once

#include <vector>

#include "src/reference/cache.hpp"

namespace mla::reference {

struct Query {
  int request;
  int token;  // within the request
  int head;
};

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
  int d_v() const { return sources_[0].cache.args().d_v; }
  int q_len(int request) const;

  Result compute(Query query) const;

  // What the outputs hold for a query. One that the call lacks is NaN.
  Result stored(Query query) const;

 private:
  struct Source {
    Cache cache;
    const mla_selection* selection;
    mla_second_cache table;  // its lengths and page table
  };

  struct Key {
    const Cache* cache;
    int page;
    int slot;
  };

  int64_t query_offset(const mla_strides& strides, int heads, int width, Query query) const;
  std::vector<double> read_query(Query query) const;
  std::vector<int64_t> indices_of(const Source& source, Query query, int64_t visible) const;
  void list_keys(const Source& source, Query query, std::vector<Key>& keys) const;

  mla_attention_args args_;
  bool is_prefill_;
  std::vector<Source> sources_;
};

}  // namespace mla::reference
