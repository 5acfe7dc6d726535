// Checks of keys and values that are in no cache.
#pragma once

#include "kernels/common/attention/problem.hpp"
#include "src/api/describe_cache.hpp"

namespace mla::api {

class KeysView {
 public:
  KeysView(const mla_keys& keys, int heads);

  const KeyShape& shape() const { return shape_; }

  // Fills in the problem's first source and its values.
  void place(Problem& p, bool is_read) const;

 private:
  Tensor tensor(const Problem& p, const char* field, const char* strides_field, const void* data,
                const mla_strides& strides, int heads, int width) const;

  mla_keys keys_;
  KeyShape shape_;
};

}  // namespace mla::api
