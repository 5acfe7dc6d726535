#include "src/integrations/ggml/attention.hpp"

#include <ggml-backend.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <span>

#include "src/integrations/ggml/key_lists.hpp"
#include "src/integrations/ggml/threads.hpp"

namespace mla::ggml {
namespace {

// The axes of Q, K and V. A mask has keys on the first, and the result has heads before tokens.
enum Axis { kWidth, kTokens, kHeads, kStreams };

// The widest keys and values that libmla takes: see mla_cache and mla_keys.
constexpr int kMaxLatentKey = 576;
constexpr int kMaxLatentValue = 512;
constexpr int kMaxSeparateWidth = 256;

mla_format format_of(const ggml_tensor& tensor) {
  if (tensor.type == GGML_TYPE_F16) return MLA_FORMAT_FP16;
  if (tensor.type == GGML_TYPE_BF16) return MLA_FORMAT_BF16;
  return tensor.type == GGML_TYPE_Q8_0 ? MLA_FORMAT_Q8_0 : 0;
}

// libmla counts elements, which in a quantized format are bytes.
mla_strides strides_of(const ggml_tensor& tensor) {
  const size_t element = ggml_is_quantized(tensor.type) ? 1 : ggml_type_size(tensor.type);
  const auto stride = [&](Axis axis) { return static_cast<int64_t>(tensor.nb[axis] / element); };
  return {stride(kStreams), stride(kTokens), stride(kHeads)};
}

// libmla takes a stride of 0 to mean packed, and has none within a row.
bool has_plain_strides(const ggml_tensor* tensor) {
  return tensor == nullptr || (tensor->nb[kWidth] == ggml_type_size(tensor->type) &&
                               std::ranges::count(tensor->nb, 0) == 0 && !ggml_is_empty(tensor));
}

const ggml_tensor* base_of(const ggml_tensor* tensor) {
  return tensor->view_src != nullptr ? tensor->view_src : tensor;
}

class Node {
 public:
  explicit Node(const ggml_tensor& node)
      : node_(node), q_(*node.src[0]), k_(*node.src[1]), v_(*node.src[2]) {}

  bool is_expressible() const {
    const auto is_unset = [](auto value) { return value == decltype(value){}; };
    // Any later operand or parameter is one that a newer ggml has added.
    const bool is_known =
        std::ranges::all_of(std::span(node_.src).subspan(kOperands), is_unset) &&
        std::ranges::all_of(std::span(node_.op_params).subspan(kParameters), is_unset);
    return is_known && std::ranges::all_of(node_.src, has_plain_strides) &&
           q_.type == GGML_TYPE_F32 && node_.type == GGML_TYPE_F32 && ggml_is_contiguous(&node_) &&
           has_known_softmax() && has_known_mask() && has_known_keys();
  }

  // ggml is as fast for little work, and for few query rows to each key, which are not worth a
  // tile.
  bool is_faster() const {
    constexpr int64_t kMinRows = 8;
    constexpr int64_t kMinMultiplies = int64_t{1} << 23;
    const int64_t rows = q_.ne[kTokens] * q_.ne[kHeads];
    return rows / k_.ne[kHeads] >= kMinRows &&
           rows * keys() * (k_.ne[kWidth] + v_.ne[kWidth]) >= kMinMultiplies;
  }

