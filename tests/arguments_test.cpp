// What the host checks, and what a size query promises.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "tests/tester.hpp"

namespace mla::test {
namespace {

class Arguments : public testing::Test {
 protected:
  using Change = std::function<void(mla_attention_args&, mla_cache&)>;

  // The changed call fails, says `message`, and writes nothing.
  void expect_refusal(const std::string& message, const Change& change,
                      mla_status status = MLA_ERROR_INVALID_ARGUMENT) {
    mla_attention_args args = device_.args;
    mla_cache cache = device_.cache;
    args.cache = &cache;
    change(args, cache);
    EXPECT_EQ(decode(&args), status) << message;
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "mla_decode: " + message,
                        std::string(mla_last_error()));
    device_.download_results(host_);
    for (const Array array : {Array::kOut, Array::kLse}) {
      EXPECT_EQ(std::ranges::count(host_.bytes(array), harness::kPoison),
                host_.bytes(array).size());
    }
  }

  mla_status decode(const void* args) const {
    return mla_decode(client_.context(), static_cast<const mla_attention_args*>(args),
                      client_.stream());
  }

  mla_call_info query(const mla_attention_args& args) const {
    mla_call_info info = MLA_CALL_INFO_INIT;
    EXPECT_EQ(mla_decode_query(client_.context(), &args, &info), MLA_OK) << mla_last_error();
    return info;
  }

  void expect_decodes(const void* args) {
    device_.plan();
    ASSERT_EQ(decode(args), MLA_OK) << mla_last_error();
    device_.download_results(host_);
    expect_accurate(host_);
  }

