// Cascade attention: a call with a shared prefix runs as two passes, each of which leaves an output
// and an LSE in the workspace, and a merge of those.
#pragma once

#include "kernels/common/attention/problem.hpp"
#include "kernels/ops/merge/merge.hpp"

namespace mla {

// Whether a call has a shared prefix and is of a kind that uses it.
bool cascades(const Problem& problem);

class Cascade {
 public:
  // `states` may be null if no pass is run.
  Cascade(const Problem& whole, char* states);

  static size_t states_bytes(const Problem& whole);

  Problem pass(Pass which) const;
  StateMerge merge() const;

 private:
  const Problem& whole_;
  States states_;
  char* max_logits_;
};

}  // namespace mla
