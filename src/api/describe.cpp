#include "src/api/describe.hpp"

#include <climits>
#include <cmath>
#include <numbers>

#include "src/api/checks.hpp"
#include "src/api/layout.hpp"

namespace mla::api {
namespace {

// These keep every count of rows and every index into them inside an int.
constexpr int kMaxBatch = 1 << 24;
constexpr int kMaxHeads = 1 << 16;
constexpr int kMaxRows = 1 << 30;

template <class T>
T or_default(T value, T fallback) {
  return value != 0 ? value : fallback;
}

class Describer {
 public:
  Describer(const mla_attention_args& args, Needs needs)
      : args_(args), cache_(read_struct("cache", args.cache)), needs_(needs) {}

  Problem describe() {
    require_zero("reserved", args_.reserved);
    require_zero("cache->reserved", cache_.reserved);
    read_format();
    read_widths();
    read_queries();
    read_softmax();
    read_keys();
    read_tensors();
    if (p_.queries.tokens > 0) require_pointers();
    return p_;
  }

 private:
  bool is_ragged() const { return args_.q_offsets != nullptr; }

  void read_format() {
    if (cache_.format != MLA_FORMAT_BF16 && cache_.format != MLA_FORMAT_FP16) {
      reject("cache->format is {}; it must be MLA_FORMAT_BF16 or MLA_FORMAT_FP16", cache_.format);
    }
    if (or_default(args_.q_format, cache_.format) != cache_.format) {
      reject("q_format is {}; it must be 0 or the cache's format, {}", args_.q_format,
             cache_.format);
    }
    p_.format = cache_.format == MLA_FORMAT_BF16 ? Format::kBf16 : Format::kFp16;
    if (p_.format == Format::kFp16 && MLA_FP16 == 0) {
      throw Error(MLA_ERROR_UNSUPPORTED,
                  "cache->format is MLA_FORMAT_FP16, which this build lacks; configure with "
                  "-DMLA_FP16=ON");
    }
  }

  void read_widths() {
    p_.d_qk = require_range("cache->d_qk", cache_.d_qk, 1, kMaxDqk);
    const int widest_value = std::min(p_.d_qk, kMaxDv);
    p_.d_v = require_range("cache->d_v", or_default(cache_.d_v, widest_value), 1, widest_value);
    const bool is_split = cache_.rope != nullptr || args_.q_rope != nullptr;
    d_rope_ = require_range("cache->d_rope", or_default(cache_.d_rope, p_.d_qk - p_.d_v),
                            is_split ? 1 : 0, p_.d_qk - 1);
  }

  void read_queries() {
    p_.batch = require_range("batch", args_.batch, 0, kMaxBatch);
    const int heads = require_range("heads", args_.heads, 1, kMaxHeads);
    const int kv_heads =
        require_range("cache->kv_heads", or_default(cache_.kv_heads, 1), 1, kMaxHeads);
    if (heads % kv_heads != 0) {
      reject("cache->kv_heads is {}; it must divide heads, which is {}", kv_heads, heads);
    }
    p_.kv_heads = Divisor(kv_heads);
    p_.queries.heads_per_kv = Divisor(heads / kv_heads);
    p_.queries.offsets = args_.q_offsets;

    const int max_tokens = kMaxRows / heads;
    if (is_ragged()) {
      require_zero("q_len", args_.q_len, " when q_offsets is set");
      // Zero is far more often a forgotten field than a batch with no queries.
      const int tokens =
          require_range("q_tokens", args_.q_tokens, p_.batch > 0 ? 1 : 0, max_tokens);
      p_.queries.tokens = p_.batch > 0 ? tokens : 0;
      return;
    }
    require_range("batch", p_.batch, 0, max_tokens);
    p_.queries.q_len =
        require_range("q_len", or_default(args_.q_len, 1), 1, max_tokens / std::max(p_.batch, 1));
    p_.queries.tokens = p_.batch * p_.queries.q_len;
    if (args_.q_tokens != 0 && args_.q_tokens != p_.queries.tokens) {
      reject("q_tokens is {}; without q_offsets it must be 0 or batch * q_len, which is {}",
             args_.q_tokens, p_.queries.tokens);
    }
  }

  void read_softmax() {
    if (args_.mask != MLA_MASK_NONE && args_.mask != MLA_MASK_CAUSAL) {
      reject("mask is {}; it must be MLA_MASK_NONE or MLA_MASK_CAUSAL", args_.mask);
    }
    p_.mask = args_.mask == MLA_MASK_CAUSAL ? Mask::kCausal : Mask::kNone;
    const auto scale = or_default<double>(args_.softmax_scale, 1 / std::sqrt(p_.d_qk));
    p_.scale_log2 = static_cast<float>(scale * std::numbers::log2e);
    if (!std::isnormal(p_.scale_log2) || p_.scale_log2 < 0) {
      reject("softmax_scale is {}; it must be positive and finite, or 0 for 1 / sqrt(d_qk)",
             args_.softmax_scale);
    }
  }

