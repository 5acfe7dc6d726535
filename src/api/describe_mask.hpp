// Checks of what decides which keys a query sees, and with what weight.
#pragma once

#include <mla/mla.h>

#include "kernels/common/attention/problem.hpp"

namespace mla::api {

// Each takes a problem whose queries are known. `is_read` says whether device pointers are
// followed.
Mask read_mask(const mla_attention_args& args, const Problem& p, bool is_read);
Bias read_bias(const mla_bias& bias, const Problem& p, bool is_read);
BlockLists read_block_lists(const mla_block_lists& lists, const Problem& p, bool is_read);
SharedPrefix read_prefix(const mla_shared_prefix& prefix, const Problem& p, bool is_read);

}  // namespace mla::api
