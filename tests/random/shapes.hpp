// Random shapes that the library must accept.
#pragma once

#include "tests/random/trial.hpp"

namespace mla::test {

// The accuracy limits are for a request's error as a whole, which a few values can miss by chance.
inline constexpr int kLeastValues = 256;

// A cache in any format and layout, and the requests that have keys in it.
Shape draw_cache_shape(Trial& trial);

Shape draw_attention_shape(Trial& trial);
Shape draw_backward_shape(Trial& trial);
Shape draw_select_shape(Trial& trial);

}  // namespace mla::test
