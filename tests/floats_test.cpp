// What a ggml graph asks of attention: float32 queries and results, soft-capping, masks as biases,
// and the int16 products.
#include <cmath>

#include "tests/values.hpp"

namespace mla::test {
namespace {

class FloatTest : public KernelTest {
 protected:
  void SetUp() override {
    KernelTest::SetUp();
    if (!IsSkipped() && MLA_FP16 == 0) GTEST_SKIP() << "this build lacks FP16";
  }

  static Shape in_floats(Shape shape, mla_format format = MLA_FORMAT_FP16) {
    shape.format = format;
    shape.float_q = shape.float_out = true;
    return shape;
  }

  bool is_cpu() const { return GetParam().backend == MLA_BACKEND_CPU; }

  void check_all_but_token(RandomCase& host, int token) const {
    run(host);
    expect_accurate_but(host, [&](reference::Query row) { return row.token == token; });
  }

  // Makes a bias that all heads share into a mask, which hides a key unless `sees` is true.
  static void set_mask(RandomCase& host, const std::function<bool(int token, int key)>& sees) {
    for (int index = 0; uint16_t& value : host.view<uint16_t>(Array::kBias)) {
      const auto [token, key] = std::div(index++, host.bias.kv_len);
      value = reference::bits_of(MLA_FORMAT_FP16, sees(token, key) ? 0 : -INFINITY);
    }
  }

  static constexpr harness::BiasShape kMask{.format = MLA_FORMAT_FP16, .by_head = false};
};

INSTANTIATE_TEST_SUITE_P(Table, FloatTest, testing::ValuesIn(cache_kernels()), name_of);

TEST_P(FloatTest, QueriesAndResultsInEveryFormat) {
  std::vector<Shape> shapes;
  for (const auto [format, encoding] : all_storages())
    shapes.push_back(in_floats(
        {.kv_lens = {70, 1}, .heads = 3, .logit_deviation = 4, .encoding = encoding}, format));
  shapes.push_back({.kv_lens = {70}, .heads = 3, .float_q = true});
  shapes.push_back({.kv_lens = {70}, .heads = 3, .float_out = true});
  shapes.push_back(
      {.kv_lens = {70}, .heads = 3, .format = MLA_FORMAT_E4M3, .e4m3_q = true, .float_out = true});
  check_accepted(shapes);
}

TEST_P(FloatTest, EveryKindOfCall) {
  const std::vector<Shape> shapes{
      {.kv_lens = {900}, .heads = 20, .d_qk = 96, .d_v = 64, .sinks = true, .max_logits = true},
      {.kv_lens = {900, 70},
       .heads = 3,
       .d_qk = 96,
       .d_v = 64,
       .max_logits = true,
       .invariant = true},
      {.kv_lens = {40, 9},
       .q_lens = {3, 9},
       .heads = 4,
       .kv_heads = 2,
       .d_qk = 77,
       .d_v = 70,
       .causal = true,
       .split_q = true,
       .layout = Layout::kMisaligned},
      {.kv_lens = {90},
       .heads = 3,
       .topk = 40,
       .holes = 0.2,
       .second = {.format = MLA_FORMAT_Q8_0, .topk = 20}},
      {.kv_lens = {150, 140}, .heads = 3, .d_qk = 64, .d_v = 64, .groups = {{2, 130}}},
      expanded({.kv_lens = {80}, .q_len = 20, .heads = 2, .kv_heads = 2, .causal = true}),
      expanded({.kv_lens = {200}, .q_len = 3, .heads = 2, .kv_heads = 2, .block_list = 2})};
  std::vector<Shape> float_shapes;
  std::ranges::transform(shapes, std::back_inserter(float_shapes),
                         [](const Shape& shape) { return in_floats(shape); });
  check_accepted(float_shapes);
}

TEST_P(FloatTest, FloatQueriesGiveFloatResultsByDefault) {
  RandomCase host(in_floats({.kv_lens = {9}, .heads = 2}));
  host.args.out_format = 0;
  check(host);
  EXPECT_EQ(host.reference().format(), MLA_FORMAT_FP32);
}

// The caps are far below the logits, among them, and so far above that tanh must not cancel.
TEST_P(FloatTest, SoftcapComesBeforeTheBias) {
  std::vector<Shape> shapes;
  for (const float cap : {0.5F, 8.0F, 1e5F}) {
    const Shape shape{.kv_lens = {100},
                      .q_len = 2,
                      .heads = 3,
                      .causal = true,
                      .logit_deviation = 4,
                      .max_logits = true,
                      .bias = {MLA_FORMAT_FP32},
                      .softcap = cap};
    shapes.insert(shapes.end(), {shape, in_floats(expanded(shape))});
  }
  check_accepted(shapes);
}

// Three sequences share a cache. Each has a range of it, and then their newest keys alternate.
TEST_P(FloatTest, AMaskKeepsSequencesInOneCacheApart) {
  for (const int heads : {5, 16}) {
    RandomCase host(in_floats({.kv_lens = {700},
                               .q_len = 4,
                               .heads = heads,
                               .d_qk = 128,
                               .d_v = 64,
                               .page_size = 700,
                               .bias = kMask,
                               .int16_products = true}));
    const auto owner = [](int key) { return key < 600 ? key / 200 : key % 3; };
    set_mask(host, [&](int token, int key) { return owner(key) == token; });
    // No row may see the third sequence's keys but its own, which are checked to show them.
    edit_keys(host, 0, [&](std::span<double> key, int position) {
      if (owner(position) == 2) key[position % 64] = position % 2 == 0 ? NAN : INFINITY;
    });
    if (!accepts(host)) return;
    check_all_but_token(host, 2);
    const reference::Attention call = host.reference();
    EXPECT_TRUE(std::isnan(call.stored({0, 2, 0}).out[0]));
    EXPECT_EQ(call.stored({0, 3, 0}).lse, -INFINITY);
  }
}

TEST_P(FloatTest, ALaterTokensNanReachesNoEarlierRow) {
  const Shape latent{.kv_lens = {64}, .q_len = 6, .heads = 3, .kv_heads = 1, .causal = true};
  std::vector<Shape> shapes{in_floats(latent), in_floats(expanded(latent))};
  if (is_cpu()) shapes.insert(shapes.end(), {latent, expanded(latent)});
  for (const Shape& shape : shapes) {
    RandomCase host(shape);
    edit_keys(host, 0, [](std::span<double> key, int position) {
      if (position == 63) std::ranges::fill(key.subspan(200), NAN);
    });
    if (!accepts(host)) return;
    check_all_but_token(host, 5);
    const reference::Attention call = host.reference();
    EXPECT_TRUE(std::isnan(call.stored({0, 5, 0}).out.back()));
  }
}

class Int16Test : public FloatTest {
 protected:
  void SetUp() override {
    if (!std::string_view(kernel()).starts_with("cpu_a"))
      GTEST_SKIP() << "for x86's int16 products";
    FloatTest::SetUp();
  }