  harness::Client client_{MLA_BACKEND_AUTO};
  RandomCase host_{{.kv_lens = {70, 5}, .q_len = 2, .heads = 4}};
  DeviceCase device_{client_, host_};
};

// NOLINTBEGIN(bugprone-macro-parentheses): the second argument is a statement
#define EXPECT_REFUSAL(message, statement)                           \
  expect_refusal(message, []([[maybe_unused]] mla_attention_args& a, \
                             [[maybe_unused]] mla_cache& c) { statement; })
// NOLINTEND(bugprone-macro-parentheses)

template <class T>
T* plus_bytes(T* pointer, size_t bytes) {
  return reinterpret_cast<T*>(const_cast<char*>(reinterpret_cast<const char*>(pointer)) + bytes);
}

TEST_F(Arguments, Masks) {
  static const uint64_t word = 0;
  EXPECT_REFUSAL("window_left is 3; it must be 0 unless mask is a window", a.window_left = 3);
  EXPECT_REFUSAL("mask is 3; it must be MLA_MASK_NONE or MLA_MASK_CAUSAL when tree_mask",
                 (a.mask = MLA_MASK_WINDOW, a.tree_mask = &word));
  EXPECT_REFUSAL("q_len is 65; it must be at most 64", (a.q_len = 65, a.tree_mask = &word));
  EXPECT_REFUSAL("batch_invariant is 2", a.batch_invariant = 2);
  EXPECT_REFUSAL("empty_lse is 2", a.empty_lse = 2);
  EXPECT_REFUSAL("products is 4", a.products = 4);
  EXPECT_REFUSAL("softcap is -1; it must be positive and finite", a.softcap = -1);
  EXPECT_REFUSAL("softcap is inf", a.softcap = INFINITY);
  EXPECT_REFUSAL("cache->d_qk is 48; it must be a multiple of 32 with MLA_FORMAT_Q8_0",
                 (c.format = MLA_FORMAT_Q8_0, c.d_qk = 48));

  mla_partition partition{sizeof partition, 2, 2, 0, nullptr};
  const Change deal = [&](auto& a, auto&) { a.partition = &partition; };
  expect_refusal("partition->rank is 2; it must be 0 to 1", deal);
  partition.rank = 0;
  expect_refusal("partition->total_lens is NULL", deal);

  mla_bias bias = MLA_BIAS_INIT;
  const Change add_bias = [&](auto& a, auto&) { a.bias = &bias; };
  expect_refusal("bias->kv_len is 0", add_bias);
  bias.kv_len = 70;
  expect_refusal("bias->data is NULL", add_bias);
  bias.heads = 3;
  expect_refusal("bias->heads is 3; it must be 0, 1 or heads, which is 4", add_bias);

  mla_block_lists blocks = MLA_BLOCK_LISTS_INIT;
  const Change list = [&](auto& a, auto&) { a.blocks = &blocks; };
  expect_refusal("blocks->q_blocks is 0", list);
  blocks.q_blocks = blocks.list_size = 1;
  expect_refusal("blocks->indices is NULL", list);

  const mla_shared_prefix prefix{sizeof prefix, 1, nullptr, nullptr};
  expect_refusal("prefix->offsets is NULL", [&](auto& a, auto&) { a.prefix = &prefix; });
}

TEST_F(Arguments, KeysInNoCache) {
  mla_keys keys = MLA_KEYS_INIT;
  expect_refusal("cache is 0x", [&](auto& a, auto&) { a.keys = &keys; });
  const Change use = [&](auto& a, auto&) {
    a.keys = &keys;
    a.cache = nullptr;
    a.page_table = nullptr;
  };
  expect_refusal("keys->format is 0", use);
  keys.format = MLA_FORMAT_BF16;
  keys.d_qk = 576;
  expect_refusal("keys->d_qk is 576; it must be 1 to 256", use);
  keys.d_qk = 64;
  expect_refusal("keys->tokens and keys->kv_len are both 0", use);
  keys.tokens = keys.kv_len = 5;
  expect_refusal("keys->tokens is 5; it must be 0 when keys->kv_len is set", use);
  keys.kv_len = 0;
  keys.k = device_.cache.data;
  expect_refusal("keys->v is NULL", use);
  keys.rope_heads = 1;
  expect_refusal("keys->k_rope is NULL; it is required when keys->rope_heads is 1", use);
  keys.rope_heads = 2;
  expect_refusal("keys->rope_heads is 2; it must be 0, 1 or kv_heads", use);
}

TEST_F(Arguments, NullPointers) {
  EXPECT_REFUSAL("q is NULL", a.q = nullptr);
  EXPECT_REFUSAL("out is NULL", a.out = nullptr);
  EXPECT_REFUSAL("cache is NULL", a.cache = nullptr);
  EXPECT_REFUSAL("cache->data is NULL", c.data = nullptr);
  EXPECT_REFUSAL("kv_lens is NULL", a.kv_lens = nullptr);
  EXPECT_REFUSAL("page_table is NULL", a.page_table = nullptr);
  EXPECT_REFUSAL("workspace is NULL", a.workspace = nullptr);
  EXPECT_EQ(decode(nullptr), MLA_ERROR_INVALID_ARGUMENT);
  EXPECT_STREQ(mla_last_error(), "mla_decode: args is NULL; it is required");
  EXPECT_EQ(mla_decode(nullptr, &device_.args, nullptr), MLA_ERROR_INVALID_ARGUMENT);
  EXPECT_STREQ(mla_last_error(), "mla_decode: context is NULL; it is required");
  device_.args.plan = nullptr;
  EXPECT_EQ(mla_get_sched_meta(client_.context(), &device_.args, nullptr),
            MLA_ERROR_INVALID_ARGUMENT);
  EXPECT_STREQ(mla_last_error(), "mla_get_sched_meta: plan is NULL; it is required");
}

TEST_F(Arguments, Sizes) {
  EXPECT_REFUSAL("batch is -1; it must be 0 to", a.batch = -1);
  EXPECT_REFUSAL("heads is 0; it must be 1 to", a.heads = 0);
  EXPECT_REFUSAL("q_len is -2", a.q_len = -2);
  EXPECT_REFUSAL("q_len is 2147483647", a.q_len = INT32_MAX);
  EXPECT_REFUSAL("q_tokens is 5; without q_offsets", a.q_tokens = 5);
  EXPECT_REFUSAL("cache->kv_heads is 3; it must divide heads, which is 4", c.kv_heads = 3);
  EXPECT_REFUSAL("cache->d_qk is 0; it must be 1 to 1088", c.d_qk = 0);
  EXPECT_REFUSAL("cache->d_qk is 1089", c.d_qk = 1089);
  EXPECT_REFUSAL("cache->d_v is 512; it must be 1 to 128", c.d_qk = 128);
  EXPECT_REFUSAL("cache->d_rope is 576", c.d_rope = 576);
  EXPECT_REFUSAL("cache->d_rope is 0", (c.d_qk = 512, c.d_rope = 0, a.q_rope = a.q));
  EXPECT_REFUSAL("cache->page_size is 0", c.page_size = 0);
  EXPECT_REFUSAL("cache->num_pages is 0", c.num_pages = 0);
  EXPECT_REFUSAL("cache->num_pages is 4294967297", c.num_pages = (int64_t{1} << 32) + 1);
  EXPECT_REFUSAL("page_table_len is 0", a.page_table_len = 0);
}

TEST_F(Arguments, EnumsAndScale) {
  EXPECT_REFUSAL("cache->format is 0; it must be one of MLA_FORMAT_BF16 (1) to", c.format = 0);
  EXPECT_REFUSAL("cache->format is 18", c.format = 18);
  EXPECT_REFUSAL(
      "q_format is MLA_FORMAT_FP16; it must match cache->format, which is MLA_FORMAT_BF16",
      a.q_format = MLA_FORMAT_FP16);
  EXPECT_REFUSAL("mask is 9", a.mask = 9);
  EXPECT_REFUSAL("out_rounding is 3; it must be 0 to 2", a.out_rounding = 3);
  EXPECT_REFUSAL("softmax_scale is -1", a.softmax_scale = -1);
  EXPECT_REFUSAL("softmax_scale is nan", a.softmax_scale = NAN);
  EXPECT_REFUSAL("softmax_scale is inf", a.softmax_scale = INFINITY);
}

TEST_F(Arguments, FieldsThatContradictEachOther) {
  EXPECT_REFUSAL("q_len is 2; it must be 0 when q_offsets is set", a.q_offsets = a.kv_lens);
  EXPECT_REFUSAL("q_tokens is 0", (a.q_offsets = a.kv_lens, a.q_len = 0));
  EXPECT_REFUSAL("q_strides.request is 8",
                 (a.q_offsets = a.kv_lens, a.q_len = 0, a.q_tokens = 4, a.q_strides.request = 8));
  EXPECT_REFUSAL("page_table_stride is 2; it must be 0",
                 (a.page_offsets = a.kv_lens, a.page_table_stride = 2));
  EXPECT_REFUSAL("page_table_stride is 1; it must be 2 to", a.page_table_stride = 1);
}

TEST_F(Arguments, StridesAndAlignment) {
  EXPECT_REFUSAL("q_strides.head is -576", a.q_strides.head = -576);
  EXPECT_REFUSAL("cache->strides.page is 9223372036854775807", c.strides.page = INT64_MAX);
  EXPECT_REFUSAL("out_strides.head is 256; it must be at least 512", a.out_strides.head = 256);
  EXPECT_REFUSAL("lse_strides.token is 3; it must be at least 4", a.lse_strides.token = 3);
  EXPECT_REFUSAL("q is 0x", a.q = plus_bytes(a.q, 1));
  EXPECT_REFUSAL("lse is 0x", a.lse = plus_bytes(a.lse, 2));
  EXPECT_REFUSAL("kv_lens is 0x", a.kv_lens = plus_bytes(a.kv_lens, 2));
  EXPECT_REFUSAL("out is 0x", a.q = a.out);
}

TEST_F(Arguments, PlanAndWorkspace) {
  EXPECT_REFUSAL("workspace_bytes is ", --a.workspace_bytes);
  EXPECT_REFUSAL("plan_bytes is 0; this call needs ", a.plan_bytes = 0);
  EXPECT_REFUSAL("workspace is 0x", a.workspace = plus_bytes(a.workspace, 8));
  EXPECT_REFUSAL("plan is 0x", a.plan = plus_bytes(a.workspace, 16));
}

TEST_F(Arguments, ForcedKernels) {
  EXPECT_REFUSAL("kernel is \"fastest\"; it must be NULL or one of ", a.kernel = "fastest");
  for (const mla_kernel_info& kernel : client_.kernels()) {
    if (kernel.unavailable == nullptr || kernel.serves != MLA_OPERATOR_ATTENTION) continue;
    expect_refusal(
        std::string("kernel is \"") + kernel.name + "\", which declines: " + kernel.unavailable,
        [&](mla_attention_args& a, mla_cache&) { a.kernel = kernel.name; }, MLA_ERROR_UNSUPPORTED);
  }
}

TEST_F(Arguments, Formats) {
  EXPECT_REFUSAL(
      "q_format is 4; it must be 0, MLA_FORMAT_BF16, MLA_FORMAT_FP16, MLA_FORMAT_E4M3 or "
      "MLA_FORMAT_FP32",
      a.q_format = MLA_FORMAT_E5M2);
  EXPECT_REFUSAL("out_format is 3", a.out_format = MLA_FORMAT_E4M3);
  EXPECT_REFUSAL("out_format is MLA_FORMAT_FP16; it must match cache->format",
                 a.out_format = MLA_FORMAT_FP16);
  EXPECT_REFUSAL("q_encoding is 1; it must be 0 with MLA_FORMAT_BF16",
                 a.q_encoding = MLA_ENCODING_FNUZ);
  EXPECT_REFUSAL("q_scale is 0x", a.q_scale = a.lse);
  EXPECT_REFUSAL("cache->encoding is 2", c.encoding = 2);
  EXPECT_REFUSAL("cache->encoding is 1; it must be 0 with MLA_FORMAT_E5M2",
                 (c.format = MLA_FORMAT_E5M2, c.encoding = MLA_ENCODING_FNUZ));
  EXPECT_REFUSAL("cache->scale is 0x", (c.format = MLA_FORMAT_FP8_656, c.scale = a.lse));
  EXPECT_REFUSAL("cache->rope is 0x", (c.format = MLA_FORMAT_FP8_656, c.rope = c.data));
  EXPECT_REFUSAL("cache->d_qk is 576; it must be 0 or 512 with MLA_FORMAT_FP4_288",
                 c.format = MLA_FORMAT_FP4_288);
  EXPECT_REFUSAL("cache->strides.token is 658; it must be a multiple of 4",
                 (c.format = MLA_FORMAT_FP8_656, c.strides.token = 658));
  EXPECT_REFUSAL("cache->strides.token is 576; it must be 0 or 584",
                 (c.format = MLA_FORMAT_FP8_584, c.d_qk = 0, c.strides.token = 576));
  EXPECT_REFUSAL("cache->kv_heads is 2; it must be 0 or 1",
                 (c.format = MLA_FORMAT_FP8_584, c.d_qk = 0, c.kv_heads = 2));
}

TEST_F(Arguments, Selections) {
  using Edit = void (*)(mla_attention_args&, harness::Call&);
  const auto expect = [&](const std::string& message, Edit edit) {
    harness::Call call;
    expect_refusal(message, [&](mla_attention_args& a, mla_cache& c) {
      call.selection.topk = 1;
      call.selection.indices = a.page_table;
      call.second_selection = call.selection;
      call.second_cache = c;
      call.second.cache = &call.second_cache;
      call.second.selection = &call.second_selection;
      a.selection = &call.selection;
      a.second = &call.second;
      edit(a, call);
    });
  };
  expect("selection->topk is 0; it must be 1 to",
         [](auto&, auto& call) { call.selection.topk = 0; });
  expect("selection->indices is NULL", [](auto&, auto& call) { call.selection.indices = nullptr; });
  expect("selection->kind is 2", [](auto&, auto& call) { call.selection.kind = 2; });
  expect("selection->strides.head is 1",
         [](auto&, auto& call) { call.selection.strides.head = 1; });
  expect("selection->strides.token is -1",
         [](auto&, auto& call) { call.selection.strides.token = -1; });
  expect("mask is 1; it must be 0 when selection->kind",
         [](auto& a, auto&) { a.mask = MLA_MASK_CAUSAL; });
  expect("selection is NULL; when second is set, it is required unless mask is a window",
         [](auto& a, auto&) { a.selection = nullptr; });
  expect("second->selection is NULL", [](auto&, auto& call) { call.second.selection = nullptr; });
  expect("second->ratio is 4; it must be 0 with a selection",
         [](auto&, auto& call) { call.second.ratio = 4; });
  expect("second->page_table_len is 0", [](auto& a, auto& call) {
    a.selection = call.second.selection = nullptr;
    a.mask = MLA_MASK_WINDOW;
  });
  expect("second->cache->data is NULL",
         [](auto&, auto& call) { call.second_cache.data = nullptr; });
  expect("second->cache->d_qk is 512; it must match cache->d_qk",
         [](auto&, auto& call) { call.second_cache.d_qk = 512; });
  expect("second->cache->format is MLA_FORMAT_FP16; it must match",
         [](auto&, auto& call) { call.second_cache.format = MLA_FORMAT_FP16; });
  expect("second->page_table_len is 0",
         [](auto&, auto& call) { call.second_selection.kind = MLA_INDEX_POSITION; });
}

TEST_F(Arguments, Fp16FollowsTheBuildOption) {
  device_.cache.format = MLA_FORMAT_FP16;
  mla_call_info info = MLA_CALL_INFO_INIT;
  EXPECT_EQ(mla_decode_query(client_.context(), &device_.args, &info),
            MLA_FP16 ? MLA_OK : MLA_ERROR_UNSUPPORTED);
}

TEST_F(Arguments, StructSizes) {
  EXPECT_REFUSAL("args->struct_size is 0", a.struct_size = 0);
  EXPECT_REFUSAL("args->struct_size is 100", a.struct_size = 100);
  EXPECT_REFUSAL("cache->struct_size is 1048576", c.struct_size = 1 << 20);
}

TEST_F(Arguments, AShorterStructWorks) {
  device_.args.kernel = "past the end of the struct";
  device_.args.struct_size = offsetof(mla_attention_args, kernel);
  device_.cache.rope = &host_;
  device_.cache.struct_size = offsetof(mla_cache, rope);
  expect_decodes(&device_.args);
}

TEST_F(Arguments, ALongerStructWorksUnlessItAsksForMore) {
  struct {
    mla_attention_args known;
    int64_t added;
  } longer{device_.args, 1};
  longer.known.struct_size = sizeof longer;
  EXPECT_EQ(decode(&longer), MLA_ERROR_UNSUPPORTED);
  longer.added = 0;
  expect_decodes(&longer);
}

TEST_F(Arguments, AnEmptyBatchNeedsNoBuffers) {
  host_.args.batch = 0;
  host_.args.cache = &host_.cache;
  EXPECT_EQ(mla_get_sched_meta(client_.context(), &host_.args, nullptr), MLA_OK)
      << mla_last_error();
  EXPECT_EQ(decode(&host_.args), MLA_OK) << mla_last_error();
}

TEST_F(Arguments, AWorkspaceServesAnyBatchAndFewerQueries) {
  mla_attention_args args = host_.args;  // with no device pointers
  args.cache = &host_.cache;
  uint64_t previous = 0;
  for (args.q_len = 1; args.q_len <= 300; ++args.q_len) {
    args.batch = 1;
    const uint64_t bytes = query(args).workspace_bytes;
    EXPECT_GE(bytes, previous) << args.q_len;
    args.batch = 100000;
    EXPECT_EQ(query(args).workspace_bytes, bytes);
    previous = bytes;
  }
}

TEST_F(Arguments, AQueryNamesTheKernelAndThoseThatDeclined) {
  device_.cache.d_qk = 320;
  device_.cache.d_v = 256;
  const mla_call_info info = query(device_.args);
  const std::string declined = info.declined;
  for (const mla_kernel_info& kernel : client_.kernels()) {
    if (kernel.backend != client_.device().backend) continue;
    const bool chosen = std::strcmp(kernel.name, info.kernel) == 0;
    EXPECT_EQ(declined.find(std::string(kernel.name) + ": ") == std::string::npos, chosen)
        << declined;
    if (chosen) return;
  }
  FAIL() << info.kernel << " is not a kernel of this back end";
}

}  // namespace
}  // namespace mla::test