  void run(mla_context* context, std::vector<std::byte>& workspace) const {
    mla_attention_args args = describe_queries();
    const mla_bias bias = mask_ != nullptr ? describe_mask() : mla_bias{};
    const std::optional<KeyLists> lists =
        may_list_keys() ? list_keys(*mask_, args.q_len, keys()) : std::nullopt;
    const mla_selection selection = lists ? describe_lists(*lists) : mla_selection{};
    if (lists) {
      args.selection = &selection;
    } else if (mask_ != nullptr) {
      args.bias = &bias;
    }

    const mla_cache cache = describe_cache();
    const mla_keys separate = describe_separate_keys();
    const std::vector<int32_t> lengths(args.batch, static_cast<int32_t>(keys()));
    std::vector<int32_t> streams(args.batch);
    std::iota(streams.begin(), streams.end(), 0);
    if (is_latent()) {
      args.cache = &cache;
      args.kv_lens = lengths.data();
      args.page_table =
          rows_ != nullptr ? static_cast<const int32_t*>(rows_->data) : streams.data();
      args.page_table_len = rows_ != nullptr ? keys() : 1;
    } else {
      args.keys = &separate;
    }

    mla_call_info info = MLA_CALL_INFO_INIT;
    check(mla_prefill_query(context, &args, &info));
    workspace.resize(std::max<size_t>(workspace.size(), info.workspace_bytes));
    args.workspace = workspace.data();
    args.workspace_bytes = workspace.size();
    check(mla_prefill(context, &args, nullptr));
  }

 private:
  static constexpr size_t kOperands = 6;
  // The last two are hints that do not change the result: a precision, and a bound on visible keys.
  enum Parameter { kScale, kAlibi, kSoftcap, kPrecision, kMaxVisible, kParameters };

  float parameter(Parameter which) const { return std::bit_cast<float>(node_.op_params[which]); }

  int64_t keys() const { return rows_ != nullptr ? rows_->ne[0] : k_.ne[kTokens]; }

  // Whether V is the first columns of K, as in MLA. A cache outside host memory would reach this
  // back end as two copies.
  bool is_latent() const {
    ggml_backend_buffer_t buffer = base_of(&k_)->buffer;
    return base_of(&k_) == base_of(&v_) && k_.view_offs == v_.view_offs &&
           std::ranges::equal(k_.nb, v_.nb) && v_.ne[kWidth] <= k_.ne[kWidth] &&
           (buffer == nullptr || ggml_backend_buffer_is_host(buffer));
  }

  // One thread reads the whole mask to list its keys. A prompt's mask is large, and seldom
  // scattered unless the model says that it selects keys.
  bool may_list_keys() const {
    constexpr int64_t kPromptTokens = 256;
    return mask_ != nullptr && is_latent() && mask_->ne[kHeads] == 1 &&
           mask_->ne[kStreams] == q_.ne[kStreams] &&
           (q_.ne[kTokens] < kPromptTokens || node_.op_params[kMaxVisible] > 0);
  }

  bool has_known_softmax() const {
    const auto is_positive = [](float value) { return std::isnormal(2 * value) && value > 0; };
    return is_positive(parameter(kScale)) && parameter(kAlibi) == 0 &&
           (parameter(kSoftcap) == 0 || is_positive(parameter(kSoftcap))) &&
           (sinks_ == nullptr || sinks_->type == GGML_TYPE_F32);
  }

  bool has_known_mask() const {
    if (mask_ == nullptr) return true;
    const auto broadcasts = [&](Axis axis) {
      return mask_->ne[axis] == 1 || mask_->ne[axis] == q_.ne[axis];
    };
    return mask_->type == GGML_TYPE_F16 && mask_->ne[0] >= keys() &&
           mask_->ne[kTokens] >= q_.ne[kTokens] && broadcasts(kHeads) && broadcasts(kStreams);
  }

  bool has_known_keys() const {
    if (format_of(k_) == 0 || v_.type != k_.type || q_.ne[kHeads] % k_.ne[kHeads] != 0 ||
        !std::equal(k_.ne + kTokens, std::end(k_.ne), v_.ne + kTokens))
      return false;
    if (rows_ == nullptr ? k_.ne[kStreams] != q_.ne[kStreams] : !is_latent()) return false;
    if (is_latent()) return k_.ne[kWidth] <= kMaxLatentKey && v_.ne[kWidth] <= kMaxLatentValue;
    return k_.type != GGML_TYPE_Q8_0 && std::max(k_.ne[kWidth], v_.ne[kWidth]) <= kMaxSeparateWidth;
  }

