// mla_prefill_backward.
#include <cmath>

#include "src/harness/replay.hpp"
#include "tests/backward_tester.hpp"
#include "tests/values.hpp"

namespace mla::test {
namespace {

using harness::PrefillGradients;

class BackwardTest : public OperatorTest<harness::PrefillBackwardCall> {
 protected:
  // Makes the call take this test's kernel, or if that declines it, the one that it takes by
  // default.
  void choose_kernel(PrefillGradients& gradients, const DeviceCase& forward) const {
    gradients.args.forward = &forward.args;
    gradients.args.kernel = kernel();
    mla_call_info info = MLA_CALL_INFO_INIT;
    if (gradients.query(client(), info) == MLA_ERROR_UNSUPPORTED) gradients.args.kernel = nullptr;
  }

  void check_gradients(RandomCase& host, PrefillGradients& gradients,
                       uint32_t expected_faults = 0) const {
    const DeviceCase forward(client(), host);
    choose_kernel(gradients, forward);
    forward.attend();
    EXPECT_EQ(client().take_faults(), expected_faults);
    run_backward(client(), gradients, forward.args);
    EXPECT_EQ(client().take_faults(), expected_faults);
    expect_right_gradients(gradients, host.bind_host());
  }

  void check_gradients(Shape shape, int sampling = 1) const {
    shape.prefill = true;
    RandomCase host(shape);
    PrefillGradients gradients(host, shape.layout, true, sampling);
    check_gradients(host, gradients);
  }

  bool has_fp16() const {
    RandomCase probe({.kv_lens = {1}, .format = MLA_FORMAT_FP16});
    mla_call_info info = MLA_CALL_INFO_INIT;
    return probe.query(client(), probe.bind_host(), info) == MLA_OK;
  }

