#include "src/reference/numbers.hpp"

#include <algorithm>
#include <cmath>

namespace mla::reference {
namespace {

constexpr int kSignBit = 0x8000;

struct Encoding {
  explicit Encoding(mla_format format)
      : fraction_bits(format == MLA_FORMAT_BF16 ? 7 : 10),
        top_exponent((1 << (15 - fraction_bits)) - 1),
        bias(top_exponent / 2) {}

  int fraction_bits;
  int top_exponent;
  int bias;
};

double small_value(mla_format format, mla_encoding encoding, int code) {
  if (format == MLA_FORMAT_E5M2) return value_of(MLA_FORMAT_FP16, static_cast<uint16_t>(code << 8));
  if (format == MLA_FORMAT_FP4_288) {
    constexpr double kMagnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    return code < 8 ? kMagnitudes[code] : -kMagnitudes[code - 8];
  }
  const bool fnuz = encoding == MLA_ENCODING_FNUZ;
  if (fnuz ? code == 0x80 : code % 0x80 == 0x7f) return kNan;
  const int exponent = code % 0x80 / 8;
  const double significand = (exponent > 0 ? 1 : 0) + code % 8 / 8.0;
  return std::ldexp(code < 0x80 ? significand : -significand,
                    std::max(exponent, 1) - (fnuz ? 8 : 7));
}

}  // namespace

double value_of(mla_format format, uint16_t bits) {
  const Encoding e(format);
  const int exponent = (bits & ~kSignBit) >> e.fraction_bits;
  const int fraction = bits & ((1 << e.fraction_bits) - 1);
  const int significand = exponent == 0 ? fraction : fraction + (1 << e.fraction_bits);
  double magnitude = std::ldexp(significand, std::max(exponent, 1) - e.bias - e.fraction_bits);
  if (exponent == e.top_exponent) magnitude = fraction == 0 ? kInfinity : kNan;
  return (bits & kSignBit) != 0 ? -magnitude : magnitude;
}

uint16_t bits_of(mla_format format, double value) {
  const Encoding e(format);
  const int sign = std::signbit(value) ? kSignBit : 0;
  const int infinity = e.top_exponent << e.fraction_bits;
  if (std::isnan(value)) return kSignBit - 1;
  const double magnitude = std::min(std::abs(value), std::ldexp(1.0, e.bias + 1));
  const int power = std::max(std::ilogb(magnitude), 1 - e.bias);
  // The significand's leading one, or a carry out of it, adds to the exponent field.
  const auto significand =
      static_cast<int>(std::nearbyint(std::ldexp(magnitude, e.fraction_bits - power)));
  return static_cast<uint16_t>(
      sign | std::min(((power + e.bias - 1) << e.fraction_bits) + significand, infinity));
}

Codebook::Codebook(mla_format format, mla_encoding encoding)
    : format_(format), bits_(is_16_bit(format) ? 16 : 8) {
  if (format == MLA_FORMAT_FP4_288) bits_ = 4;
  if (format == MLA_FORMAT_FP32) {
    bits_ = 32;
    return;
  }
  for (int code = 0; code < 1 << bits_; ++code) {
    values_.push_back(is_16_bit(format) ? value_of(format, static_cast<uint16_t>(code))
                                        : small_value(format, encoding, code));
    if (std::isfinite(values_.back()) && values_.back() > largest()) largest_code_ = code;
  }
  const int sign = 1 << (bits_ - 1);
  nan_code_ = std::isnan(values_[sign]) ? sign : sign - 1;
}

double e8m0_value(uint8_t code) { return code == UINT8_MAX ? kNan : std::ldexp(1.0, code - 127); }

double read_plain(mla_format format, const void* buffer, int64_t index) {
  return Codebook::of(format).read(buffer, index);
}

const Codebook& Codebook::of(mla_format format, mla_encoding encoding) {
  static const Codebook bf16(MLA_FORMAT_BF16, MLA_ENCODING_OCP);
  static const Codebook fp16(MLA_FORMAT_FP16, MLA_ENCODING_OCP);
  static const Codebook fp32(MLA_FORMAT_FP32, MLA_ENCODING_OCP);
  static const Codebook e5m2(MLA_FORMAT_E5M2, MLA_ENCODING_OCP);
  static const Codebook e2m1(MLA_FORMAT_FP4_288, MLA_ENCODING_OCP);
  static const Codebook ocp(MLA_FORMAT_E4M3, MLA_ENCODING_OCP);
  static const Codebook fnuz(MLA_FORMAT_E4M3, MLA_ENCODING_FNUZ);
  switch (format) {
    case MLA_FORMAT_BF16:
      return bf16;
    case MLA_FORMAT_FP16:
      return fp16;
    case MLA_FORMAT_FP32:
      return fp32;
    case MLA_FORMAT_E5M2:
      return e5m2;
    case MLA_FORMAT_E2M1:
    case MLA_FORMAT_FP4_68:
    case MLA_FORMAT_FP4_352:
    case MLA_FORMAT_FP4_288:
    case MLA_FORMAT_FP4_288_SPLIT:
      return e2m1;
    default:
      return encoding == MLA_ENCODING_FNUZ ? fnuz : ocp;
  }
}

int Codebook::code(double value) const {
  if (is_16_bit(format_)) return bits_of(format_, value);
  if (std::isnan(value)) return nan_code_;
  const double magnitude = std::abs(value);
  auto code = static_cast<int>(
      std::lower_bound(values_.begin(), values_.begin() + largest_code_, magnitude) -
      values_.begin());
  if (code > 0) {
    const double middle = (values_[code - 1] + values_[code]) / 2;
    if (magnitude < middle || (magnitude == middle && code % 2 != 0)) --code;
  }
  const int negated = code + (1 << (bits_ - 1));
  return std::signbit(value) && !std::isnan(values_[negated]) ? negated : code;
}

double Codebook::read(const void* buffer, int64_t index) const {
  if (bits_ == 32) return static_cast<const float*>(buffer)[index];
  if (bits_ == 16) return values_[static_cast<const uint16_t*>(buffer)[index]];
  const auto* bytes = static_cast<const uint8_t*>(buffer);
  return values_[bits_ == 8 ? bytes[index] : bytes[index / 2] >> (index % 2 * 4) & 0xf];
}

void Codebook::write(void* buffer, int64_t index, double value) const {
  auto* bytes = static_cast<uint8_t*>(buffer);
  if (bits_ == 32) {
    static_cast<float*>(buffer)[index] = static_cast<float>(value);
  } else if (bits_ == 16) {
    static_cast<uint16_t*>(buffer)[index] = static_cast<uint16_t>(code(value));
  } else if (bits_ == 8) {
    bytes[index] = static_cast<uint8_t>(code(value));
  } else {
    const auto shift = static_cast<int>(index % 2 * 4);
    bytes[index / 2] =
        static_cast<uint8_t>((bytes[index / 2] & (0xf0 >> shift)) | code(value) << shift);
  }
}

}  // namespace mla::reference
