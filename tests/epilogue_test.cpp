// mla_prefill_and_prepare, on each back end.
#include "tests/prepare_tester.hpp"

namespace mla::test {
namespace {

using harness::Scales;

class EpilogueTest : public OperatorTest<harness::PrepareCall, BackEndTest> {
 protected:
  bool is_real_gpu() const { return GetParam() && !is_simulated(client()); }

  // A call as V4's. On a real GPU it has more work items than blocks.
  Shape sparse_prefill(int heads, int topk) const {
    return {.kv_lens = {300, 200},
            .q_len = is_real_gpu() ? 150 : 1,
            .heads = is_real_gpu() ? heads : 2,
            .d_qk = 512,
            .prefill = true,
            .topk = is_real_gpu() ? topk : 8,
            .holes = 0.1,
            .list_lengths = true,
            .sinks = true,
            .max_logits = true};
  }

  static PrepareShape epilogue_of(const Shape& shape, TransformShape transform) {
    transform.heads = shape.heads;
    transform.turn = MLA_TURN_LAST;
    PrepareShape epilogue{.q_lens = {}, .first_positions = {7, 100}, .transforms = {transform}};
    for (size_t request = 0; request < shape.kv_lens.size(); ++request)
      epilogue.q_lens.push_back(shape.queries_of(request));
    return epilogue;
  }

  // Checks the attention by itself, and then the epilogue against the transform of that output.
  // Returns whether the attention kernel applied the epilogue, which leaves `out` unwritten.
  bool check(const Shape& shape, PrepareCase& epilogue, uint32_t expected_faults = 0) const {
    constexpr int kCheckedRows = 200;
    RandomCase host(shape);
    if (!shape.q_lens.empty()) host.args.q_tokens = epilogue.args.tokens;
    const DeviceCase attention(client(), host);
    attention.poison_results();
    attention.attend();
    attention.download_results(host);
    const std::vector<std::byte> out = host.bytes(Array::kOut);
    expect_accurate(host, kCheckedRows);
    const std::span values = epilogue.view<std::byte>(epilogue.transforms[0].values);
    std::copy_n(out.begin(), values.size(), values.begin());

    attention.poison_results();
    const Device device(client(), epilogue);
    harness::check(device.call_after(client(), attention.args));
    EXPECT_EQ(client().take_faults(), expected_faults);
    device.download_results(epilogue);
    harness::Accuracy accuracy = epilogue.measure();
    // A list of several tiles may be split in the first call and whole in the second.
    if (shape.topk + shape.second.topk > 64)
      accuracy.out_limit = harness::output_limit(MLA_FORMAT_BF16);
    EXPECT_TRUE(accuracy.passed()) << accuracy.describe();

    attention.download_results(host);
    const bool is_fused = host.bytes(Array::kOut) == harness::poison(out.size());
    host.bytes(Array::kOut) = out;
    expect_accurate(host, kCheckedRows);  // of the second call's LSE and max logits
    return is_fused;
  }

  bool has_hopper() const {
    return std::ranges::any_of(usable_kernels(client(), MLA_OPERATOR_ATTENTION),
                               [](std::string_view name) { return name == "hopper_wgmma"; });
  }
};

INSTANTIATE_TEST_SUITE_P(BackEnds, EpilogueTest, testing::Bool(), back_end_name);

TEST_P(EpilogueTest, EveryGroupSizeAndKindOfScale) {
  const std::vector<TransformShape> transforms{
      {.inverse = true, .group_size = 128},
      {.amax_floor = 3, .group_size = 64, .scales = Scales::kTokensAdjacent},
      {.inverse = true,
       .group_size = 32,
       .scale_format = MLA_FORMAT_E8M0,
       .scales = Scales::kTokensAdjacent},
      {.group_size = 128, .scale_format = MLA_FORMAT_E8M0}};
  for (int index = 0; TransformShape transform : transforms) {
    SCOPED_TRACE(index);
    transform.out_format = MLA_FORMAT_E4M3;
    const Shape shape = sparse_prefill(std::array{64, 128, 40, 24}[index++], 60);
    PrepareCase epilogue(epilogue_of(shape, transform));
    EXPECT_EQ(check(shape, epilogue), has_hopper());
  }
}

TEST_P(EpilogueTest, RaggedRequestsWithLongListsAndASecondCache) {
  Shape shape = sparse_prefill(64, 200);
  shape.q_lens = {shape.q_len + 97, 2};
  if (!is_real_gpu()) shape.q_lens[0] = 1;
  shape.second = {.format = MLA_FORMAT_BF16, .topk = is_real_gpu() ? 70 : 4};
  PrepareCase epilogue(epilogue_of(shape, {.inverse = true, .out_format = MLA_FORMAT_E4M3}));
  EXPECT_EQ(check(shape, epilogue), has_hopper());
}

TEST_P(EpilogueTest, OtherTransformsFollowTheAttention) {
  const Shape shape = sparse_prefill(64, 60);
  for (const TransformShape& transform :
       {TransformShape{.pairing = MLA_ROPE_HALVES, .out_format = MLA_FORMAT_E4M3},
        {.norm = MLA_NORM_RMS, .out_format = MLA_FORMAT_E4M3},
        {.out_format = MLA_FORMAT_E4M3, .group_size = 16},
        {.out_format = MLA_FORMAT_FP32}}) {
    PrepareCase epilogue(epilogue_of(shape, transform));
    EXPECT_FALSE(check(shape, epilogue));
  }
}

TEST_P(EpilogueTest, ABadPositionGivesZerosToItsTokenAlone) {
  const Shape shape = sparse_prefill(64, 60);
  PrepareShape wide = epilogue_of(shape, {.inverse = true, .out_format = MLA_FORMAT_E4M3});
  wide.has_64_bit_indices = true;
  for (const int64_t bad : {int64_t{-1}, int64_t{1} << 32}) {
    PrepareCase epilogue(wide);
    writable(epilogue.args.positions_64)[1] = bad;
    EXPECT_EQ(check(shape, epilogue, MLA_FAULT_POSITION), has_hopper());
  }
}

TEST_P(EpilogueTest, BadArgumentsWriteNothing) {
  const Shape shape = sparse_prefill(64, 60);
  RandomCase host(shape);
  const DeviceCase attention(client(), host);
  attention.poison_results();
  const PrepareCase epilogue(epilogue_of(shape, {.out_format = MLA_FORMAT_E4M3}));
  Device device(client(), epilogue);
  const auto expect_message = [](mla_status status, const char* message) {
    EXPECT_EQ(status, MLA_ERROR_INVALID_ARGUMENT);
    EXPECT_PRED_FORMAT2(testing::IsSubstring, message, mla_last_error());
  };
  const mla_transform* other_values = device.transforms.data();
  device.args.transforms = &other_values;
  expect_message(
      mla_prefill_and_prepare(client().context(), &attention.args, &device.args, client().stream()),
      "it must be the attention's out");
  expect_message(
      mla_prefill_and_prepare(client().context(), &attention.args, nullptr, client().stream()),
      "epilogue is NULL");
  device.args.d_rope = 3;
  expect_message(device.call_after(client(), attention.args), "d_rope is 3");
  device.args.count = 2;
  expect_message(device.call_after(client(), attention.args), "count is 2");
  EXPECT_TRUE(device.holds(epilogue));
  EXPECT_TRUE(attention.buffer(Array::kOut).holds(harness::poison(host.bytes(Array::kOut).size())));
}

}  // namespace
}  // namespace mla::test
