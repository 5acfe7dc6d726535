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

inline bool has_float_scales(mla_format format) {
  return format == MLA_FORMAT_FP8_656 || format == MLA_FORMAT_FP8_132;
}

class Cache {
 public:
  explicit Cache(const mla_cache& cache);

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
  double read_scale(const Stretch& stretch) const;
  void write_scale(const Stretch& stretch, std::span<const double> values) const;

  mla_cache cache_;
};

}  // namespace mla::reference