  void read_keys() {
    PagedKeys& keys = p_.keys;
    // Sizing and planning need no table, nor a cache that is allocated yet.
    const int least = needs_ == Needs::kTensors && p_.queries.tokens > 0 ? 1 : 0;
    keys.num_pages = require_range("cache->num_pages", cache_.num_pages, least, INT_MAX);
    keys.page_size = Divisor(require_range("cache->page_size", cache_.page_size, 1, kMaxKeys));
    const bool is_csr = args_.page_offsets != nullptr;
    keys.table_len = require_range("page_table_len", args_.page_table_len, least, INT_MAX);
    if (is_csr)
      require_zero("page_table_stride", args_.page_table_stride, " when page_offsets is set");
    keys.table_stride = require_range("page_table_stride",
                                      or_default<int64_t>(args_.page_table_stride, keys.table_len),
                                      p_.batch > 1 ? keys.table_len : 0, INT_MAX);
    keys.lengths = args_.kv_lens;
    keys.table = args_.page_table;
    keys.offsets = args_.page_offsets;
  }

  // A buffer with a row for each query token and head.
  Tensor token_tensor(const char* field, const char* strides_field, const void* data,
                      const mla_strides& strides, int width, bool is_output,
                      int element_bytes = kValueBytes) const {
    if (is_ragged() && strides.request != 0) {
      reject("{}.request is {}; it must be 0 when q_offsets is set", strides_field,
             strides.request);
    }
    return make_tensor({field,
                        strides_field,
                        "request",
                        data,
                        {strides.request, strides.token, strides.head},
                        {is_ragged() ? 1 : p_.batch,
                         is_ragged() ? p_.queries.tokens : p_.queries.q_len, args_.heads},
                        width,
                        element_bytes,
                        is_output});
  }

  Tensor cache_tensor(const char* field, const char* strides_field, const void* data,
                      const mla_cache_strides& strides, int width) const {
    return make_tensor({field,
                        strides_field,
                        "page",
                        data,
                        {strides.page, strides.token, strides.head},
                        {p_.keys.num_pages, cache_.page_size, p_.kv_heads.value()},
                        width,
                        kValueBytes,
                        false});
  }

  void read_tensors() {
    p_.q.split = p_.d_qk - (args_.q_rope != nullptr ? d_rope_ : 0);
    p_.q.latent = token_tensor("q", "q_strides", args_.q, args_.q_strides, p_.q.split, false);
    if (args_.q_rope != nullptr) {
      p_.q.rope = token_tensor("q_rope", "q_rope_strides", args_.q_rope, args_.q_rope_strides,
                               d_rope_, false);
    }
    p_.cache.split = p_.d_qk - (cache_.rope != nullptr ? d_rope_ : 0);
    p_.cache.latent =
        cache_tensor("cache->data", "cache->strides", cache_.data, cache_.strides, p_.cache.split);
    if (cache_.rope != nullptr) {
      p_.cache.rope = cache_tensor("cache->rope", "cache->rope_strides", cache_.rope,
                                   cache_.rope_strides, d_rope_);
    }
    p_.out = token_tensor("out", "out_strides", args_.out, args_.out_strides, p_.d_v, true);
    if (args_.lse != nullptr) {
      p_.lse =
          token_tensor("lse", "lse_strides", args_.lse, args_.lse_strides, 1, true, sizeof(float));
    }

    uint64_t bits =
        static_cast<uint64_t>(p_.d_qk | p_.d_v | p_.q.split | p_.cache.split) * kValueBytes;
    for (const Tensor& t : {p_.q.latent, p_.q.rope, p_.cache.latent, p_.cache.rope, p_.out}) {
      bits |= reinterpret_cast<uintptr_t>(t.data) | t.outer_stride | t.token_stride | t.head_stride;
    }
    p_.aligned = bits % kChunkBytes == 0;
  }

  void require_pointers() const {
    if (needs_ == Needs::kShapes) return;
    require_aligned("kv_lens", require_pointer("kv_lens", args_.kv_lens), sizeof(int32_t));
    require_aligned("q_offsets", args_.q_offsets, sizeof(int32_t));
    if (needs_ == Needs::kLengths) return;
    require_aligned("page_table", require_pointer("page_table", args_.page_table), sizeof(int32_t));
    require_aligned("page_offsets", args_.page_offsets, sizeof(int32_t));
    require_pointer("q", args_.q);
    require_pointer("cache->data", cache_.data);
    require_pointer("out", args_.out);
    if (args_.out == args_.q)
      reject("out is {}, the same as q; it needs memory of its own", args_.out);
  }

  const mla_attention_args& args_;
  mla_cache cache_;
  Needs needs_;
  int d_rope_ = 0;
  Problem p_;
};

}  // namespace

Problem describe(const mla_attention_args& args, Needs needs, FaultFlags faults) {
  Problem problem = Describer(args, needs).describe();
  problem.faults = faults;
  return problem;
}

}  // namespace mla::api
