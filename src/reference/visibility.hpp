// Which of a request's keys a query sees, and with what bias, asked key by key.
#pragma once

#include <mla/mla.h>

#include <vector>

namespace mla::reference {

struct Query {
  int request;
  int token;  // within the request
  int head;
};

class Visibility {
 public:
  // `word` is the query's place in the tree mask.
  Visibility(const mla_attention_args& args, Query query, int q_len, int64_t kv_len, int64_t word);

  bool sees(int64_t key) const;
  double bias(int64_t key) const;

  // The keys that the query's block list names, in its order.
  std::vector<int64_t> listed_keys() const;

 private:
  const mla_attention_args& args_;
  Query query_;
  int q_len_;
  int64_t total_;  // of all ranks
  int64_t word_;
};

}  // namespace mla::reference
