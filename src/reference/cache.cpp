#include "src/reference/cache.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace mla::reference {
namespace {

constexpr int kRope = 64;
constexpr int kE8m0Bias = 127;
constexpr int kE8m0Nan = 255;

struct Sizes {
  int token_bytes = 0;
  int values = 512;
  int trailing_bytes = 0;
};

Sizes sizes_of(mla_format format) {
  // From MLA_FORMAT_FP8_656 on.
  constexpr Sizes kSizes[] = {{656, 576},
                              {584, 512, 8},
                              {528},
                              {288},
                              {132, 128, 4},
                              {528, 512, 16},
                              {288, 512, 32},
                              {528},
                              {132, 128, 4},
                              {132, 128, 4},
                              {},
                              {68, 128, 4},
                              {352, 576}};
  const bool is_listed = format >= MLA_FORMAT_FP8_656 && format <= kLastCacheFormat;
  return is_listed ? kSizes[format - MLA_FORMAT_FP8_656] : Sizes{};
}

double largest_magnitude(std::span<const double> values) {
  double largest = 0;
  for (const double value : values)
    largest = std::isnan(value) ? NAN : std::max(largest, std::abs(value));
  return largest;
}

void read_q8(const uint8_t* block, std::span<double> values) {
  const double scale = value_of(MLA_FORMAT_FP16, static_cast<uint16_t>(block[0] | block[1] << 8));
  for (int i = 0; i < kQ8Values; ++i) values[i] = static_cast<int8_t>(block[2 + i]) * scale;
}

// This is in float32, since the format's quantizer is defined so.
void write_q8(std::span<const double> values, uint8_t* block) {
  const float scale = std::min(static_cast<float>(largest_magnitude(values)) / 127, 65504.0F);
  const uint16_t bits = bits_of(MLA_FORMAT_FP16, scale);
  std::memcpy(block, &bits, sizeof bits);
  for (int i = 0; i < kQ8Values; ++i) {
    const float ratio = std::isnormal(scale) ? static_cast<float>(values[i]) * (1 / scale) : 0;
    block[2 + i] = static_cast<uint8_t>(std::lround(std::clamp(ratio, -127.0F, 127.0F)));
  }
}

}  // namespace

int row_elements(mla_format format, int width) {
  if (format == MLA_FORMAT_Q8_0) return width / kQ8Values * kQ8Bytes;
  return token_bytes(format) != 0 ? token_bytes(format) : width;
}

int64_t offset_of(std::array<int64_t, 3> strides, int tokens, int heads, int width, int outer,
                  int token, int head) {
  auto [outer_stride, token_stride, head_stride] = strides;
  if (head_stride == 0) head_stride = width;
  if (token_stride == 0) token_stride = head_stride * heads;
  if (outer_stride == 0) outer_stride = token_stride * tokens;
  return outer * outer_stride + token * token_stride + head * head_stride;
}

int token_bytes(mla_format format) { return sizes_of(format).token_bytes; }
int token_values(mla_format format) { return sizes_of(format).values; }
int trailing_bytes(mla_format format) { return sizes_of(format).trailing_bytes; }

bool has_float_scales(mla_format format) {
  return format == MLA_FORMAT_FP8_656 || format == MLA_FORMAT_FP8_528_F32 ||
         format == MLA_FORMAT_FP8_132 || format == MLA_FORMAT_FP8_132_SHUFFLED;
}

bool has_e4m3_scales(mla_format format) {
  return token_bytes(format) == 288 || format == MLA_FORMAT_FP4_352;
}

bool is_fp4(mla_format format) { return has_e4m3_scales(format) || format == MLA_FORMAT_FP4_68; }

double power_of_two_scale(std::span<const double> values, double top_code, double amax_floor) {
  // Infinity counts as the first number past float32.
  const double largest = std::min(largest_magnitude(values), 0x1p128);
  if (amax_floor == 0 && top_code != 6) amax_floor = 1e-4 * top_code;
  return std::exp2(
      std::ceil(std::log2(std::max({largest, amax_floor, top_code * 0x1p-126}) / top_code)));
}

