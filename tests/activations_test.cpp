// Attention over the values that trained models and real engines produce: padding rows that hold
// anything, keys that lead by far, channels that dwarf the rest, and huge logits.
#include <cmath>

#include "tests/values.hpp"

namespace mla::test {
namespace {

// How a call's queries, keys and output are stored.
struct Form {
  mla_format cache;  // 0 for keys in no cache
  mla_format out = MLA_FORMAT_BF16;
  bool e4m3_q = false;
};

class ActivationTest : public KernelTest {
 protected:
  // Whether this is a real GPU, whose workers take long runs of keys only in a large call.
  bool is_gpu() const { return GetParam().backend != MLA_BACKEND_CPU && !is_simulated(); }

  // The head counts that reach each of a GPU kernel's tile sizes.
  std::vector<int> head_counts() const {
    return is_gpu() ? std::vector{16, 32, 128} : std::vector{40};
  }

  // Calls `test` with a case of the shape in each form that the kernel accepts. Skips if there is
  // none.
  void in_forms(const std::vector<Form>& forms, const Shape& shape,
                const std::function<void(RandomCase&)>& test) const {
    int accepted = 0;
    for (const Form& form : forms) {
      SCOPED_TRACE(testing::Message() << "cache " << form.cache << ", output " << form.out
                                      << ", heads " << shape.heads << ", e4m3 q " << form.e4m3_q);
      Shape own = shape;
      own.format = form.cache != 0 ? form.cache : form.out;
      own.out_format = form.out;
      own.e4m3_q = form.e4m3_q;
      own.uneven = false;
      if (form.cache == 0) {
        own = expanded(own);
        own.kv_lens.resize(1);
        own.groups = {};
        own.topk = 0;
      }
      Shape small = own;
      small.kv_lens = {1};
      small.groups = {};
      if (RandomCase probe(small); !refusal(probe).empty()) continue;
      RandomCase host(own);
      test(host);
      ++accepted;
    }
    if (accepted == 0) GTEST_SKIP() << mla_last_error();
  }

  // A batch of requests that all have the pages of the first, large enough that a GPU's workers
  // each take all of one.
  Shape sharing_keys(int keys, int heads) const {
    const int batch = is_gpu() ? compute_units() : 1;
    return {.kv_lens = std::vector(batch, keys),
            .heads = heads,
            .groups = {{batch, keys}},
            .declares_groups = false};
  }

  static void edit_all_queries(RandomCase& host, const RowEdit& edit) {
    for (int request = 0; request < host.args.batch; ++request) edit_queries(host, request, edit);
  }

  static void scale_cache(RandomCase& host, double factor) {
    for (float& scale : host.view<float>(Array::kCacheScale)) scale *= static_cast<float>(factor);
  }

  static int width_of(const RandomCase& host) { return std::max(host.cache.d_qk, host.keys.d_qk); }