  mla_attention_args describe_queries() const {
    mla_attention_args args = MLA_ATTENTION_ARGS_INIT;
    args.batch = static_cast<int32_t>(q_.ne[kStreams]);
    args.heads = static_cast<int32_t>(q_.ne[kHeads]);
    args.q_len = static_cast<int32_t>(q_.ne[kTokens]);
    args.q_format = args.out_format = MLA_FORMAT_FP32;
    args.q = q_.data;
    args.q_strides = strides_of(q_);
    args.out = node_.data;
    args.softmax_scale = parameter(kScale);
    args.softcap = parameter(kSoftcap);
    args.sinks = sinks_ != nullptr ? static_cast<const float*>(sinks_->data) : nullptr;
    // These are as accurate as fp16, which is what ggml's own decode rounds its queries to.
    args.products = MLA_PRODUCTS_INT16;
    return args;
  }

  mla_bias describe_mask() const {
    mla_bias bias = MLA_BIAS_INIT;
    bias.format = MLA_FORMAT_FP16;
    bias.data = mask_->data;
    bias.kv_len = static_cast<int32_t>(mask_->ne[0]);
    bias.q_len = static_cast<int32_t>(mask_->ne[kTokens]);
    bias.heads = static_cast<int32_t>(mask_->ne[kHeads]);
    bias.batch = static_cast<int32_t>(mask_->ne[kStreams]);
    bias.strides = strides_of(*mask_);
    return bias;
  }

  // A column of the mask is a position in its stream.
  static mla_selection describe_lists(const KeyLists& lists) {
    mla_selection selection = MLA_SELECTION_INIT;
    selection.kind = MLA_INDEX_POSITION;
    selection.topk = lists.size;
    selection.indices = lists.columns.data();
    selection.token_lengths = lists.lengths.data();
    return selection;
  }

  // A page is a stream. With lists of rows, a page is one row, and the lists are the page table.
  mla_cache describe_cache() const {
    const mla_strides strides = strides_of(k_);
    const bool is_listed = rows_ != nullptr;
    mla_cache cache = MLA_CACHE_INIT;
    cache.format = format_of(k_);
    cache.num_pages = k_.ne[is_listed ? kTokens : kStreams];
    cache.page_size = static_cast<int32_t>(is_listed ? 1 : k_.ne[kTokens]);
    cache.kv_heads = static_cast<int32_t>(k_.ne[kHeads]);
    cache.d_qk = static_cast<int32_t>(k_.ne[kWidth]);
    cache.d_v = static_cast<int32_t>(v_.ne[kWidth]);
    cache.data = k_.data;
    cache.strides = {is_listed ? strides.token : strides.request, strides.token, strides.head};
    return cache;
  }

  mla_keys describe_separate_keys() const {
    mla_keys separate = MLA_KEYS_INIT;
    separate.format = format_of(k_);
    separate.kv_len = static_cast<int32_t>(k_.ne[kTokens]);
    separate.kv_heads = static_cast<int32_t>(k_.ne[kHeads]);
    separate.d_qk = static_cast<int32_t>(k_.ne[kWidth]);
    separate.d_v = static_cast<int32_t>(v_.ne[kWidth]);
    separate.k = k_.data;
    separate.k_strides = strides_of(k_);
    separate.v = v_.data;
    separate.v_strides = strides_of(v_);
    return separate;
  }

  const ggml_tensor& node_;
  const ggml_tensor& q_;
  const ggml_tensor& k_;
  const ggml_tensor& v_;
  const ggml_tensor* mask_ = node_.src[3];
  const ggml_tensor* sinks_ = node_.src[4];
  const ggml_tensor* rows_ = node_.src[5];  // for each stream, the rows of K that its mask covers
};

}  // namespace

bool accepts(const ggml_tensor& node) {
  return node.op == GGML_OP_FLASH_ATTN_EXT && Node(node).is_expressible() && Node(node).is_faster();
}

void attend(mla_context* context, const ggml_tensor& node, std::vector<std::byte>& workspace) {
  Node(node).run(context, workspace);
}

}  // namespace mla::ggml
