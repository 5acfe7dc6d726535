// Entry points for token selection and top-k.
#include "kernels/ops/select/select.hpp"

#include <mla/select.h>

#include "kernels/ops/topk/topk.hpp"
#include "src/api/describe_cache.hpp"
#include "src/api/describe_queries.hpp"
#include "src/api/needs.hpp"

using namespace mla;
using namespace mla::api;

namespace {

// Reads the four fields that say where a top-k's lists go.
template <class Args>
Topk read_lists(const Args& a, int rows, bool is_run, FaultFlags faults) {
  Topk t;
  t.rows = rows;
  t.k = require_range("topk", a.topk, 1, kMaxTopk);
  t.indices = is_run ? require_pointer("indices", a.indices) : nullptr;
  t.indices_stride =
      read_row_stride("indices", "indices_stride", a.indices, a.indices_stride, rows, t.k);
  allow_array("counts", a.counts);
  t.counts = a.counts;
  t.faults = faults;
  return t;
}

class TokenSelector {
 public:
  TokenSelector(const Context& context, const mla_select_args& args, bool is_run)
      : context_(context), args_(args) {
    s_.faults = context.device().faults();
    s_.batch = require_range("batch", args.batch, 0, kMaxBatch);
    s_.heads = require_range("heads", args.heads, 1, kMaxSelectHeads);
    s_.queries = read_query_lengths(args);
    is_run = is_run && tokens() > 0;
    s_.causal = require_either("mask", args.mask, "MLA_MASK_NONE", "MLA_MASK_CAUSAL");
    require_zero("reserved", args.reserved);
    s_.allows_fp8_products =
        require_either("products", args.products, "MLA_PRODUCTS_EXACT", "MLA_PRODUCTS_FP8");
    read_queries(is_run);
    read_keys(is_run);
    s_.aligned = is_aligned(s_.q) && is_aligned(s_.keys);
    s_.scores_stride = args.scores != nullptr
                           ? read_row_stride("scores", "scores_stride", args.scores,
                                             args.scores_stride, tokens(), s_.max_keys)
                           : s_.max_keys;

    lists_ = read_lists(args, tokens(), is_run, s_.faults);
    lists_.len = s_.max_keys;
    lists_.scores_stride = s_.scores_stride;
    lists_.page_size = s_.pages.page_size;
    gives_slots_ = !require_either("kind", args.kind, "MLA_INDEX_SLOT", "MLA_INDEX_POSITION");
    if (gives_slots_ && int64_t{s_.pages.num_pages} * s_.pages.page_size.value() - 1 > INT_MAX) {
      reject("cache->num_pages is {}; with MLA_INDEX_SLOT the cache must have at most 2^31 slots",
             s_.pages.num_pages);
    }
  }

  void query(mla_call_info* info) const {
    constexpr size_t kAmpleBytes = size_t{256} << 20;
    const size_t rows = std::clamp<size_t>(kAmpleBytes / row_bytes(), 1, std::max(tokens(), 1));
    answer_query(context_, s_, args_.kernel, 0, rows * row_bytes(), info);
  }

  void run(void* stream) {
    const Kernel& scorer = context_.select(s_, args_.kernel);
    if (tokens() == 0) return;
    require_buffer("mla_select_query", "workspace", args_.workspace, args_.workspace_bytes,
                   row_bytes());
    const auto chunk =
        static_cast<int>(std::min<size_t>(args_.workspace_bytes / row_bytes(), tokens()));
    s_.tables = static_cast<const int32_t**>(args_.workspace);
    s_.requests = reinterpret_cast<int32_t*>(s_.tables + chunk);
    s_.lengths = s_.requests + chunk;
    auto* own_scores = reinterpret_cast<float*>(s_.lengths + chunk);
    lists_.lengths = s_.lengths;
    lists_.tables = gives_slots_ ? s_.tables : nullptr;
    const Kernel& lister = context_.select(lists_);

    const DeviceScope scope(context_.device(), stream);
    for (int first = 0; first < tokens(); first += chunk) {
      s_.first_token = first;
      lists_.rows = s_.rows = std::min(chunk, tokens() - first);
      lists_.scores = s_.scores =
          args_.scores != nullptr ? args_.scores + first * s_.scores_stride : own_scores;
      lists_.indices = args_.indices + first * lists_.indices_stride;
      lists_.counts = args_.counts != nullptr ? args_.counts + first : nullptr;
      scorer.on<Select>().run(s_, context_.device(), stream);
      lister.on<Topk>().run(lists_, context_.device(), stream);
    }
  }