  bool is_gpu() const { return GetParam().backend != MLA_BACKEND_CPU && !is_simulated(); }
};

Shape prompts(Shape shape, int d_qk = 64, int d_v = 64) {
  shape = expanded(shape);
  shape.d_qk = d_qk;
  shape.d_v = d_v;
  return shape;
}

INSTANTIATE_TEST_SUITE_P(Table, BackwardTest,
                         testing::ValuesIn(kernels_of(MLA_OPERATOR_PREFILL_BACKWARD)), name_of);

TEST_P(BackwardTest, EveryWidth) {
  for (const auto& [d_qk, d_v] : {std::pair{192, 128}, {128, 128}, {64, 64}, {256, 256}, {13, 77}})
    check_gradients(
        prompts({.kv_lens = {70, 5}, .q_lens = {20, 5}, .heads = 2, .kv_heads = 2, .causal = true},
                d_qk, d_v));
}

TEST_P(BackwardTest, TheKernelTakesEveryUsualWidth) {
  const bool is_sparse = std::string_view(kernel()) == "hopper_sparse_backward";
  for (const auto& [d_qk, d_v] :
       {std::pair{192, 128}, {128, 128}, {64, 64}, {256, 256}, {96, 64}}) {
    RandomCase host(
        is_sparse
            ? Shape{.kv_lens = {9}, .d_qk = 3 * d_qk / 2, .d_v = d_v, .prefill = true, .topk = 4}
            : prompts({.kv_lens = {9}, .q_len = 9, .heads = 2, .causal = true}, d_qk, d_v));
    const DeviceCase forward(client(), host);
    PrefillGradients gradients(host, Layout::kPacked, false);
    gradients.args.forward = &forward.args;
    gradients.args.kernel = kernel();
    EXPECT_STREQ(gradients.needs(client()).kernel, kernel());
  }
}

// Each has several work items, and more tiles than a pipeline has stages.
TEST_P(BackwardTest, RandomPrompts) {
  const int count = is_gpu() ? 80 : 3;
  const int longest = is_gpu() ? 600 : 90;
  std::mt19937 random(1);
  const auto upto = [&](int most) { return static_cast<int>(random() % (most + 1)); };
  for (int index = 0; index < count; ++index) {
    SCOPED_TRACE(index);
    constexpr std::pair<int, int> kWidths[] = {
        {64, 64}, {128, 128}, {192, 128}, {256, 256}, {104, 40}};
    const auto [d_qk, d_v] = kWidths[index % std::size(kWidths)];
    Shape shape = prompts({.kv_lens = {1 + upto(longest), upto(longest / 3)},
                           .q_lens = {1 + upto(longest), upto(longest / 3)},
                           .heads = 2,
                           .kv_heads = 1 + upto(1),
                           .format = upto(2) == 0 && has_fp16() ? MLA_FORMAT_FP16 : MLA_FORMAT_BF16,
                           .layout = upto(1) == 0 ? Layout::kPacked : Layout::kPadded,
                           .sinks = upto(2) == 0,
                           .mask = std::array{MLA_MASK_NONE, MLA_MASK_CAUSAL,
                                              MLA_MASK_CAUSAL_TOP_LEFT, MLA_MASK_WINDOW}[upto(3)]},
                          d_qk, d_v);
    shape.keys = upto(1) == 0 ? Keys::kByRequest : Keys::kByOffsets;
    shape.lead = upto(1) * 5;
    shape.split_q = shape.split_cache = d_qk > d_v && upto(1) == 0;
    if (shape.mask == MLA_MASK_WINDOW)
      std::tie(shape.window_left, shape.window_right) = std::pair{upto(200), upto(70)};
    if (d_qk <= 128 && upto(2) == 0) {
      shape.block_list = 1 + upto(4);
      shape.block_sizes = shape.list_lengths = upto(1) == 0;
    }
    check_gradients(shape, is_gpu() ? 7 : 1);
    shape.fast_backward = true;
    if (is_gpu()) check_gradients(shape, 7);
  }
}

// Without loss scaling, dS lies far below the range of fp16. The second width takes two passes.
TEST_P(BackwardTest, Fp16WithSmallGradients) {
  if (!has_fp16()) GTEST_SKIP() << "the build has no fp16";
  for (const int width : {64, 256}) {
    RandomCase host(prompts({.kv_lens = {90}, .q_len = 30, .heads = 1, .format = MLA_FORMAT_FP16},
                            width, width));
    // The other factor of each gradient is large, so that the results are normal numbers.
    host.args.softmax_scale = 0x1p-22F;
    const auto scale = [](double factor, size_t first, size_t count) {
      return [=](std::span<double> row, int) {
        for (double& value : row.subspan(first, count)) value *= factor;
      };
    };
    edit_queries(host, 0, scale(0x1p9, 0, width));
    edit_keys(host, 0, scale(0x1p10, 0, width));
    PrefillGradients gradients(host, Layout::kPacked, false);
    check_gradients(host, gradients);
  }
}

TEST_P(BackwardTest, FastBackwardOfRandomInputs) {
  check_gradients(prompts({.kv_lens = {is_gpu() ? 500 : 70, 9},
                           .q_lens = {is_gpu() ? 300 : 40, 12},
                           .heads = 2,
                           .causal = true,
                           .sinks = true,
                           .fast_backward = true},
                          192, 128));
}

// Each block takes many work items, so its pipeline is reused between them.
TEST_P(BackwardTest, FastBackwardOfMoreWorkItemsThanBlocks) {
  if (!is_gpu()) GTEST_SKIP() << "for the persistent blocks of real GPUs";
  for (const auto& [d_qk, d_v] : {std::pair{192, 128}, {128, 128}, {64, 64}}) {
    check_gradients(prompts({.kv_lens = {700, 130, 300, 64},
                             .q_lens = {700, 1, 0, 200},
                             .heads = 64,
                             .kv_heads = 64,
                             .mask = MLA_MASK_CAUSAL_TOP_LEFT,
                             .fast_backward = true},
                            d_qk, d_v),
                    101);
  }
}

TEST_P(BackwardTest, RaggedGroupedHeadsWithSinks) {
  for (const Keys keys : {Keys::kByRequest, Keys::kByOffsets, Keys::kByStarts})
    check_gradients(prompts({.kv_lens = {40, 0, 9, 3},
                             .q_lens = {23, 2, 0, 7},
                             .heads = 6,
                             .kv_heads = 2,
                             .causal = true,
                             .sinks = true,
                             .keys = keys}));
}

TEST_P(BackwardTest, EveryMask) {
  const Shape base = prompts({.kv_lens = {100}, .q_len = 40, .heads = 1});
  for (const mla_mask mask :
       {MLA_MASK_CAUSAL_TOP_LEFT, MLA_MASK_WINDOW, MLA_MASK_WINDOW_TOP_LEFT}) {
    Shape shape = base;
    shape.mask = mask;
    if (mask >= MLA_MASK_WINDOW) std::tie(shape.window_left, shape.window_right) = std::pair{17, 2};
    check_gradients(shape);
  }
  check_gradients(prompts({.kv_lens = {100}, .q_len = 40, .heads = 1, .tree = true}));
  check_gradients(prompts({.kv_lens = {100},
                           .q_len = 40,
                           .heads = 1,
                           .causal = true,
                           .ranks = 3,
                           .rank = 1,
                           .run = 4}));
  check_gradients(prompts(
      {.kv_lens = {100}, .q_len = 40, .heads = 1, .bias = {MLA_FORMAT_FP32}, .softcap = 3}));
}

TEST_P(BackwardTest, LayoutsAndRopeApart) {
  for (const Layout layout : {Layout::kPadded, Layout::kHeadMajor, Layout::kMisaligned})
    check_gradients(prompts({.kv_lens = {20, 33},
                             .q_len = 9,
                             .heads = 2,
                             .kv_heads = 2,
                             .split_q = true,
                             .split_cache = true,
                             .layout = layout,
                             .shared_rope = true},
                            96, 64));
}

TEST_P(BackwardTest, BlockLists) {
  check_gradients(prompts({.kv_lens = {200, 70},
                           .q_lens = {70, 3},
                           .heads = 2,
                           .causal = true,
                           .holes = 0.2,
                           .list_lengths = true,
                           .block_list = 2,
                           .block_sizes = true}));
}

TEST_P(BackwardTest, SparseWithHolesAndRepeats) {
  for (const int d_qk : {576, 512}) {
    RandomCase host({.kv_lens = {90},
                     .q_len = 3,
                     .heads = 20,
                     .d_qk = d_qk,
                     .prefill = true,
                     .topk = 40,
                     .holes = 0.2,
                     .sinks = true});
    std::ranges::fill(host.list(0, 1).first(9), host.slot_of(0, 5));
    PrefillGradients gradients(host, Layout::kPacked, false);
    check_gradients(host, gradients);
  }
}

// The lists fill several tiles, none or part of one, and the heads fill a block or do not.
TEST_P(BackwardTest, SparseListsOfEveryKind) {
  const int keys = is_gpu() ? 700 : 80;
  const Shape lists{
      .kv_lens = {keys, 0, 30}, .q_lens = {3, 1, 2}, .heads = is_gpu() ? 136 : 3, .topk = keys / 2};
  std::vector shapes(3, lists);
  shapes[0].list_lengths = shapes[0].sinks = true;
  shapes[1].positions = shapes[1].causal = true;
  shapes[1].heads = 6;
  shapes[1].kv_heads = 2;
  shapes[1].layout = Layout::kPadded;
  shapes[1].d_qk = 200;
  shapes[1].d_v = 72;
  shapes[2].q_lens = {};
  shapes[2].q_len = is_gpu() ? 100 : 2;  // more work items than blocks
  shapes[2].heads = 2;
  shapes[2].d_qk = shapes[2].d_v = 64;
  for (Shape& shape : shapes) {
    check_gradients(shape);
    shape.fast_backward = true;
    if (is_gpu()) check_gradients(shape);
  }
}

TEST_P(BackwardTest, KeysWiderThan576AreRefused) {
  RandomCase host({.kv_lens = {9}, .d_qk = 1088, .d_v = 1024, .prefill = true});
  const DeviceCase forward(client(), host);
  PrefillGradients gradients(host, Layout::kPacked, false);
  gradients.args.forward = &forward.args;
  mla_call_info info = MLA_CALL_INFO_INIT;
  EXPECT_EQ(gradients.query(client(), info), MLA_ERROR_UNSUPPORTED);
  EXPECT_TRUE(std::string_view(mla_last_error()).find("576/512") != std::string_view::npos)
      << mla_last_error();
}

TEST_P(BackwardTest, DenseOverACache) {
  check_gradients({.kv_lens = {30, 21},
                   .q_len = 2,
                   .heads = 8,
                   .page_size = 7,
                   .causal = true,
                   .groups = {{2, 14}}});
}

// Here a sum of P * dP that came from the rounded output would leave no digit of d_q.
TEST_P(BackwardTest, ALeadingKeyAndValuesThatShareAMean) {
  for (const auto& [lead, is_fast] : {std::pair{8.0, false}, {14.0, false}, {14.0, true}}) {
    RandomCase host(prompts({.kv_lens = {200}, .q_len = 16, .heads = 1, .fast_backward = is_fast}));
    edit_queries(host, 0, [](std::span<double> q, int) { q[0] = 8; });
    edit_keys(host, 0, [&](std::span<double> row, int position) {
      row[0] = position == 0 ? lead : 0;
      row[1] = 100;
      for (double& value : row.subspan(64)) value += 20;
    });
    PrefillGradients gradients(host, Layout::kPacked, false);
    check_gradients(host, gradients);
  }
}

// The same in a cache, whose values are its keys' first columns.
TEST_P(BackwardTest, ALeadingKeyInAListOfKeysThatShareAMean) {
  for (const auto& [lead, is_fast] : {std::pair{8.0, false}, {14.0, false}, {14.0, true}}) {
    RandomCase host({.kv_lens = {200},
                     .heads = 8,
                     .d_qk = 64,
                     .d_v = 32,
                     .prefill = true,
                     .topk = 200,
                     .fast_backward = is_fast});
    edit_queries(host, 0, [](std::span<double> q, int) { q[63] = 8; });
    edit_keys(host, 0, [&](std::span<double> row, int position) {
      row[63] = position == 0 ? lead : 0;
      row[62] = 100;
      for (double& value : row.first(32)) value += 20;
    });
    PrefillGradients gradients(host, Layout::kPacked, false);
    check_gradients(host, gradients);
  }
}

// Each cause of cancelling gradients grows in steps, from harmless to far beyond what the fast
// passes can take. A greater lead would leave d_q below the normal numbers of fp16. The dense calls
// have more rows than the audit samples.
TEST_P(BackwardTest, FastBackwardHoldsTheLimitAsGradientsCancel) {
  if (!is_gpu()) GTEST_SKIP() << "only GPUs have fast passes";
  constexpr int kWidth = 64;
  const Shape dense = prompts({.kv_lens = {200}, .q_len = 200, .heads = 48, .causal = true});
  Shape with_sinks = dense;
  with_sinks.sinks = true;
  Shape two_passes = dense;
  two_passes.format = has_fp16() ? MLA_FORMAT_FP16 : MLA_FORMAT_BF16;
  const Shape sparse{
      .kv_lens = {200}, .q_len = 20, .heads = 8, .d_qk = kWidth, .d_v = kWidth / 2, .topk = 200};
  enum Cause { kLeadingKey, kKeyMean, kValueMean };
  for (Shape shape : {dense, with_sinks, two_passes, sparse}) {
    shape.prefill = shape.fast_backward = true;
    for (const Cause cause : {kLeadingKey, kKeyMean, kValueMean}) {
      for (const double size : {1.0, 1.5, 2.5, 4.0, 6.0}) {
        SCOPED_TRACE(testing::Message() << "cause " << cause << ", size " << size);
        RandomCase host(shape);
        if (cause == kLeadingKey)
          edit_queries(host, 0, [](std::span<double> q, int) { q[kWidth - 1] = 8; });
        edit_keys(host, 0, [&](std::span<double> row, int position) {
          if (cause == kLeadingKey) {
            row[kWidth - 1] = position == 0 ? 1.5 * size : 0;
            return;
          }
          const size_t first_value = shape.topk > 0 ? 0 : kWidth;
          for (double& value :
               row.subspan(cause == kKeyMean ? kWidth / 2 : first_value, kWidth / 2))
            value += size;
        });
        PrefillGradients gradients(host, Layout::kPacked, false, shape.topk > 0 ? 1 : 5);
        check_gradients(host, gradients);
      }
    }
  }
}

TEST_P(BackwardTest, RequestsDoNotAffectEachOther) {
  RandomCase host(prompts({.kv_lens = {40, 50}, .q_lens = {19, 30}, .heads = 1}));
  PrefillGradients gradients(host, Layout::kPacked, false);
  check_gradients(host, gradients);
  const auto second_request = [&] {
    const std::span d_k = gradients.view<uint16_t>(gradients.args.d_k).subspan(size_t{40} * 64);
    return std::vector(d_k.begin(), d_k.end());
  };
  const std::vector before = second_request();
  const DeviceCase forward(client(), host);
  forward.attend();
  for (const double value : {1e30, double{INFINITY}, double{NAN}}) {
    gradients.view<uint16_t>(gradients.args.d_out)[0] = reference::bits_of(MLA_FORMAT_BF16, value);
    run_backward(client(), gradients, forward.args);
    EXPECT_EQ(second_request(), before) << value;
    const uint16_t first = gradients.view<uint16_t>(gradients.args.d_k)[0];
    EXPECT_EQ(std::isfinite(reference::value_of(MLA_FORMAT_BF16, first)), std::isfinite(value));
  }
}

// The first query sees only the first key, and only the last query sees the last key.
TEST_P(BackwardTest, ANanReachesNoQueryOrKeyThatAMaskHidesItFrom) {
  constexpr int kTokens = 70;
  constexpr size_t kWidth = 64;
  const RandomCase clean(
      prompts({.kv_lens = {kTokens}, .q_len = kTokens, .heads = 1, .causal = true}));
  const auto differentiate = [&](RandomCase host) {
    PrefillGradients gradients(host, Layout::kPacked, false);
    const DeviceCase forward(client(), host);
    choose_kernel(gradients, forward);
    forward.attend();
    run_backward(client(), gradients, forward.args);
    const auto inner_rows = [&](void*& array) {
      const std::span rows =
          gradients.view<uint16_t>(array).subspan(kWidth, (kTokens - 2) * kWidth);
      std::vector<double> values;
      for (const uint16_t bits : rows) values.push_back(reference::value_of(MLA_FORMAT_BF16, bits));
      return values;
    };
    return std::array{inner_rows(gradients.args.d_q), inner_rows(gradients.args.d_k),
                      inner_rows(gradients.args.d_v)};
  };
  const auto expect_near = [](const std::vector<double>& got, const std::vector<double>& expected) {
    EXPECT_LE(harness::relative_error(got, expected, expected), 1e-3);
  };
  const std::array expected = differentiate(clean);

  RandomCase bad_key = clean;
  edit_keys(bad_key, 0, [](std::span<double> row, int position) {
    if (position == kTokens - 1) std::ranges::fill(row, NAN);
  });
  expect_near(differentiate(bad_key)[0], expected[0]);

  RandomCase bad_query = clean;
  bad_query.query_row(0, 0, 0)[3] = reference::bits_of(MLA_FORMAT_BF16, NAN);
  const std::array got = differentiate(bad_query);
  for (size_t array = 0; array < got.size(); ++array) expect_near(got[array], expected[array]);
}

TEST_P(BackwardTest, TheSameBitsOnAnyThreadsAndInAGraph) {
  RandomCase host(prompts({.kv_lens = {60}, .q_len = is_simulated() ? 40 : 900, .heads = 2}));
  PrefillGradients gradients(host, Layout::kPacked, true);
  check_gradients(host, gradients);
  const harness::Client other(client().device().backend, 0, 5);
  const DeviceCase forward(other, host);
  forward.attend();
  gradients.args.forward = &forward.args;
  Device device(other, gradients);
  const auto replay = harness::record(other, [&] { device.run(); });
  replay();
  replay();
  EXPECT_TRUE(device.holds(gradients));
}

// Their sums take two chunks of heads.
TEST_P(BackwardTest, ManyKeys) {
  if (is_simulated()) GTEST_SKIP() << "too slow in the simulator";
  check_gradients(prompts({.kv_lens = {33000},
                           .q_len = 1,
                           .heads = 2,
                           .kv_heads = 2,
                           .mask = MLA_MASK_WINDOW,
                           .window_left = 300},
                          256, 256));
}

TEST_P(BackwardTest, BadOffsetsLeaveOutTheirRequests) {
  RandomCase host(
      prompts({.kv_lens = {20, 30, 9, 25}, .q_lens = {5, 6, 7, 8}, .heads = 2, .sinks = true}));
  host.view<int32_t>(Array::kQOffsets)[2] = -4;
  PrefillGradients gradients(host, Layout::kPacked, true);
  check_gradients(host, gradients, MLA_FAULT_Q_OFFSETS);
}

TEST_P(BackwardTest, BadArguments) {
  RandomCase host(prompts({.kv_lens = {20}, .q_len = 4, .heads = 2}));
  DeviceCase forward(client(), host);
  PrefillGradients gradients(host, Layout::kPacked, false);
  gradients.args.forward = &forward.args;
  EXPECT_REFUSED(gradients, "mla_prefill_backward: forward is NULL", call.args.forward = nullptr);
  EXPECT_REFUSED(gradients, "d_out is NULL", call.args.d_out = nullptr);
  EXPECT_REFUSED(gradients, "d_v is NULL", call.args.d_v = nullptr);
  EXPECT_REFUSED(gradients, "the same as d_k", call.args.d_v = call.args.d_k);
  EXPECT_REFUSED(gradients, "d_k_strides.token is 8", call.args.d_k_strides.token = 8);
  EXPECT_REFUSED(gradients, "when forward->sinks is",
                 call.args.d_sinks = static_cast<float*>(call.args.d_q));
  EXPECT_REFUSED(gradients, "(see mla_prefill_backward_query)",
                 call.resize_workspace(call.workspace.size() - 1));
  forward.args.lse = nullptr;
  EXPECT_REFUSED(gradients, "forward->lse is NULL", call.args.reserved = 0);

  RandomCase quantized({.kv_lens = {9}, .format = MLA_FORMAT_FP8_656, .prefill = true});
  const mla_attention_args args = quantized.bind_host();
  gradients.args.forward = &args;
  mla_call_info info = MLA_CALL_INFO_INIT;
  EXPECT_EQ(gradients.query(client(), info), MLA_ERROR_UNSUPPORTED);
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "a cache is FP8_656", mla_last_error());
}

}  // namespace
}  // namespace mla::test
