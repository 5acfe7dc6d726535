#include "src/api/describe.hpp"

#include <cmath>
#include <numbers>
#include <optional>
#include <utility>

#include "src/api/describe_keys.hpp"
#include "src/api/describe_mask.hpp"
#include "src/api/describe_queries.hpp"
#include "src/api/query_copy.hpp"

namespace mla::api {
namespace {

class Describer {
 public:
  Describer(const mla_attention_args& args, Call call, Needs needs)
      : args_(args), call_(call), needs_(needs) {
    if (args.keys != nullptr) {
      require_null("cache", args.cache, " when keys is set");
      require_null("page_table", args.page_table, " when keys is set");
      require_null("page_offsets", args.page_offsets, " when keys is set; see keys->offsets");
      const int heads = require_range("heads", args.heads, 1, kMaxHeads);
      shape_ = keys_.emplace(read_struct("keys", args.keys), heads).shape();
    } else {
      if (args.cache == nullptr) reject("cache is NULL; it is required unless keys is set");
      shape_ = cache_.emplace("cache->", read_struct("cache", args.cache)).shape();
    }
    if (args.second == nullptr) return;
    second_ = read_struct("second", args.second);
    require_zero("second->reserved", second_.reserved);
    second_cache_.emplace("second->cache->", read_struct("second->cache", second_.cache));
  }

  Attention describe() {
    p_.d_qk = shape_.d_qk;
    p_.d_v = shape_.d_v;
    p_.is_prefill = call_ == Call::kPrefill;
    p_.invariant = require_either("batch_invariant", args_.batch_invariant, "0", "1");
    require_range("products", args_.products, MLA_PRODUCTS_EXACT, MLA_PRODUCTS_FAST_BACKWARD);
    p_.allows_fp8_products = args_.products == MLA_PRODUCTS_FP8;
    p_.allows_int16_products = args_.products == MLA_PRODUCTS_INT16;
    read_formats();
    read_queries();
    read_softmax();
    read_visibility();
    read_sources();
    read_tensors();
    return {p_, window_};
  }

 private:
  // Whether the call will follow the pointers of a level.
  bool follows(Needs level) const { return needs_ >= level && p_.queries.tokens > 0; }

  void read_formats() {
    SharedFormat shared;
    shared.join({shape_.owner, "format"}, shape_.format);
    if (second_cache_) shared.join("second->cache->format", second_cache_->shape().format);
    const bool is_q_float = args_.q_format == MLA_FORMAT_FP32;
    const bool is_q_e4m3 = args_.q_format == MLA_FORMAT_E4M3 && !keys_;
    if (!is_q_float && !is_q_e4m3)
      shared.join_given(
          "q_format", args_.q_format,
          keys_ ? " or MLA_FORMAT_FP32 when keys is set" : ", MLA_FORMAT_E4M3 or MLA_FORMAT_FP32");
    p_.has_float_output =
        args_.out_format == MLA_FORMAT_FP32 || (args_.out_format == 0 && is_q_float);
    if (!p_.has_float_output)
      shared.join_given("out_format", args_.out_format, " or MLA_FORMAT_FP32");
    p_.format = shared.for_attention();

    p_.q.format = is_q_e4m3 ? Format::kE4m3 : p_.format;
    if (is_q_float) p_.q.format = Format::kFloat;
    p_.q.scheme = read_scheme("q_encoding", args_.q_encoding, p_.q.format);
    p_.q.scales = read_whole_scale("q_scale", args_.q_scale, p_.q.format);

    p_.rounding = read_rounding(args_.out_rounding, p_.out_code());
  }

  void read_queries() {
    p_.batch = require_range("batch", args_.batch, 0, kMaxBatch);
    const int heads = require_range("heads", args_.heads, 1, kMaxHeads);
    const int kv_heads = shape_.kv_heads;
    if (heads % kv_heads != 0) {
      reject("{}kv_heads is {}; it must divide heads, which is {}", shape_.owner, kv_heads, heads);
    }
    const int repeats = args_.blocks != nullptr ? heads / kv_heads : 1;
    p_.kv_repeats = Divisor(repeats);
    p_.kv_heads = Divisor(kv_heads * repeats);
    p_.queries = read_query_lengths(args_);
    p_.queries.heads_per_kv = Divisor(heads / p_.kv_heads.value());
    if (args_.blocks != nullptr) p_.queries.listing = Listing::kBlocks;
    if (args_.selection != nullptr || second_cache_) p_.queries.listing = Listing::kKeys;
  }

