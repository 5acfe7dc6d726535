// The number formats, by their definitions.
#pragma once

#include <mla/mla.h>

#include <cstdint>
#include <limits>
#include <vector>

namespace mla::reference {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

inline bool is_16_bit(mla_format format) {
  return format == MLA_FORMAT_BF16 || format == MLA_FORMAT_FP16;
}

// These take a 16-bit format. The second gives the nearest value, ties to even.
double value_of(mla_format format, uint16_t bits);
uint16_t bits_of(mla_format format, double value);

double e8m0_value(uint8_t code);

// The `index`th value of a buffer in FP32 or a 16-bit format.
double read_plain(mla_format format, const void* buffer, int64_t index);

class Codebook {
 public:
  // Of a format's values. Those of a block format are e4m3 or e2m1. Q8_0 has no codebook, and FP32
  // has no codes but can be read and written.
  static const Codebook& of(mla_format format, mla_encoding encoding = MLA_ENCODING_OCP);

  int bits() const { return bits_; }
  double largest() const {
    return bits_ == 32 ? std::numeric_limits<float>::max() : values_[largest_code_];
  }
  double value(int code) const { return values_[code]; }

  // The nearest, ties to even. Formats of 8 bits or fewer saturate.
  int code(double value) const;

  // The `index`th of the codes that start at `buffer`.
  double read(const void* buffer, int64_t index) const;
  void write(void* buffer, int64_t index, double value) const;

 private:
  Codebook(mla_format format, mla_encoding encoding);

  mla_format format_;
  int bits_;
  int largest_code_ = 0;
  int nan_code_ = 0;
  std::vector<double> values_;
};

}  // namespace mla::reference
