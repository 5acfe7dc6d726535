// What mla_decode means, as plain float64 loops over host memory. It shares no code with the
// library.
#pragma once

#include <mla/mla.h>

#include <cstdint>
#include <vector>

namespace mla::reference {

double value_of(mla_format format, uint16_t bits);

// The nearest value, ties to even.
uint16_t bits_of(mla_format format, double value);

struct Query {
  int request;
  int token;  // within the request
  int head;
};

struct Result {
  std::vector<double> out;
  double lse;
};

// Reads arguments that mla_decode accepts, whose pointers are all on the host. Bad device data has
// the effect that mla.h lists for its fault.
class Decode {
 public:
  explicit Decode(const mla_attention_args& args);

  int batch() const { return args_.batch; }
  int heads() const { return args_.heads; }
  mla_format format() const { return cache_.format; }
  int q_len(int request) const;

  Result compute(Query query) const;

  // What `out` and `lse` hold for a query. The LSE is NaN if the call has none.
  Result stored(Query query) const;

 private:
  int64_t query_offset(const mla_strides& strides, int width, Query query) const;
  std::vector<int32_t> pages_of(int request) const;
  void read_key(int page, int slot, int kv_head, std::vector<double>& key) const;
  void read_values(const void* buffer, int64_t offset, int count, double* to) const;

  mla_attention_args args_;
  mla_cache cache_;
  std::vector<double> values_;  // of every bit pattern
};

}  // namespace mla::reference