  void read_softmax() {
    allow_array("sinks", args_.sinks);
    p_.sinks = args_.sinks;
    p_.empty_lse_is_positive = require_either("empty_lse", args_.empty_lse,
                                              "MLA_EMPTY_LSE_NEGATIVE", "MLA_EMPTY_LSE_POSITIVE");
    const auto scale = or_default<double>(args_.softmax_scale, 1 / std::sqrt(p_.d_qk));
    p_.scale_log2 = static_cast<float>(scale * std::numbers::log2e);
    if (!std::isnormal(p_.scale_log2) || p_.scale_log2 < 0) {
      reject("softmax_scale is {}; it must be positive and finite, or 0 for 1 / sqrt(d_qk)",
             args_.softmax_scale);
    }
    p_.softcap_log2 = static_cast<float>(args_.softcap * std::numbers::log2e);
    if (args_.softcap != 0 && (!std::isnormal(p_.softcap_log2) || p_.softcap_log2 < 0))
      reject("softcap is {}; it must be positive and finite, or 0 for none", args_.softcap);
  }

  void read_visibility() {
    const bool is_read = follows(Needs::kTensors);
    if (p_.queries.sparse()) {
      const char* when =
          args_.selection != nullptr ? " when selection is set" : " when second is set";
      require_null("keys", args_.keys, when);
      require_null("tree_mask", args_.tree_mask, when);
      require_null("bias", args_.bias, when);
      require_null("blocks", args_.blocks, when);
    }
    p_.mask = read_mask(args_, p_, is_read);
    if (args_.bias != nullptr) p_.bias = read_bias(read_struct("bias", args_.bias), p_, is_read);
    if (args_.blocks != nullptr)
      p_.blocks = read_block_lists(read_struct("blocks", args_.blocks), p_, is_read);
    if (args_.prefix != nullptr)
      p_.prefix = read_prefix(read_struct("prefix", args_.prefix), p_, follows(Needs::kLengths));
  }

  void read_sources() {
    KeySource& first = p_.sources[0];
    if (args_.selection != nullptr) {
      first.selection = read_selection("selection->", read_struct("selection", args_.selection));
      if (!first.selection.holds_positions) {
        require_zero("mask", args_.mask,
                     " when selection->kind is MLA_INDEX_SLOT, since slots have no order");
        require_null("kv_starts", args_.kv_starts, " when selection->kind is MLA_INDEX_SLOT");
      }
    }
    const bool has_window = second_cache_ && args_.selection == nullptr;
    if (has_window)
      first.selection = {.indices = {}, .topk = window_size(), .holds_positions = true};
    if (cache_) read_source("", args_, *cache_, first);
    if (keys_) {
      keys_->place(p_, follows(Needs::kTensors));
      first.pages.lengths = args_.kv_lens;
      if (follows(Needs::kLengths)) {
        allow_array("kv_lens", args_.kv_lens);
        allow_array("keys->offsets", first.pages.offsets);
      }
    }
    if (follows(Needs::kTensors)) allow_array("kv_starts", args_.kv_starts);
    first.pages.starts = args_.kv_starts;
    if (has_window) list_window();
    if (second_cache_) read_second(*second_cache_);
  }

  int window_size() const {
    const int64_t size = int64_t{p_.mask.before} + p_.mask.ahead;
    if (size > kMaxTopk) {
      reject(
          "selection is NULL; when second is set, it is required unless mask is a window of at "
          "most {} keys",
          kMaxTopk);
    }
    return static_cast<int>(size);
  }

  // Hands the mask and the first cache's page table over to the lists of slots that replace them.
  void list_window() {
    KeySource& first = p_.sources[0];
    if (int64_t{first.pages.num_pages} * first.pages.page_size.value() - 1 > INT_MAX) {
      reject(
          "cache->num_pages is {}; with a window and a second cache, the cache must have at most "
          "2^31 slots",
          first.pages.num_pages);
    }
    window_.size = first.selection.topk;
    window_.batch = p_.batch;
    window_.queries = p_.queries;
    window_.mask = std::exchange(p_.mask, {});
    window_.pages = first.pages;
    first.pages = {.num_pages = first.pages.num_pages, .page_size = first.pages.page_size};
    first.selection.holds_positions = false;
  }

  void read_second(const CacheView& cache) {
    cache.require_shape_of(shape_);
    p_.source_count = 2;
    KeySource& source = p_.sources[1];
    if (second_.selection != nullptr || window_.size == 0) {
      require_zero("second->ratio", second_.ratio, " with a selection");
      source.selection = read_selection("second->selection->",
                                        read_struct("second->selection", second_.selection));
      read_source("second->", second_, cache, source);
      return;
    }
    window_.ratio = require_range("second->ratio", second_.ratio, 0, kMaxKeys);
    if (args_.partition != nullptr)
      require_zero("second->ratio", second_.ratio, " with a partition");
    const int64_t pages =
        require_range("second->page_table_len", second_.page_table_len, 1, INT_MAX);
    window_.second_size =
        static_cast<int>(std::min<int64_t>(pages * cache.pages(false).page_size.value(), kMaxTopk));
    window_.second_kv_lens = second_.kv_lens;
    if (follows(Needs::kLengths)) require_array("second->kv_lens", second_.kv_lens);
    // A plan is made before the lists, and takes each of them to have all of its request's keys.
    source.selection = {.indices = {},
                        .lengths = second_.kv_lens,
                        .topk = window_.second_size,
                        .request_lengths = 1,
                        .holds_positions = true};
    read_source("second->", second_, cache, source);
  }

