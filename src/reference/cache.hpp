// Reading and writing a cache in host memory, as docs/formats.md defines it.
#pragma once

#include <array>
#include <span>

#include "src/reference/numbers.hpp"

namespace mla::reference {

// The offset of element (outer, token, head, 0), where zero strides mean packed.
int64_t offset_of(std::array<int64_t, 3> strides, int tokens, int heads, int width, int outer,
                  int token, int head);

// Of a block format; 0 for any other.
int token_bytes(mla_format format);

// Of a block format: its d_qk, and the bytes of a token that follow its page's rows.
int token_values(mla_format format);
int trailing_bytes(mla_format format);

bool has_float_scales(mla_format format);
bool has_e4m3_scales(mla_format format);
bool is_fp4(mla_format format);

// The scale of a group of values whose largest code is `top_code`. A floor of 0 is the default one.
double power_of_two_scale(std::span<const double> values, double top_code, double amax_floor);

inline constexpr mla_format kLastCacheFormat = MLA_FORMAT_FP4_352;

// A block of MLA_FORMAT_Q8_0 is an fp16 scale and then an int8 for each value.
inline constexpr int kQ8Values = 32;
inline constexpr int kQ8Bytes = 2 + kQ8Values;

// The elements, as strides count them, that a key of `width` values takes.
int row_elements(mla_format format, int width);

// The offset of value `index` of the token in `slot`, within a page of MLA_FORMAT_FP8_132_SHUFFLED.
inline int shuffled_offset(int slot, int index) {
  return 2048 * (slot / 16) + 256 * (index / 16) + 16 * (slot % 16) + index % 16;
}

class Cache {
 public:
  explicit Cache(const mla_cache& cache, double amax_floor = 0);

  // With its defaults filled in.
  const mla_cache& args() const { return cache_; }

  // `key` has d_qk values.
  void read(int page, int slot, int head, std::span<double> key) const;
  void write(int page, int slot, int head, std::span<const double> key) const;

 private:
  // Values that have one codebook and one scale.
  struct Stretch {
    int first;
    int count;
    const Codebook* codebook;
    void* codes;
    uint8_t* scale;  // null unless the row has its own
  };

  template <class Visit>
  void for_each_stretch(int page, int slot, int head, Visit visit) const;
  uint8_t* q8_row(int page, int slot, int head) const;
  int code_index(int index) const;
  double read_scale(const Stretch& stretch) const;
  void write_scale(const Stretch& stretch, std::span<const double> values) const;

  mla_cache cache_;
  double amax_floor_;
};

}  // namespace mla::reference