  // Checks a call in which the keys from `first` to `end` are zeros, and lead the others by `nats`.
  // The others share a mean, so the output is all theirs.
  void check_leading_keys(RandomCase host, int first, int end, double nats) const {
    SCOPED_TRACE(testing::Message() << "keys " << first << " to " << end << " lead by " << nats);
    // This keeps the output well inside fp16.
    constexpr double kMagnitude = 1024;
    constexpr double kLastQuery = 64;
    const int last = width_of(host) - 1;
    host.args.softmax_scale /= 2 * kMagnitude;
    // An e4m3 cache's scale needs room for the last column.
    scale_cache(host, kMagnitude * 4);
    const double factor = host.bytes(Array::kCacheScale).empty() ? kMagnitude : 0.25;
    edit_all_queries(host, [&](std::span<double> query, int) {
      // The mean of the keys then adds nothing to a logit.
      for (int col = 0; col < last - 1; col += 2) query[col + 1] = -query[col];
      query[last - 1] = 0;
      query[last] = kLastQuery;
    });
    edit_keys(host, 0, [&](std::span<double> key, int position) {
      for (double& value : key) value = value * factor + kMagnitude;
      key[last] = -nats / kLastQuery / host.args.softmax_scale;
      if (position >= first && position < end) std::ranges::fill(key, 0);
    });
    check(host, 0, is_gpu() ? 1 : 4);
  }
};

INSTANTIATE_TEST_SUITE_P(Table, ActivationTest,
                         testing::ValuesIn(kernels_of(MLA_OPERATOR_ATTENTION)), name_of);

constexpr mla_format kBf16 = MLA_FORMAT_BF16;
constexpr mla_format kFp16 = MLA_FORMAT_FP16;
constexpr mla_format kE4m3 = MLA_FORMAT_E4M3;

// SGLang pads DeepSeek V4's heads to 64 with memory that it never wrote.
TEST_P(ActivationTest, PaddingHeadsChangeNoOtherRow) {
  for (const int heads : head_counts()) {
    // On a GPU, one request is split and merged, and many are each written whole.
    for (const int batch : is_gpu() ? std::vector{1, compute_units()} : std::vector{1}) {
      const int keys = is_gpu() ? 512 : 130;
      in_forms({{kBf16}, {kFp16, kFp16}, {kE4m3}, {MLA_FORMAT_FP8_656}, {MLA_FORMAT_FP8_584}, {0}},
               {.kv_lens = std::vector(batch, keys), .heads = heads, .topk = keys},
               [&](RandomCase& host) {
                 PoisonedRows padding;
                 for (int row = 0; row < host.args.batch * heads; ++row) {
                   if (row % heads >= heads / 4 + 1)
                     padding.poison(host, {row / heads, 0, row % heads},
                                    kPoisons[row % kPoisons.size()]);
                 }
                 run(host);
                 expect_accurate_but(host,
                                     [&](reference::Query row) { return padding.holds(row); });
               });
    }
  }
}

// Each head is far outside the range of fp16 and of its neighbours, and meets keys that make up
// for that in a group of columns of its own.
TEST_P(ActivationTest, HeadsOfVeryDifferentMagnitudesAreAllAccurate) {
  for (const int heads : head_counts()) {
    in_forms({{MLA_FORMAT_FP8_656}, {MLA_FORMAT_FP8_584}, {MLA_FORMAT_FP8_528}},
             sharing_keys(192, heads), [&](RandomCase& host) {
               const auto exponent = [](int group) { return std::array{-9, 4, 21}[group % 3]; };
               edit_keys(host, 0, [&](std::span<double> key, int) {
                 for (int col = 0; col < 384; ++col)
                   key[col] = std::ldexp(key[col], exponent(col / 128));
               });
               edit_all_queries(host, [&](std::span<double> query, int head) {
                 for (int col = 0; col < std::ssize(query); ++col)
                   query[col] =
                       col / 128 == head % 3 ? std::ldexp(query[col], 1 - exponent(head)) : 0;
               });
               check(host, 0, is_gpu() ? 3 : 9);
             });
  }
}

// A channel that is huge in the queries and zero in the keys must not cost the others their bits.
TEST_P(ActivationTest, AQueryChannelFarAboveTheRest) {
  for (const double outlier : {100.0, 0x1p14, 0x1p22}) {
    in_forms({{kE4m3}, {MLA_FORMAT_FP8_656}, {MLA_FORMAT_FP8_584}}, {.kv_lens = {100}, .heads = 4},
             [&](RandomCase& host) {
               edit_keys(host, 0, [](std::span<double> key, int) { key[5] = 0; });
               edit_all_queries(host, [&](std::span<double> query, int) { query[5] = outlier; });
               check(host);
             });
  }
}

TEST_P(ActivationTest, AFirstKeyThatLeadsByFarKeepsTheTail) {
  for (const int heads : head_counts()) {
    in_forms({{kFp16, kFp16}, {kE4m3}, {kE4m3, kFp16}, {MLA_FORMAT_FP8_656}, {0, kFp16}},
             sharing_keys(is_gpu() ? 16384 : 1024, heads), [&](RandomCase& host) {
               check_leading_keys(host, 0, 1, 18);
               if (is_gpu()) check_leading_keys(host, 0, 1, 14);
               if (is_gpu()) check_leading_keys(host, 5000, 5001, 20);
             });
  }
}

// Only a reference that falls again can serve these.
TEST_P(ActivationTest, WholeTilesThatLeadByFarKeepTheTail) {
  for (const int heads : head_counts()) {
    const Shape shape = sharing_keys(is_gpu() ? 4096 : 768, heads);
    in_forms({{kFp16, kFp16}, {kE4m3}, {0, kFp16}}, shape, [&](RandomCase& host) {
      check_leading_keys(host, 0, 128, host.args.out_format == kFp16 ? 17 : 40);
    });
  }
}

TEST_P(ActivationTest, Fp16LogitsThatRiseAndFallByHundreds) {
  Shape shape = sharing_keys(is_gpu() ? 2048 : 512, 16);
  shape.max_logits = true;
  in_forms({{kFp16, kFp16}, {0, kFp16}}, shape, [&](RandomCase& host) {
    const int last = width_of(host) - 1;
    edit_all_queries(host,
                     [&](std::span<double> query, int head) { query[last] = 4 * (head - 8); });
    edit_keys(host, 0, [&](std::span<double> key, int position) {
      key[last] = 60 * std::sin(position / 50.0);
    });
    check(host, 0, is_gpu() ? 4 : INT_MAX);
  });
}

// FP8 tensor cores would cut the other channels' products to the last bits of these.
TEST_P(ActivationTest, E4m3ChannelsAtTheTopOfTheirRange) {
  for (const int first : {574, 6}) {
    in_forms({{kE4m3, kBf16, true}}, sharing_keys(is_gpu() ? 4096 : 128, is_gpu() ? 128 : 40),
             [&](RandomCase& host) {
               const double key_scale = host.view<float>(Array::kCacheScale)[0];
               const double query_scale = host.view<float>(Array::kQScale)[0];
               // The other codes are about 1.
               const auto with_outliers = [&](double outlier) {
                 return [=](std::span<double> row, int) {
                   for (double& value : row) value *= harness::Draw::kScale;
                   row[first] = row[first + 1] = outlier;
                 };
               };
               edit_keys(host, 0, with_outliers(448 * key_scale));
               edit_all_queries(host, with_outliers(4 * query_scale));
               host.args.softmax_scale /= static_cast<float>(key_scale * query_scale);
               check(host, 0, 4);
             });
  }
}

TEST_P(ActivationTest, AFewChannelsAHundredTimesTheRest) {
  const auto stretch = [](double factor) {
    return [=](std::span<double> row, int) {
      for (const int col : {3, 70, 130}) row[col] *= factor;
    };
  };
  in_forms({{kBf16}, {kFp16, kFp16}, {kE4m3}, {MLA_FORMAT_FP8_656}, {MLA_FORMAT_FP8_584}, {0}},
           {.kv_lens = {200}, .heads = 16}, [&](RandomCase& host) {
             edit_keys(host, 0, stretch(100));
             edit_all_queries(host, stretch(0.1));
             check(host);
           });
}

// The logits are about 10^11, where a float has no bits for the exponent of a weight.
TEST_P(ActivationTest, EqualHugeLogitsCancelExactly) {
  for (const int heads : head_counts()) {
    for (const int batch : is_gpu() ? std::vector{1, compute_units()} : std::vector{1}) {
      Shape shape{.kv_lens = std::vector(batch, 256),
                  .heads = heads,
                  .max_logits = true,
                  .groups = {{batch, 256}},
                  .declares_groups = false};
      in_forms({{kBf16},
                {kFp16, kFp16},
                {kE4m3},
                {MLA_FORMAT_FP8_656},
                {MLA_FORMAT_FP8_584},
                {0},
                {0, kFp16}},
               shape, [&](RandomCase& host) {
                 const bool is_quantized = host.cache.format >= kE4m3;
                 const double wide = host.args.out_format == kFp16 ? 33280 : 133120;
                 const double value = is_quantized ? 147456 : wide;
                 for (float& scale : host.view<float>(Array::kCacheScale)) scale = 512;
                 edit_keys(host, 0,
                           [&](std::span<double> key, int) { std::ranges::fill(key, value); });
                 edit_all_queries(host, [&](std::span<double> query, int head) {
                   std::ranges::fill(query, head % 2 == 0 ? wide : -wide);
                 });
                 run(host);
                 const std::span out = host.view<uint16_t>(Array::kOut);
                 EXPECT_EQ(std::ranges::count(out, reference::bits_of(host.args.out_format, value)),
                           std::ssize(out));
                 const harness::Accuracy accuracy = harness::measure(host, 2);
                 EXPECT_TRUE(accuracy.passed()) << accuracy.describe();
               });
    }
  }
}

// Scaled, the queries and the keys' RoPE part are each outside the range of fp16. The output is
// not.
TEST_P(ActivationTest, WholeScalesNeedNotFitFp16) {
  for (const int d_qk : {576, 320}) {
    in_forms({{kE4m3, kFp16, true}}, {.kv_lens = {100}, .heads = 8, .d_qk = d_qk, .d_v = d_qk - 64},
             [&](RandomCase& host) {
               edit_keys(host, 0, [&](std::span<double> key, int) {
                 for (double& value : key.first(d_qk - 64)) value /= 16;
               });
               scale_cache(host, 0x1p16);
               host.view<float>(Array::kQScale)[0] *= 0x1p-30F;
               host.args.softmax_scale *= 0x1p15F;
               check(host);
             });
  }
}

// Quantizers floor their scales at 2^-22 or above, and RMS-normalized keys are far below 2^40.
TEST_P(ActivationTest, BlockScalesOverTheWholeRangeOfRealCaches) {
  for (const int exponent : {-12, 40}) {
    in_forms({{MLA_FORMAT_FP8_656}, {MLA_FORMAT_FP8_584}, {MLA_FORMAT_FP8_528}},
             {.kv_lens = {100}, .heads = 4}, [&](RandomCase& host) {
               edit_keys(host, 0, [&](std::span<double> key, int position) {
                 for (double& value : key) value = std::ldexp(value, exponent);
                 // A group of zeros gets the least scale.
                 std::ranges::fill(key.subspan(position % 3 * 128, 128), 0);
               });
               host.args.softmax_scale = std::ldexp(host.args.softmax_scale, -exponent);
               check(host);
             });
  }
}

// With fp16 queries a GPU holds dequantized keys as fp16, so they must survive the round trip.
TEST_P(ActivationTest, QuantizedFp16KeysOfAnyMagnitudeStayExactInFp16) {
  for (const int exponent : {-8, 13}) {
    in_forms({{MLA_FORMAT_FP8_656, kFp16}, {MLA_FORMAT_FP8_584, kFp16}},
             {.kv_lens = {100}, .heads = 4}, [&](RandomCase& host) {
               edit_keys(host, 0, [&](std::span<double> key, int) {
                 for (double& value : key)
                   value = reference::value_of(
                       kFp16, reference::bits_of(kFp16, std::ldexp(value + 1, exponent)));
               });
               host.args.softmax_scale = std::ldexp(host.args.softmax_scale, -exponent - 1);
               check(host);
             });
  }
}

}  // namespace
}  // namespace mla::test
