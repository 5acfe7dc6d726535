// A call with a shared prefix, as two passes that each leave a state in the workspace, and the
// merge of those.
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
