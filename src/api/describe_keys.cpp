#include "src/api/describe_keys.hpp"

namespace mla::api {
namespace {

constexpr const char* kOwner = "keys->";

}  // namespace

KeysView::KeysView(const mla_keys& keys, int heads) : keys_(keys) {
  if (keys.format != MLA_FORMAT_BF16 && keys.format != MLA_FORMAT_FP16)
    reject("keys->format is {}; it must be MLA_FORMAT_BF16 or MLA_FORMAT_FP16", keys.format);
  shape_.owner = kOwner;
  shape_.format = keys.format == MLA_FORMAT_BF16 ? Format::kBf16 : Format::kFp16;
  shape_.d_qk = require_range({kOwner, "d_qk"}, keys.d_qk, 1, kSeparateCols);
  shape_.d_v = require_range({kOwner, "d_v"}, or_default(keys.d_v, keys.d_qk), 1, kSeparateCols);
  shape_.d_rope = require_range({kOwner, "d_rope"},
                                or_default(keys.d_rope, std::max(shape_.d_qk - shape_.d_v, 0)), 0,
                                shape_.d_qk - 1);
  shape_.kv_heads =
      require_range({kOwner, "kv_heads"}, or_default(keys.kv_heads, heads), 1, kMaxHeads);
  if (keys.rope_heads != 0 && keys.rope_heads != 1 && keys.rope_heads != shape_.kv_heads)
    reject("keys->rope_heads is {}; it must be 0, 1 or kv_heads, which is {}", keys.rope_heads,
           shape_.kv_heads);
  if (keys.rope_heads == 1 && shape_.kv_heads > 1 && keys.k != nullptr && keys.k_rope == nullptr)
    reject("keys->k_rope is NULL; it is required when keys->rope_heads is 1");
}

void KeysView::place(Problem& p, bool is_read) const {
  PagedKeys& pages = p.sources[0].pages;
  pages.has_table = false;
  if (keys_.kv_len != 0) {
    require_zero("keys->tokens", keys_.tokens, " when keys->kv_len is set");
    require_null("keys->offsets", keys_.offsets, " when keys->kv_len is set");
    pages.table_len =
        require_range("keys->kv_len", keys_.kv_len, 1, kMaxKeys / std::max(p.batch, 1));
    pages.table_stride = pages.table_len;
    pages.num_pages = p.batch;
  } else {
    if (is_read && keys_.tokens == 0)
      reject("keys->tokens and keys->kv_len are both 0; one is required");
    pages.table_len = require_range("keys->tokens", keys_.tokens, 0, kMaxKeys);
    pages.offsets = keys_.offsets;
    pages.num_pages = 1;
  }
  pages.page_size = Divisor(std::max(pages.table_len, 1));
  if (is_read) {
    require_pointer("keys->k", keys_.k);
    require_pointer("keys->v", keys_.v);
  }

  QuantizedTensor& rows = p.sources[0].rows;
  rows.format = shape_.format;
  rows.scheme = packing_of(shape_.format).scheme;
  rows.rope_col = shape_.rope_col(keys_.k_rope != nullptr);
  rows.latent =
      tensor(p, "k", "k_strides", keys_.k, keys_.k_strides, shape_.kv_heads, rows.rope_col);
  if (keys_.k_rope != nullptr) {
    rows.rope = tensor(p, "k_rope", "k_rope_strides", keys_.k_rope, keys_.k_rope_strides,
                       or_default(keys_.rope_heads, shape_.kv_heads), shape_.d_rope);
  }
  p.values = tensor(p, "v", "v_strides", keys_.v, keys_.v_strides, shape_.kv_heads, shape_.d_v);
}

Tensor KeysView::tensor(const Problem& p, const char* field, const char* strides_field,
                        const void* data, const mla_strides& strides, int heads, int width) const {
  if (keys_.kv_len == 0 && strides.request != 0)
    reject("keys->{}.request is {}; it must be 0 with flat arrays", strides_field, strides.request);
  const PagedKeys& pages = p.sources[0].pages;
  return make_tensor({{kOwner, field},
                      {kOwner, strides_field},
                      "request",
                      data,
                      {strides.request, strides.token, strides.head},
                      {pages.num_pages, pages.table_len, heads},
                      width,
                      kValueBytes,
                      false});
}

}  // namespace mla::api
