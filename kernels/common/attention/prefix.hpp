// Groups of requests that start with the same keys. Such a call takes two passes, as in cascade
// attention. In the first, each group acts as one request, with all its queries against the shared
// keys. In the second, each request attends to the rest of its keys.
#pragma once

#include "src/runtime/faults.hpp"

namespace mla {

enum class Pass : int32_t { kOnly, kPrefixes, kRest };

struct SharedPrefix {
  const int32_t* offsets = nullptr;
  const int32_t* lengths = nullptr;
  int groups = 0;  // 0 if the call has none, or does not use it
  int requests = 0;
  Pass pass = Pass::kOnly;

  // Returns the first request of group `index`, which may equal `groups`. The groups cover the
  // batch even if the offsets are invalid.
  MLA_INLINE int first_request(int index, FaultFlags faults) const {
    const int given = offsets[index];
    const int first = clamp(given, index == groups ? requests : 0, index == 0 ? 0 : requests);
    if (first != given) faults.raise(Fault::kPrefix);
    return first;
  }

  MLA_INLINE int length(int group, FaultFlags faults) const {
    const int given = lengths[group];
    if (given < 0) faults.raise(Fault::kPrefix);
    return max(given, 0);
  }

  MLA_INLINE int group_of(int request) const {
    int low = 0;
    for (int high = groups; high - low > 1;) {
      const int middle = (low + high) / 2;
      (offsets[middle] <= request ? low : high) = middle;
    }
    return low;
  }
};

}  // namespace mla