Cache::Cache(const mla_cache& cache, double amax_floor) : cache_(cache), amax_floor_(amax_floor) {
  const bool is_block = token_bytes(cache.format) != 0;
  if (is_block) cache_.d_qk = token_values(cache.format);
  if (cache_.kv_heads == 0) cache_.kv_heads = 1;
  if (cache_.d_v == 0) cache_.d_v = std::min(cache_.d_qk, cache_.d_qk > 576 ? 1024 : 512);
  if (cache_.d_rope == 0) cache_.d_rope = is_block ? kRope : cache_.d_qk - cache_.d_v;
}

template <class Visit>
void Cache::for_each_stretch(int page, int slot, int head, Visit visit) const {
  const Codebook& codes = Codebook::of(cache_.format, cache_.encoding);
  const auto row_of = [&](void* buffer, const mla_cache_strides& strides, int width, int token) {
    return static_cast<uint8_t*>(buffer) +
           (codes.bits() == 16 ? 2 : 1) * offset_of({strides.page, strides.token, strides.head},
                                                    cache_.page_size, cache_.kv_heads, width, page,
                                                    token, head);
  };
  if (token_bytes(cache_.format) == 0) {
    const int latent = cache_.d_qk - (cache_.rope != nullptr ? cache_.d_rope : 0);
    visit(Stretch{0, latent, &codes, row_of(cache_.data, cache_.strides, latent, slot), nullptr});
    if (cache_.rope == nullptr) return;
    visit(Stretch{latent, cache_.d_rope, &codes,
                  row_of(cache_.rope, cache_.rope_strides, cache_.d_rope, slot), nullptr});
    return;
  }

  const auto groups = [&](int count, int size, uint8_t* values, uint8_t* scales, int scale_bytes) {
    for (int i = 0; i < count; ++i)
      visit(Stretch{i * size, size, &codes, values + i * size * codes.bits() / 8,
                    scales + i * scale_bytes});
  };
  const Codebook* bf16 = &Codebook::of(MLA_FORMAT_BF16);
  uint8_t* row = row_of(cache_.data, cache_.strides, token_bytes(cache_.format),
                        trailing_bytes(cache_.format) != 0 ? 0 : slot);
  if (cache_.format == MLA_FORMAT_FP4_68) {
    groups(4, 32, row + slot * 64, row + cache_.page_size * 64 + slot * 4, 1);
  } else if (cache_.format == MLA_FORMAT_FP4_352) {
    for (int group = 0; group < 32; ++group)
      visit(
          Stretch{group * 16, 16, &codes, row + group * 8, row + 320 + group % 4 * 8 + group / 4});
    visit(Stretch{512, kRope, &Codebook::of(MLA_FORMAT_E4M3, cache_.encoding), row + 256, nullptr});
  } else if (token_values(cache_.format) == 128) {
    const int first =
        cache_.format == MLA_FORMAT_FP8_132_SHUFFLED ? shuffled_offset(slot, 0) : slot * 128;
    groups(1, 128, row + first, row + cache_.page_size * 128 + slot * 4, 4);
  } else if (cache_.format == MLA_FORMAT_FP8_528_SPLIT) {
    groups(16, 32, row + slot * 512, row + cache_.page_size * 512 + slot * 16, 1);
  } else if (cache_.format == MLA_FORMAT_FP4_288_SPLIT) {
    groups(32, 16, row + slot * 256, row + cache_.page_size * 256 + slot * 32, 1);
  } else if (cache_.format == MLA_FORMAT_FP8_528_F32) {
    groups(4, 128, row, row + 512, 4);
  } else if (cache_.format == MLA_FORMAT_FP8_584) {
    groups(7, 64, row + slot * 576, row + cache_.page_size * 576 + slot * 8, 1);
    visit(Stretch{448, kRope, bf16, row + slot * 576 + 448, nullptr});
  } else if (cache_.format == MLA_FORMAT_FP8_656) {
    groups(4, 128, row, row + 512, 4);
    visit(Stretch{512, kRope, bf16, row + 528, nullptr});
  } else if (cache_.format == MLA_FORMAT_FP8_528) {
    groups(16, 32, row, row + 512, 1);
  } else {
    groups(32, 16, row, row + 256, 1);
  }
}

