// Checks of a cache, its page table and the formats that go with it, for every call that takes one.
#pragma once

#include <mla/mla.h>

#include <climits>
#include <optional>

#include "kernels/common/attention/paged_keys.hpp"
#include "kernels/common/numeric/formats.hpp"
#include "kernels/ops/cache/cache_row.hpp"
#include "src/api/layout.hpp"

namespace mla::api {

QuantScheme read_scheme(Field field, mla_encoding encoding, Format format);
// BF16, FP16 or FP32.
Code read_plain_code(Field field, mla_format format);
Rounding read_rounding(mla_rounding rounding, Code out);
Tensor read_whole_scale(Field field, const float* scale, Format format);

// Reads an array that has a 32-bit and a 64-bit field, of which one is required if it is used.
Integers read_integers(const char* owner, const char* field, const int32_t* narrow,
                       const int64_t* wide, bool is_used);

// The 16-bit format that several buffers must agree on. It is bf16 unless one of them says.
class SharedFormat {
 public:
  // Other formats have no say.
  void join(Field field, Format format);
  // The caller's value, which is 0 or a 16-bit format. `others` lists what else the field takes.
  void join_given(Field field, mla_format format, const char* others = "");

  Format value() const { return format_; }
  // The same, if this build has attention kernels for it.
  Format for_attention() const;

 private:
  Format format_ = Format::kBf16;
  std::optional<Field> first_;
};

enum class Access { kNone, kRead, kWrite };

// What a cache and keys in no cache have in common.
struct KeyShape {
  const char* owner;  // the path to its fields, such as "cache->"
  Format format;
  int d_qk;
  int d_v;
  int d_rope;
  int kv_heads;

  // For a use that needs at least one such value.
  int rope_width() const { return require_range({owner, "d_rope"}, d_rope, 1, d_qk - 1); }
  // The width of a row's first buffer.
  int rope_col(bool has_rope_buffer) const { return d_qk - (has_rope_buffer ? rope_width() : 0); }
};

class CacheView {
 public:
  CacheView(const char* owner, const mla_cache& cache);

  const KeyShape& shape() const { return shape_; }

  void require_shape_of(const KeyShape& other) const;

  // With no table.
  PagedKeys pages(bool is_used) const;
  QuantizedTensor rows(Access access) const;

 private:
  Layout layout(const char* field, const char* strides_field, const void* data,
                const mla_cache_strides& strides, int width, int element_bytes,
                Access access) const;
  Tensor place_bytes(int row_bytes, int alignment, Access access) const;
  void place_blocks(QuantizedTensor& rows, Access access) const;

  const char* owner_;
  mla_cache cache_;
  KeyShape shape_{};
  Packing packing_;
};

// Reads the four page table fields of any argument struct.
template <class Args>
void read_page_table(const char* owner, const Args& args, int batch, bool is_used,
                     PagedKeys& keys) {
  keys.table_len =
      require_range({owner, "page_table_len"}, args.page_table_len, is_used ? 1 : 0, INT_MAX);
  const Field stride{owner, "page_table_stride"};
  if (args.page_offsets != nullptr)
    require_zero(stride, args.page_table_stride, " when page_offsets is set");
  keys.table_stride =
      require_range(stride, or_default<int64_t>(args.page_table_stride, keys.table_len),
                    batch > 1 ? keys.table_len : 0, INT_MAX);
  keys.table = args.page_table;
  keys.offsets = args.page_offsets;
  if (!is_used) return;
  require_array({owner, "page_table"}, args.page_table);
  allow_array({owner, "page_offsets"}, args.page_offsets);
}

}  // namespace mla::api