 private:
  int tokens() const { return s_.queries.tokens; }

  // As select.h says, which leaves room for more about a row than there is.
  size_t row_bytes() const { return sizeof(float) * s_.max_keys + 32; }

  void read_queries(bool is_run) {
    if (args_.q_format != 0 && args_.q_format != MLA_FORMAT_BF16 &&
        args_.q_format != MLA_FORMAT_E4M3)
      reject("q_format is {}; it must be 0, MLA_FORMAT_BF16 or MLA_FORMAT_E4M3", args_.q_format);
    s_.q.format = args_.q_format == MLA_FORMAT_E4M3 ? Format::kE4m3 : Format::kBf16;
    s_.q.scheme = read_scheme("q_encoding", args_.q_encoding, s_.q.format);
    s_.q.rope_col = kSelectDepth;
    const TokenLayouts layouts{s_.queries, s_.batch, s_.heads};
    s_.q.latent = make_tensor(layouts.of("q", "q_strides", args_.q, args_.q_strides, kSelectDepth,
                                         bits_of(s_.q.scheme.latent) / 8));
    s_.weights = make_tensor(layouts.of("weights", "weights_strides", args_.weights,
                                        args_.weights_strides, 1, sizeof(float)));
    if (!is_run) return;
    allow_array("q_offsets", args_.q_offsets);
    require_pointer("q", args_.q);
    require_pointer("weights", args_.weights);
  }

  void read_keys(bool is_run) {
    const mla_cache given = read_struct("cache", args_.cache);
    if (given.format != MLA_FORMAT_FP8_132 && given.format != MLA_FORMAT_FP8_132_SHUFFLED &&
        given.format != MLA_FORMAT_FP8_132_MX && given.format != MLA_FORMAT_BF16)
      reject(
          "cache->format is {}; it must be MLA_FORMAT_FP8_132 or MLA_FORMAT_BF16, or the _SHUFFLED "
          "or _MX form of the first",
          given.format);
    const CacheView cache("cache->", given);
    if (cache.shape().d_qk != kSelectDepth)
      reject("cache->d_qk is {}; it must be {}", given.d_qk, kSelectDepth);
    if (cache.shape().kv_heads != 1)
      reject("cache->kv_heads is {}; it must be 0 or 1", given.kv_heads);
    require_null("cache->rope", given.rope, "");
    s_.pages = cache.pages(is_run);
    s_.keys = cache.rows(is_run ? Access::kRead : Access::kNone);
    read_page_table("", args_, s_.batch, is_run, s_.pages);
    if (is_run) require_array("kv_lens", args_.kv_lens);
    s_.pages.lengths = args_.kv_lens;

    const int64_t room = std::min<int64_t>(int64_t{s_.pages.table_len} * given.page_size, kMaxKeys);
    if (room == 0 && args_.max_kv_len == 0 && tokens() > 0)
      reject("max_kv_len and page_table_len are both 0; one is required");
    s_.max_keys =
        require_range("max_kv_len", or_default<int64_t>(args_.max_kv_len, room), 0, kMaxKeys);
  }

  const Context& context_;
  mla_select_args args_;
  Select s_;
  Topk lists_;
  bool gives_slots_ = false;
};

}  // namespace

mla_status mla_topk(mla_context* context, const mla_topk_args* args, void* stream) {
  return guarded(__func__, [&] {
    const Context& ctx = open(context);
    const mla_topk_args a = read_struct("args", args);
    const int rows = require_range("rows", a.rows, 0, kMaxRows);
    Topk t = read_lists(a, rows, rows > 0, ctx.device().faults());
    t.len = require_range("len", a.len, 1, kMaxKeys);
    t.scores_stride =
        read_row_stride("scores", "scores_stride", a.scores, a.scores_stride, rows, t.len);
    allow_array("lengths", a.lengths);
    t.lengths = a.lengths;
    if (rows == 0) return;
    t.scores = require_pointer("scores", a.scores);
    const DeviceScope scope(ctx.device(), stream);
    ctx.select(t).on<Topk>().run(t, ctx.device(), stream);
  });
}

mla_status mla_select_query(mla_context* context, const mla_select_args* args,
                            mla_call_info* info) {
  return guarded(__func__, [&] {
    TokenSelector(open(context), read_struct("args", args), false).query(info);
  });
}

mla_status mla_select(mla_context* context, const mla_select_args* args, void* stream) {
  return guarded(
      __func__, [&] { TokenSelector(open(context), read_struct("args", args), true).run(stream); });
}
