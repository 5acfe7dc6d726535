#include "src/api/layout.hpp"

#include <algorithm>
#include <ranges>

namespace mla::api {
namespace {

struct Axis {
  const char* name;
  int64_t stride;
  int64_t size;
};

int64_t span(const Layout& layout, const Axis& axis) {
  if (axis.stride < 0 || axis.stride > kMaxSpan / std::max<int64_t>(axis.size, 1)) {
    reject("{}.{} is {}; it must not be negative, and {} steps of it must fit the address space",
           layout.strides_field, axis.name, axis.stride, axis.size);
  }
  return axis.stride * axis.size;
}

// Each axis must step over everything that the finer ones cover.
void require_disjoint_rows(const Layout& layout, std::array<Axis, 3> axes) {
  std::ranges::sort(axes, {}, &Axis::stride);
  int64_t covered = layout.width;
  for (const Axis& axis : axes) {
    if (axis.size <= 1) continue;
    if (axis.stride < covered) {
      reject("{}.{} is {}; it must be at least {}, or rows of {} would overlap",
             layout.strides_field, axis.name, axis.stride, covered, layout.field);
    }
    covered += axis.stride * (axis.size - 1);
  }
}

}  // namespace

Tensor make_tensor(const Layout& layout) {
  require_aligned(layout.field, layout.data, layout.element_bytes);
  std::array<Axis, 3> axes{{{layout.outer_axis, layout.strides[0], layout.sizes[0]},
                            {layout.inner_axes[0], layout.strides[1], layout.sizes[1]},
                            {layout.inner_axes[1], layout.strides[2], layout.sizes[2]}}};
  int64_t packed = layout.width;
  for (Axis& axis : std::views::reverse(axes)) {
    if (axis.stride == 0) axis.stride = packed;
    packed = span(layout, axis);
  }
  if (layout.is_output) require_disjoint_rows(layout, axes);

  const auto bytes = [&](const Axis& axis) {
    return axis.size > 1 ? axis.stride * layout.element_bytes : 0;
  };
  return {static_cast<char*>(const_cast<void*>(layout.data)), bytes(axes[0]), bytes(axes[1]),
          bytes(axes[2])};
}

int64_t read_stride(Field stride_field, int64_t stride, int rows, int64_t width) {
  if (stride == 0 || rows <= 1) return width;
  if (stride < width || stride > kMaxSpan / rows) {
    reject("{} is {}; it must be at least {}, and {} steps of it must fit the address space",
           stride_field, stride, width, rows);
  }
  return stride;
}

int64_t read_row_stride(Field field, Field stride_field, const void* data, int64_t stride, int rows,
                        int width) {
  allow_array(field, data);
  return read_stride(stride_field, stride, rows, width);
}

}  // namespace mla::api
