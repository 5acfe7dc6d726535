// Dispatch is an allow-list.
#include "kernels/common/features.hpp"
#include "tests/tester.hpp"

namespace mla::test {
namespace {

TEST(Dispatch, AKernelLacksWhateverItHasNotNamed) {
  constexpr Features kSupported{Feature::kDecode, Feature::kSinks};
  EXPECT_EQ(Features{Feature::kSinks}.first_outside(kSupported), Feature::kCount);
  for (int index = 0; index < static_cast<int>(Feature::kCount); ++index) {
    const auto feature = static_cast<Feature>(index);
    if (feature == Feature::kDecode || feature == Feature::kSinks) continue;
    EXPECT_EQ((kSupported | Features{feature}).first_outside(kSupported), feature);
  }
}

TEST(Dispatch, HopperKernelsNameTheFeatureThatTheyLack) {
  const harness::Client client(MLA_BACKEND_AUTO);
  if (std::string_view(usable_kernels(client, MLA_OPERATOR_ATTENTION).front()) != "hopper_narrow")
    GTEST_SKIP() << "needs a Hopper GPU";
  for (const auto& [shape, line] : std::initializer_list<std::pair<Shape, const char*>>{
           {{.kv_lens = {9}, .softcap = 30}, "hopper_wgmma: the logits are soft-capped"},
           {{.kv_lens = {9}, .lead = 3, .bias = {.format = MLA_FORMAT_FP16, .by_head = false}},
            "hopper_wgmma: the call has both a bias and kv_starts"},
           {{.kv_lens = {9}, .format = MLA_FORMAT_FP8_132}, "hopper_quantized: a cache is FP8_132"},
           {expanded({.kv_lens = {9}, .tree = true}),
            "hopper_prefill: the call has a tree mask"}}) {
    RandomCase host(shape);
    mla_call_info info = MLA_CALL_INFO_INIT;
    ASSERT_EQ(host.query(client, host.bind_host(), info), MLA_OK);
    EXPECT_STREQ(info.kernel, "hip_mma");
    EXPECT_PRED_FORMAT2(testing::IsSubstring, line, info.declined);
  }
}

}  // namespace
}  // namespace mla::test