  // Checks a call in both formats, after `edit` has changed its queries and keys.
  void check_edited(const std::function<void(RandomCase&)>& edit, double deviation = 2) const {
    for (const mla_format format : {MLA_FORMAT_FP16, MLA_FORMAT_Q8_0}) {
      RandomCase host(in_floats({.kv_lens = {600},
                                 .heads = 40,
                                 .logit_deviation = deviation,
                                 .uneven = false,
                                 .int16_products = true},
                                format));
      edit(host);
      check(host);
    }
  }
};

INSTANTIATE_TEST_SUITE_P(Table, Int16Test, testing::ValuesIn(cache_kernels()), name_of);

TEST_P(Int16Test, AreUsedOnlyWhenAskedFor) {
  if (std::string_view(kernel()) == "cpu_avx512")
    GTEST_SKIP() << "not every such processor has VNNI";
  RandomCase exact(in_floats({.kv_lens = {100}, .heads = 32}));
  RandomCase rounded = exact;
  rounded.args.products = MLA_PRODUCTS_INT16;
  check(exact);
  check(rounded);
  EXPECT_TRUE(exact.bytes(Array::kOut) != rounded.bytes(Array::kOut));
}

TEST_P(Int16Test, LogitsOfAnySpread) {
  for (const double deviation : {0.01, 1.0, 3.0, 4.0, 30.0})
    check_edited([](RandomCase&) {}, deviation);
  check_accepted({in_floats(expanded(
      {.kv_lens = {150}, .q_len = 70, .heads = 2, .causal = true, .int16_products = true}))});
}

// Parallel vectors reach the bound that keeps a sum inside an int32.
TEST_P(Int16Test, SumsAtTheirBound) {
  const auto all_ones = [](std::span<double> row, int) { std::ranges::fill(row, 1); };
  check_edited(
      [&](RandomCase& host) {
        edit_keys(host, 0, all_ones);
        edit_queries(host, 0, all_ones);
      },
      0.1);
}

TEST_P(Int16Test, OutlierChannels) {
  const auto stretch = [](double factor, double shift) {
    return [=](std::span<double> row, int) {
      for (const int col : {3, 70, 570}) row[col] = row[col] * factor + shift;
    };
  };
  for (const auto& [keys, queries] : {std::pair{stretch(100, 0), stretch(0.1, 0)},
                                      {stretch(0.01, 0), stretch(100, 0)},
                                      {stretch(1, 100), stretch(0, 10)}}) {
    check_edited([&](RandomCase& host) {
      edit_keys(host, 0, keys);
      edit_queries(host, 0, queries);
    });
  }
}

TEST_P(Int16Test, AFirstKeyThatLeadsKeepsTheTail) {
  for (const double nats : {8, 11, 14, 20}) {
    for (const double first_value : {0.0, 1.0}) {
      check_edited(
          [&](RandomCase& host) {
            edit_queries(host, 0, [](std::span<double> query, int) { query.back() = 16; });
            edit_keys(host, 0, [&](std::span<double> key, int position) {
              for (double& value : key.first(512))
                value = position == 0 ? value * first_value : value + 1;
              key.back() = position == 0 ? nats / 16 / host.args.softmax_scale : 0;
            });
          },
          1);
    }
  }
}

TEST_P(Int16Test, AHugeHiddenKeyTakesNoBits) {
  RandomCase host(in_floats(
      {.kv_lens = {64}, .q_len = 4, .heads = 16, .causal = true, .int16_products = true}));
  edit_keys(host, 0, [](std::span<double> key, int position) {
    for (double& value : key) value *= position == 63 ? 1e4 : 1;
  });
  check_all_but_token(host, 3);
}

}  // namespace
}  // namespace mla::test
