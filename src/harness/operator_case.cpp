#include "src/harness/operator_case.hpp"

#include <bit>

namespace mla::harness {

std::vector<std::byte> poison(size_t bytes) { return std::vector(bytes, kPoison); }

Strided::Strided(mla_format format, Layout layout, std::array<int, 3> sizes, int width)
    : format_(format), width_(width) {
  const int gap = layout == Layout::kPadded ? 24 : layout == Layout::kMisaligned ? 3 : 0;
  int64_t span = width;
  for (const int axis : layout == Layout::kHeadMajor ? std::array{1, 2, 0} : std::array{2, 1, 0}) {
    strides_[axis] = span + gap;
    span = strides_[axis] * sizes[axis];
  }
  if (layout != Layout::kPacked) declared = strides_;
  if (layout == Layout::kMisaligned) lead = alignment_of(format);
  bytes = poison(lead + span * alignment_of(format));
}

void Strided::draw(std::array<int, 3> at, std::mt19937_64& random, float factor,
                   std::span<const float> centre) {
  static const std::vector<float> pool = [] {
    std::vector<float> values(size_t{1} << 16);
    std::ranges::generate(values, [normal = std::normal_distribution<float>(),
                                   own = std::mt19937_64()]() mutable { return normal(own); });
    return values;
  }();
  std::byte* row =
      bytes.data() + lead +
      (at[0] * strides_[0] + at[1] * strides_[1] + at[2] * strides_[2]) * alignment_of(format_);
  const size_t first = random();
  for (int col = 0; col < width_; ++col) {
    const float value =
        pool[(first + col) % pool.size()] * factor + (centre.empty() ? 0 : centre[col]);
    if (format_ == MLA_FORMAT_FP32) {
      reinterpret_cast<float*>(row)[col] = value;
    } else {
      // Any rounding will do, and this one is quick.
      reinterpret_cast<uint16_t*>(row)[col] =
          format_ == MLA_FORMAT_BF16 ? static_cast<uint16_t>(std::bit_cast<uint32_t>(value) >> 16)
                                     : reference::bits_of(format_, value);
    }
  }
}

}  // namespace mla::harness
