// Running an attention call whose arguments have been described.
#pragma once

#include "src/api/describe.hpp"
#include "src/core/context.hpp"

namespace mla::api {

// Returns whether the kernel applied `cast`. If not, it has written the output as usual.
bool run_attention(Call call, const Context& context, const mla_attention_args& a,
                   Attention attention, const OutputCast& cast, void* stream);

}  // namespace mla::api
