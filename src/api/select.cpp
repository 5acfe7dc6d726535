// Entry points for token selection and top-k.
#include "kernels/ops/select/select.hpp"

#include <mla/select.h>

#include <utility>

#include "kernels/ops/topk/topk.hpp"
#include "src/api/describe_cache.hpp"
#include "src/api/describe_queries.hpp"
#include "src/api/needs.hpp"

using namespace mla;
using namespace mla::api;

namespace {

// Reads the four fields that say where a top-k's lists go. A list has `size` entries.
template <class Args>
Topk read_lists(const Args& a, int rows, int size, bool is_run, FaultFlags faults) {
  Topk t;
  t.rows = rows;
  t.k = a.topk;
  t.indices = is_run ? require_pointer("indices", a.indices) : nullptr;
  t.indices_stride =
      read_row_stride("indices", "indices_stride", a.indices, a.indices_stride, rows, size);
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
    read_choice();
    read_blocks();
    read_keys(is_run);
    s_.aligned = is_aligned(s_.q) && is_aligned(s_.keys);
    s_.scores_stride = args.scores != nullptr
                           ? read_row_stride("scores", "scores_stride", args.scores,
                                             args.scores_stride, tokens(), s_.max_keys)
                           : s_.max_keys;

    lists_ = read_lists(args, tokens(), s_.list_size, is_run, s_.faults);
    lists_.len = s_.max_keys;
    lists_.scores_stride = s_.scores_stride;
    lists_.page_size = s_.pages.page_size;
    s_.lists_stride = lists_.indices_stride;
    if (s_.gives_slots && int64_t{s_.pages.num_pages} * s_.pages.page_size.value() - 1 > INT_MAX) {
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
    float* own_scores = lay_out_workspace(chunk);
    lists_.lengths = s_.lengths;
    lists_.tables = s_.gives_slots && !translates() ? s_.tables : nullptr;
    const Steps<Topk>& lister = context_.select(lists_).on<Topk>();

    Device& device = context_.device();
    const DeviceScope scope(device, stream);
    const auto run_stage = [&](Stage stage) {
      s_.stage = stage;
      scorer.on<Select>().finish(s_, device, stream);
    };
    for (int first = 0; first < tokens(); first += chunk) {
      s_.first_token = first;
      s_.rows = std::min(chunk, tokens() - first);
      s_.scores = args_.scores != nullptr ? args_.scores + first * s_.scores_stride : own_scores;
      s_.lists = args_.indices + first * s_.lists_stride;
      s_.counts = args_.counts != nullptr ? args_.counts + first : nullptr;
      scorer.on<Select>().run(s_, device, stream);
      if (s_.keep_first + s_.keep_last > 0) run_stage(Stage::kKeep);
      if (args_.best_blocks != nullptr) {
        run_stage(Stage::kScoreBlocks);
        lister.run(best_blocks(), device, stream);
      }
      lister.run(best_keys(), device, stream);
      if (translates()) run_stage(Stage::kList);
    }
  }

 private:
  int tokens() const { return s_.queries.tokens; }

  // Whether the top-k's results are not yet the lists, and so go to the workspace.
  bool translates() const { return s_.has_token_keys() || s_.expands; }

  // As select.h says.
  size_t row_bytes() const {
    const size_t chosen = translates() ? s_.topk + 1 : 0;
    const size_t blocks = args_.best_blocks != nullptr ? s_.max_blocks() : 0;
    return sizeof(float) * (s_.max_keys + chosen + blocks) + 32;
  }

  // Gives each array of the workspace room for `rows`. Returns the one for scores.
  float* lay_out_workspace(size_t rows) {
    s_.tables = static_cast<const int32_t**>(args_.workspace);
    auto* next = reinterpret_cast<int32_t*>(s_.tables + rows);
    const auto take = [&](size_t each) { return std::exchange(next, next + rows * each); };
    for (int32_t** array :
         {&s_.requests, &s_.lengths, &s_.starts, &s_.ends, &s_.seen_tokens, &s_.block_counts})
      *array = take(1);
    if (translates()) {
      s_.chosen_counts = take(1);
      s_.chosen = take(s_.topk);
    }
    if (args_.best_blocks != nullptr)
      s_.block_scores = reinterpret_cast<float*>(take(s_.max_blocks()));
    return reinterpret_cast<float*>(next);
  }

  // The top-k of the present chunk's scores.
  Topk best_keys() const {
    Topk t = lists_;
    t.rows = s_.rows;
    t.scores = s_.scores;
    t.indices = translates() ? s_.chosen : s_.lists;
    t.indices_stride = translates() ? s_.topk : s_.lists_stride;
    t.counts = translates() ? s_.chosen_counts : s_.counts;
    return t;
  }

  // The top-k of the present chunk's blocks.
  Topk best_blocks() const {
    Topk t;
    t.rows = s_.rows;
    t.scores_stride = t.len = s_.max_blocks();
    t.indices_stride = t.k = s_.blocks;
    t.scores = s_.block_scores;
    t.lengths = s_.block_counts;
    t.indices = args_.best_blocks + s_.first_token * t.indices_stride;
    t.faults = s_.faults;
    return t;
  }

  void read_choice() {
    constexpr int kMaxRatio = 1024;
    const int ratio = require_range("ratio", or_default(args_.ratio, 1), 1, kMaxRatio);
    s_.ratio = Divisor(ratio);
    s_.expands = require_range("expand", args_.expand, MLA_EXPAND_NONE, MLA_EXPAND_WITH_TAIL) !=
                 MLA_EXPAND_NONE;
    s_.gives_slots = !require_either("kind", args_.kind, "MLA_INDEX_SLOT", "MLA_INDEX_POSITION");
    if (s_.gives_slots)
      require_zero("expand", args_.expand, " with MLA_INDEX_SLOT, since tokens have no slots here");
    s_.topk = require_range("topk", args_.topk, 1, s_.expands ? kMaxTopk / ratio - 1 : kMaxTopk);
    s_.list_size =
        s_.topk * (s_.expands ? ratio : 1) + (args_.expand == MLA_EXPAND_WITH_TAIL ? ratio - 1 : 0);
    s_.keep_first = require_range("keep_first", args_.keep_first, 0, s_.topk);
    s_.keep_last = require_range("keep_last", args_.keep_last, 0, s_.topk - s_.keep_first);
    allow_array("starts", args_.starts);
    allow_array("ends", args_.ends);
    s_.given_starts = args_.starts;
    s_.given_ends = args_.ends;
  }

  void read_blocks() {
    if (args_.best_blocks == nullptr && args_.candidates == nullptr) return;
    constexpr int kMaxBlockSize = 1024;
    const int size = require_range("block_size", args_.block_size, 1, kMaxBlockSize);
    s_.block_size = Divisor(size);
    s_.blocks = require_range("blocks", args_.blocks, 1, kMaxTopk / size);
    allow_array("best_blocks", args_.best_blocks);
    allow_array("candidates", args_.candidates);
    s_.candidates = args_.candidates;
    if (args_.best_blocks != nullptr) {
      require_null("starts", args_.starts, " when best_blocks is set");
      require_null("candidates", args_.candidates, " when best_blocks is set");
    } else {
      require_zero("keep_first", args_.keep_first, " when candidates is set");
      require_zero("keep_last", args_.keep_last, " when candidates is set");
    }
  }

  void read_queries(bool is_run) {
    const bool is_fp4 = args_.q_format == MLA_FORMAT_E2M1;
    if (args_.q_format != 0 && args_.q_format != MLA_FORMAT_BF16 &&
        args_.q_format != MLA_FORMAT_E4M3 && !is_fp4)
      reject("q_format is {}; it must be 0, MLA_FORMAT_BF16, MLA_FORMAT_E4M3 or MLA_FORMAT_E2M1",
             args_.q_format);
    // An e2m1 query has the codes and scales of an FP4_68 key.
    s_.q.format = is_fp4                              ? Format::kFp4Of68
                  : args_.q_format == MLA_FORMAT_E4M3 ? Format::kE4m3
                                                      : Format::kBf16;
    s_.q.scheme = read_scheme("q_encoding", args_.q_encoding, s_.q.format);
    s_.q.rope_col = kSelectDepth;
    const TokenLayouts layouts{s_.queries, s_.batch, s_.heads};
    s_.q.latent = make_tensor(layouts.of("q", "q_strides", args_.q, args_.q_strides,
                                         is_fp4 ? kSelectDepth / 2 : kSelectDepth,
                                         s_.q.format == Format::kBf16 ? kValueBytes : 1));
    if (is_fp4) {
      s_.q.scales = make_tensor(layouts.of("q_scales", "q_scales_strides", args_.q_scales,
                                           args_.q_scales_strides,
                                           packing_of(s_.q.format).trailing_bytes, 1));
    } else {
      require_null("q_scales", args_.q_scales, " unless q_format is MLA_FORMAT_E2M1");
    }
    s_.weights = make_tensor(layouts.of("weights", "weights_strides", args_.weights,
                                        args_.weights_strides, 1, sizeof(float)));
    if (!is_run) return;
    allow_array("q_offsets", args_.q_offsets);
    require_pointer("q", args_.q);
    require_pointer("weights", args_.weights);
    if (is_fp4) require_pointer("q_scales", args_.q_scales);
  }

  void read_keys(bool is_run) {
    const mla_cache given = read_struct("cache", args_.cache);
    if (given.format != MLA_FORMAT_FP8_132 && given.format != MLA_FORMAT_FP8_132_SHUFFLED &&
        given.format != MLA_FORMAT_FP8_132_MX && given.format != MLA_FORMAT_FP4_68 &&
        given.format != MLA_FORMAT_BF16)
      reject(
          "cache->format is {}; it must be MLA_FORMAT_BF16, MLA_FORMAT_FP4_68, or "
          "MLA_FORMAT_FP8_132 in any of its forms",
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

    const int64_t room =
        s_.candidates != nullptr
            ? s_.blocks * s_.block_size.value()
            : std::min<int64_t>(int64_t{s_.pages.table_len} * given.page_size, kMaxKeys);
    if (room == 0 && args_.max_kv_len == 0 && tokens() > 0)
      reject("max_kv_len and page_table_len are both 0; one is required");
    s_.max_keys =
        require_range("max_kv_len", or_default<int64_t>(args_.max_kv_len, room), 0, kMaxKeys);
  }

  const Context& context_;
  mla_select_args args_;
  Select s_;
  Topk lists_;
};

}  // namespace

mla_status mla_topk(mla_context* context, const mla_topk_args* args, void* stream) {
  return guarded(__func__, [&] {
    const Context& ctx = open(context);
    const mla_topk_args a = read_struct("args", args);
    const int rows = require_range("rows", a.rows, 0, kMaxRows);
    Topk t = read_lists(a, rows, require_range("topk", a.topk, 1, kMaxTopk), rows > 0,
                        ctx.device().faults());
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
