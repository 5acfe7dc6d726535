// Checks one of the caller's strided buffers and makes a Tensor of it.
#pragma once

#include <array>

#include "kernels/common/numeric/alignment.hpp"
#include "src/api/checks.hpp"

namespace mla::api {

// In elements. More than any address space, and far from overflow when added up.
inline constexpr int64_t kMaxSpan = int64_t{1} << 56;

struct Layout {
  Field field;  // of the pointer
  Field strides_field;
  const char* outer_axis;  // "request" or "page"
  const void* data;
  std::array<int64_t, 3> strides;  // outer, token, head; in elements, 0 for packed
  std::array<int64_t, 3> sizes;
  int width;
  int element_bytes;
  bool is_output;  // if so, its rows must not overlap
  std::array<const char*, 2> inner_axes{"token", "head"};
};

// An axis of size 1 gets stride 0, since frameworks leave anything there.
Tensor make_tensor(const Layout& layout);

// Checks the stride between rows of `width` elements, and returns it with its default filled in.
int64_t read_stride(Field stride_field, int64_t stride, int rows, int64_t width);

// The same for rows of 32-bit numbers, whose pointer it checks too.
int64_t read_row_stride(Field field, Field stride_field, const void* data, int64_t stride, int rows,
                        int width);

}  // namespace mla::api
