// Turns a scattered mask into a list of keys for each token, which makes attention sparse. libmla
// skips only whole tiles of masked keys. That leaves most of the work where a model selects keys,
// as DeepSeek V3.2 does, or where the tokens of several sequences alternate in one cache.
#pragma once

#include <ggml.h>

#include <cstdint>
#include <optional>
#include <vector>

namespace mla::ggml {

struct KeyLists {
  int32_t size = 0;              // of each list
  std::vector<int32_t> columns;  // of the mask: [streams, tokens, size]
  std::vector<int32_t> lengths;  // [streams, tokens]
};

// Returns the lists for the first `tokens` rows and `keys` columns of an fp16 mask with one head.
// Returns none if they would not halve the work, or if the mask has values other than 0 and
// -infinity.
std::optional<KeyLists> list_keys(const ggml_tensor& mask, int64_t tokens, int64_t keys);

}  // namespace mla::ggml
