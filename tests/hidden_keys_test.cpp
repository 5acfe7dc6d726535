// A key that a mask hides from a row cannot reach it, whatever it holds.
#include <cmath>

#include "tests/values.hpp"

namespace mla::test {
namespace {

class HiddenKeyTest : public AnyKernelTest {
 protected:
  // Spoils one value of request 0's key at `position`. Only the tokens from `first` up to `end` of
  // that request see the key.
  void check_spoilt(const Shape& shape, int position, int first, int end) const {
    for (RandomCase& host : forms(shape)) check_spoilt(host, position, first, end);
  }

  void check_spoilt(RandomCase& host, int position, int first, int end) const {
    const bool has_cache = host.bytes(Array::kValues).empty();
    edit_keys(host, 0, [&](std::span<double> key, int index) {
      if (index == position) (has_cache ? key[9] : key.back()) = has_cache ? NAN : INFINITY;
    });
    hide_by_bias(host, position, first, end);
    run(host);
    EXPECT_EQ(client().take_faults(), 0);
    expect_accurate_but(host, [&](reference::Query row) {
      return row.request == 0 && row.token >= first && row.token < end;
    });
    if (first == end) return;
    const std::vector<double> seen = host.reference().stored({0, first, 0}).out;
    EXPECT_FALSE(std::ranges::all_of(seen, [](double value) { return std::isfinite(value); }));
  }

 private:
  // The bias, if there is one, is fp16 and shared by requests and heads.
  static void hide_by_bias(RandomCase& host, int position, int first, int end) {
    for (int index = 0; uint16_t& bits : host.view<uint16_t>(Array::kBias)) {
      const auto [token, key] = std::div(index++, host.bias.kv_len);
      if (key == position && (token < first || token >= end))
        bits = reference::bits_of(MLA_FORMAT_FP16, -INFINITY);
    }
  }
};

INSTANTIATE_TEST_SUITE_P(Table, HiddenKeyTest,
                         testing::ValuesIn(kernels_of(MLA_OPERATOR_ATTENTION)), name_of);

TEST_P(HiddenKeyTest, ALaterDraftToken) {
  const int keys = is_simulated() ? 130 : 2050;
  for (const bool is_invariant : {false, true}) {
    check_spoilt({.kv_lens = {keys, 70},
                  .q_len = 4,
                  .heads = 5,
                  .causal = true,
                  .max_logits = true,
                  .invariant = is_invariant},
                 keys - 2, 2, 4);
  }
}

TEST_P(HiddenKeyTest, ALaterDraftTokenInEveryKindOfScale) {
  bool has_checked = false;
  for (const mla_format format : {MLA_FORMAT_FP16, MLA_FORMAT_FP8_656, MLA_FORMAT_FP8_584,
                                  MLA_FORMAT_FP4_288, MLA_FORMAT_E5M2}) {
    for (const int heads : {2, is_simulated() ? 9 : 128}) {
      const bool is_512 = format == MLA_FORMAT_FP8_584 || format == MLA_FORMAT_FP4_288;
      const int keys = is_simulated() ? 20 : 100;
      RandomCase host({.kv_lens = {keys},
                       .q_len = 3,
                       .heads = heads,
                       .d_qk = is_512 ? 512 : 576,
                       .format = format,
                       .causal = true});
      // Calls that are not known to be short have the blocks of the most rows.
      if (heads > 2) widen_page_table(host);
      if (!refusal(host).empty()) continue;
      check_spoilt(host, keys - 2, 1, 3);
      has_checked = true;
    }
  }
  if (!has_checked) GTEST_SKIP() << "the kernel reads no cache";
}

TEST_P(HiddenKeyTest, ALaterDraftTokenOfWideKeys) {
  RandomCase host(
      {.kv_lens = {40}, .q_len = 3, .heads = 2, .d_qk = 1088, .d_v = 1024, .causal = true});
  if (accepts(host)) check_spoilt(host, 38, 1, 3);
}

TEST_P(HiddenKeyTest, ALaterTokenOfAPrompt) {
  check_spoilt({.kv_lens = {100, 3, 40}, .q_lens = {100, 0, 40}, .heads = 1, .causal = true}, 90,
               90, 100);
}

TEST_P(HiddenKeyTest, AKeyOnEitherSideOfAWindow) {
  check_spoilt(
      {.kv_lens = {270}, .q_len = 270, .heads = 1, .mask = MLA_MASK_WINDOW, .window_left = 2}, 243,
      243, 246);
}

TEST_P(HiddenKeyTest, AnotherSequencesKeyBehindABias) {
  const Shape shape{.kv_lens = {136},
                    .q_len = 3,
                    .heads = 8,
                    .bias = {.format = MLA_FORMAT_FP16,
                             .by_request = false,
                             .by_head = false,
                             .values = harness::BiasValues::kZeros}};
  check_spoilt(shape, 70, 0, 0);
  check_spoilt(shape, 70, 1, 2);
}

}  // namespace
}  // namespace mla::test