uint8_t* Cache::q8_row(int page, int slot, int head) const {
  const mla_cache_strides& strides = cache_.strides;
  return static_cast<uint8_t*>(cache_.data) +
         offset_of({strides.page, strides.token, strides.head}, cache_.page_size, cache_.kv_heads,
                   row_elements(cache_.format, cache_.d_qk), page, slot, head);
}

// Where a stretch's value is, in codes from its first.
int Cache::code_index(int index) const {
  return cache_.format == MLA_FORMAT_FP8_132_SHUFFLED ? shuffled_offset(0, index) : index;
}

double Cache::read_scale(const Stretch& stretch) const {
  if (stretch.scale == nullptr)
    return cache_.scale != nullptr && !is_16_bit(cache_.format) ? *cache_.scale : 1;
  if (has_e4m3_scales(cache_.format))
    return Codebook::of(MLA_FORMAT_E4M3, cache_.encoding).value(*stretch.scale);
  if (!has_float_scales(cache_.format)) return e8m0_value(*stretch.scale);
  float scale = 0;
  std::memcpy(&scale, stretch.scale, sizeof scale);
  return scale;
}

void Cache::write_scale(const Stretch& stretch, std::span<const double> values) const {
  const double top_code = stretch.codebook->largest();
  if (has_e4m3_scales(cache_.format)) {
    const Codebook& e4m3 = Codebook::of(MLA_FORMAT_E4M3, cache_.encoding);
    *stretch.scale =
        static_cast<uint8_t>(std::max(e4m3.code(largest_magnitude(values) / top_code), 1));
    return;
  }
  const double exponent = std::log2(power_of_two_scale(values, top_code, amax_floor_));
  if (has_float_scales(cache_.format)) {
    const auto scale = static_cast<float>(std::exp2(exponent));
    std::memcpy(stretch.scale, &scale, sizeof scale);
    return;
  }
  *stretch.scale = static_cast<uint8_t>(std::isnan(exponent) ? kE8m0Nan : exponent + kE8m0Bias);
  if (cache_.format == MLA_FORMAT_FP8_584 && stretch.first == 0) stretch.scale[7] = 0;
  if (cache_.format == MLA_FORMAT_FP8_132_MX) std::fill_n(stretch.scale + 1, 3, *stretch.scale);
}

void Cache::read(int page, int slot, int head, std::span<double> key) const {
  if (cache_.format == MLA_FORMAT_Q8_0) {
    for (int block = 0; block < cache_.d_qk / kQ8Values; ++block)
      read_q8(q8_row(page, slot, head) + block * kQ8Bytes, key.subspan(block * kQ8Values));
    return;
  }
  for_each_stretch(page, slot, head, [&](const Stretch& stretch) {
    const double scale = read_scale(stretch);
    for (int i = 0; i < stretch.count; ++i)
      key[stretch.first + i] = stretch.codebook->read(stretch.codes, code_index(i)) * scale;
  });
}

void Cache::write(int page, int slot, int head, std::span<const double> key) const {
  if (cache_.format == MLA_FORMAT_Q8_0) {
    for (int block = 0; block < cache_.d_qk / kQ8Values; ++block)
      write_q8(key.subspan(block * kQ8Values, kQ8Values),
               q8_row(page, slot, head) + block * kQ8Bytes);
    return;
  }
  for_each_stretch(page, slot, head, [&](const Stretch& stretch) {
    if (stretch.scale != nullptr) write_scale(stretch, key.subspan(stretch.first, stretch.count));
    const double scale = read_scale(stretch);
    for (int i = 0; i < stretch.count; ++i)
      stretch.codebook->write(stretch.codes, code_index(i),
                              static_cast<float>(key[stretch.first + i] / scale));
  });
}

}  // namespace mla::reference