  // `table` is the struct with the cache's lengths and page table.
  template <class Table>
  void read_source(const char* owner, const Table& table, const CacheView& cache,
                   KeySource& source) const {
    // Sizing and planning need no table, nor a cache that is allocated yet.
    const bool is_read =
        follows(Needs::kTensors) && (!p_.queries.sparse() || source.selection.topk > 0);
    source.pages = cache.pages(is_read);
    if (!p_.queries.sparse() || source.selection.holds_positions) {
      read_page_table(owner, table, p_.batch, follows(Needs::kTensors), source.pages);
      source.pages.lengths = table.kv_lens;
      if (follows(p_.queries.sparse() ? Needs::kTensors : Needs::kLengths))
        require_array({owner, "kv_lens"}, table.kv_lens);
    }
    source.rows = cache.rows(is_read ? Access::kRead : Access::kNone);
  }

  Selection read_selection(const char* owner, const mla_selection& given) const {
    require_zero({owner, "reserved"}, given.reserved);
    require_zero({owner, "strides.head"}, given.strides.head);
    Selection selection;
    selection.topk =
        require_range({owner, "topk"}, given.topk, given.indices != nullptr ? 1 : 0, kMaxTopk);
    if (selection.topk > 0 && follows(Needs::kTensors))
      require_pointer({owner, "indices"}, given.indices);
    Layout layout = layouts().of({owner, "indices"}, {owner, "strides"}, given.indices,
                                 given.strides, selection.topk, sizeof(int32_t));
    layout.sizes[2] = 1;
    selection.indices = make_tensor(layout);
    selection.holds_positions =
        require_either({owner, "kind"}, given.kind, "MLA_INDEX_SLOT", "MLA_INDEX_POSITION");

    allow_array({owner, "lengths"}, given.lengths);
    allow_array({owner, "token_lengths"}, given.token_lengths);
    const bool is_by_token = given.token_lengths != nullptr || call_ == Call::kPrefill;
    if (given.token_lengths != nullptr)
      require_null({owner, "lengths"}, given.lengths, " when token_lengths is set");
    selection.lengths = given.token_lengths != nullptr ? given.token_lengths : given.lengths;
    selection.request_lengths = is_by_token ? p_.queries.q_len : 1;
    selection.token_lengths = is_by_token ? 1 : 0;
    return selection;
  }

  TokenLayouts layouts() const { return {p_.queries, p_.batch, args_.heads}; }

  Tensor statistic(Field field, Field strides_field, const float* data,
                   const mla_strides& strides) const {
    if (data == nullptr) return {};
    return make_tensor(layouts().of(field, strides_field, data, strides, 1, sizeof(float), true));
  }

  void read_tensors() {
    const int q_bytes = bits_of(p_.q.scheme.latent) / 8;
    p_.q.rope_col = shape_.rope_col(args_.q_rope != nullptr);
    p_.q.latent = make_tensor(
        layouts().of("q", "q_strides", args_.q, args_.q_strides, p_.q.rope_col, q_bytes));
    if (args_.q_rope != nullptr) {
      p_.q.rope = make_tensor(layouts().of("q_rope", "q_rope_strides", args_.q_rope,
                                           args_.q_rope_strides, p_.d_qk - p_.q.rope_col, q_bytes));
    }
    p_.out = make_tensor(layouts().of("out", "out_strides", args_.out, args_.out_strides, p_.d_v,
                                      bits_of(p_.out_code()) / 8, true));
    p_.lse = statistic("lse", "lse_strides", args_.lse, args_.lse_strides);
    p_.max_logits =
        statistic("max_logits", "max_logits_strides", args_.max_logits, args_.max_logits_strides);
    p_.aligned = has_aligned_rows(p_);

    if (follows(Needs::kLengths)) allow_array("q_offsets", args_.q_offsets);
    if (!follows(Needs::kTensors)) return;
    require_pointer("q", args_.q);
    require_pointer("out", args_.out);
    require_apart_from_out("q", args_.q, args_.out);
  }

  const mla_attention_args& args_;
  Call call_;
  Needs needs_;
  std::optional<CacheView> cache_;
  std::optional<KeysView> keys_;
  KeyShape shape_{};
  mla_second_cache second_{};
  std::optional<CacheView> second_cache_;
  Problem p_;
  WindowLists window_;
};

}  // namespace

Attention describe(const mla_attention_args& args, Call call, Needs needs, FaultFlags faults) {
  Attention attention = Describer(args, call, needs).describe();
  attention.problem.faults = attention.window.faults = faults;
  return attention;
}

}  // namespace mla::api
