#include "src/api/describe_cache.hpp"

#include <array>

#include "kernels/common/numeric/q8.hpp"

namespace mla::api {
namespace {

constexpr std::array<const char*, kFormats + 1> kFormatNames = {"MLA_FORMAT_BF16",
                                                                "MLA_FORMAT_FP16",
                                                                "MLA_FORMAT_E4M3",
                                                                "MLA_FORMAT_E5M2",
                                                                "MLA_FORMAT_FP8_656",
                                                                "MLA_FORMAT_FP8_584",
                                                                "MLA_FORMAT_FP8_528",
                                                                "MLA_FORMAT_FP4_288",
                                                                "MLA_FORMAT_FP8_132",
                                                                "MLA_FORMAT_FP8_528_SPLIT",
                                                                "MLA_FORMAT_FP4_288_SPLIT",
                                                                "MLA_FORMAT_FP8_528_F32",
                                                                "MLA_FORMAT_FP8_132_SHUFFLED",
                                                                "MLA_FORMAT_FP8_132_MX",
                                                                "MLA_FORMAT_Q8_0",
                                                                "MLA_FORMAT_FP4_68",
                                                                "MLA_FORMAT_FP4_352",
                                                                "MLA_FORMAT_FP32"};
static_assert(MLA_FORMAT_FP4_352 == kFormats, "Format follows mla_format");

// The RoPE width of every model that has a block format.
constexpr int kBlockRope = 64;

const char* name_of(Format format) { return kFormatNames[static_cast<size_t>(format)]; }

Format read_format(Field field, mla_format format) {
  if (format < 1 || format > kFormats) {
    reject("{} is {}; it must be one of {} (1) to {} ({})", field, format, kFormatNames.front(),
           kFormatNames[kFormats - 1], kFormats);
  }
  return static_cast<Format>(format - 1);
}

void require_absent(Field field, const void* pointer, Format format) {
  if (pointer != nullptr)
    reject("{} is {}; it must be NULL with {}", field, pointer, name_of(format));
}

// For a field that a format leaves no choice in.
int require_fixed(Field field, int64_t value, int fixed, Format format) {
  if (value != 0 && value != fixed)
    reject("{} is {}; it must be 0 or {} with {}", field, value, fixed, name_of(format));
  return fixed;
}

// A null pointer stays null, as it is when a call is only sized.
Tensor moved(Tensor tensor, int64_t bytes) {
  if (tensor.data != nullptr) tensor.data += bytes;
  return tensor;
}

}  // namespace

QuantScheme read_scheme(Field field, mla_encoding encoding, Format format) {
  QuantScheme scheme = format == Format::kFloat ? QuantScheme{Code::kFloat, Code::kFloat}
                                                : packing_of(format).scheme;
  scheme.fnuz = require_either(field, encoding, "MLA_ENCODING_OCP", "MLA_ENCODING_FNUZ");
  if (scheme.fnuz && scheme.latent != Code::kE4m3 && scheme.scale != Code::kE4m3) {
    reject("{} is {}; it must be 0 with {}, which has no e4m3", field, encoding, name_of(format));
  }
  return scheme;
}

Code read_plain_code(Field field, mla_format format) {
  if (format == MLA_FORMAT_FP32) return Code::kFloat;
  if (format != MLA_FORMAT_BF16 && format != MLA_FORMAT_FP16)
    reject("{} is {}; it must be MLA_FORMAT_BF16, MLA_FORMAT_FP16 or MLA_FORMAT_FP32", field,
           format);
  return format == MLA_FORMAT_BF16 ? Code::kBf16 : Code::kFp16;
}

Rounding read_rounding(mla_rounding rounding, Code out) {
  require_range("out_rounding", rounding, MLA_ROUND_NEAREST_EVEN, MLA_ROUND_HALF_AWAY);
  if (out != Code::kBf16)
    require_zero("out_rounding", rounding,
                 out == Code::kFp16 ? " for fp16 output" : " for fp32 output");
  return static_cast<Rounding>(rounding);
}

Tensor read_whole_scale(Field field, const float* scale, Format format) {
  if (packing_of(format).scheme.group_log2 != kWholeRowLog2) require_absent(field, scale, format);
  allow_array(field, scale);
  return {reinterpret_cast<char*>(const_cast<float*>(scale))};
}

Integers read_integers(const char* owner, const char* field, const int32_t* narrow,
                       const int64_t* wide, bool is_used) {
  if (wide != nullptr) {
    require_null({owner, field}, narrow, " when its 64-bit form is set");
    require_aligned({owner, field, "_64"}, wide, sizeof(int64_t));
  } else if (is_used) {
    require_array({owner, field}, narrow);
  }
  return {narrow, wide};
}

void SharedFormat::join(Field field, Format format) {
  if (!is_16_bit(format)) return;
  if (!first_) {
    first_ = field;
    format_ = format;
  } else if (format != format_) {
    reject("{} is {}; it must match {}, which is {}", field, name_of(format), *first_,
           name_of(format_));
  }
}

void SharedFormat::join_given(Field field, mla_format format, const char* others) {
  if (format == 0) return;
  if (format != MLA_FORMAT_BF16 && format != MLA_FORMAT_FP16) {
    reject("{} is {}; it must be 0, MLA_FORMAT_BF16{} MLA_FORMAT_FP16{}", field, format,
           *others != 0 ? "," : " or", others);
  }
  join(field, read_format(field, format));
}

Format SharedFormat::for_attention() const {
  if (MLA_FP16 == 0 && format_ == Format::kFp16 && first_) {
    throw Error(
        MLA_ERROR_UNSUPPORTED,
        fmt::format("{} is MLA_FORMAT_FP16, which this build lacks; configure with -DMLA_FP16=ON",
                    *first_));
  }
  return format_;
}

CacheView::CacheView(const char* owner, const mla_cache& cache)
    : owner_(owner),
      cache_(cache),
      shape_{owner, read_format({owner, "format"}, cache.format), 0, 0, 0, 0},
      packing_(packing_of(shape_.format)) {
  shape_.d_qk = packing_.is_block()
                    ? require_fixed({owner, "d_qk"}, cache.d_qk, packing_.d_qk, shape_.format)
                    : require_range({owner, "d_qk"}, cache.d_qk, 1, kWideDqk);
  if (shape_.format == Format::kQ8 && shape_.d_qk % Q8Block::kValues != 0)
    reject("{}d_qk is {}; it must be a multiple of {} with {}", owner, shape_.d_qk,
           Q8Block::kValues, name_of(shape_.format));
  const int usual_value = std::min(shape_.d_qk, shape_.d_qk > kMaxDqk ? kWideDv : kMaxDv);
  shape_.d_v = require_range({owner, "d_v"}, or_default(cache.d_v, usual_value), 1,
                             std::min(shape_.d_qk, kWideDv));
  shape_.d_rope = require_range(
      {owner, "d_rope"},
      or_default(cache.d_rope, packing_.is_block() ? kBlockRope : shape_.d_qk - shape_.d_v), 0,
      shape_.d_qk - 1);
  shape_.kv_heads = require_range({owner, "kv_heads"}, or_default(cache.kv_heads, 1), 1, kMaxHeads);
  if (packing_.trailing_bytes != 0)
    require_fixed({owner, "kv_heads"}, shape_.kv_heads, 1, shape_.format);
  require_range({owner, "page_size"}, cache.page_size, 1, kMaxKeys);
  if (packing_.scheme.is_shuffled && cache.page_size % kShuffledTokens != 0) {
    reject("{}page_size is {}; it must be a multiple of {} with {}", owner, cache.page_size,
           kShuffledTokens, name_of(shape_.format));
  }
}

void CacheView::require_shape_of(const KeyShape& other) const {
  const auto same = [&](const char* name, int mine, int theirs) {
    if (mine != theirs)
      reject("{}{} is {}; it must match {}{}, which is {}", owner_, name, mine, other.owner, name,
             theirs);
  };
  same("d_qk", shape_.d_qk, other.d_qk);
  same("d_v", shape_.d_v, other.d_v);
  same("kv_heads", shape_.kv_heads, other.kv_heads);
}

PagedKeys CacheView::pages(bool is_used) const {
  PagedKeys keys;
  keys.num_pages = require_range({owner_, "num_pages"}, cache_.num_pages, is_used ? 1 : 0, INT_MAX);
  keys.page_size = Divisor(cache_.page_size);
  return keys;
}

Layout CacheView::layout(const char* field, const char* strides_field, const void* data,
                         const mla_cache_strides& strides, int width, int element_bytes,
                         Access access) const {
  return {{owner_, field},
          {owner_, strides_field},
          "page",
          data,
          {strides.page, strides.token, strides.head},
          {cache_.num_pages, cache_.page_size, shape_.kv_heads},
          width,
          element_bytes,
          access == Access::kWrite};
}

QuantizedTensor CacheView::rows(Access access) const {
  if (access != Access::kNone) require_pointer({owner_, "data"}, cache_.data);
  QuantizedTensor rows;
  rows.format = shape_.format;
  rows.scheme = read_scheme({owner_, "encoding"}, cache_.encoding, shape_.format);
  if (!is_16_bit(shape_.format))
    rows.scales = read_whole_scale({owner_, "scale"}, cache_.scale, shape_.format);
  if (packing_.is_block()) {
    place_blocks(rows, access);
    return rows;
  }
  if (shape_.format == Format::kQ8) {
    rows.rope_col = shape_.d_qk;
    rows.latent = place_bytes(shape_.d_qk / Q8Block::kValues * static_cast<int>(sizeof(Q8Block)),
                              alignof(Q8Block), access);
    return rows;
  }
  const int bytes = bits_of(rows.scheme.latent) / 8;
  rows.rope_col = shape_.rope_col(cache_.rope != nullptr);
  rows.latent = make_tensor(
      layout("data", "strides", cache_.data, cache_.strides, rows.rope_col, bytes, access));
  if (cache_.rope != nullptr) {
    rows.rope = make_tensor(layout("rope", "rope_strides", cache_.rope, cache_.rope_strides,
                                   shape_.d_rope, bytes, access));
  }
  return rows;
}

// Places rows whose strides count bytes, but which also hold numbers of `alignment` bytes.
Tensor CacheView::place_bytes(int row_bytes, int alignment, Access access) const {
  require_absent({owner_, "rope"}, cache_.rope, shape_.format);
  const Tensor rows =
      make_tensor(layout("data", "strides", cache_.data, cache_.strides, row_bytes, 1, access));
  require_aligned({owner_, "data"}, cache_.data, alignment);
  for (const auto& [name, stride] :
       {std::pair{"page", rows.outer_stride}, std::pair{"token", rows.token_stride},
        std::pair{"head", rows.head_stride}}) {
    if (stride % alignment != 0) {
      reject("{}strides.{} is {}; it must be a multiple of {} with {}", owner_, name, stride,
             alignment, name_of(shape_.format));
    }
  }
  return rows;
}

void CacheView::place_blocks(QuantizedTensor& rows, Access access) const {
  // Kernels read a token's scales as one word, if that is all of them.
  const int alignment =
      packing_.trailing_bytes == 4
          ? 4
          : std::max({bits_of(rows.scheme.rope), bits_of(rows.scheme.scale), 8}) / 8;
  rows.rope_col = packing_.rope_col;
  Tensor& latent = rows.latent;
  latent = place_bytes(packing_.token_bytes, alignment, access);

  if (packing_.trailing_bytes == 0) {
    rows.scales = moved(latent, packing_.scale_offset);
  } else {
    if (cache_.page_size > 1)
      require_fixed({owner_, "strides.token"}, latent.token_stride, packing_.token_bytes,
                    shape_.format);
    latent.token_stride = packing_.row_bytes();
    rows.scales = moved(latent, cache_.page_size * latent.token_stride);
    rows.scales.token_stride = packing_.trailing_bytes;
  }
  if (rows.rope_col < shape_.d_qk) rows.rope = moved(latent, packing_.rope_offset);
}

}  // namespace mla::api
