// Attention over every cache format, with FP8 queries, and in each output rounding.
#include <algorithm>
#include <cmath>

#include "src/harness/transfer.hpp"
#include "tests/tester.hpp"

namespace mla::test {
namespace {

// The shape in each format that passes a test.
template <class Wanted>
std::vector<Shape> in_formats(Shape shape, Wanted wanted) {
  std::vector<Shape> shapes;
  for (const Storage storage : all_storages()) {
    shape.format = storage.format;
    shape.encoding = storage.encoding;
    if (wanted(storage.format)) shapes.push_back(shape);
  }
  return shapes;
}

std::vector<Shape> in_every_format(const Shape& shape) {
  return in_formats(shape, [](mla_format) { return true; });
}

bool is_quantized(mla_format format) { return !reference::is_16_bit(format); }
bool has_whole_scale(mla_format format) {
  return format == MLA_FORMAT_E4M3 || format == MLA_FORMAT_E5M2;
}

TEST_P(KernelTest, EveryFormatDense) {
  for (const int heads : {3, 16, 40})
    check_accepted(in_every_format({.kv_lens = {150, 1},
                                    .q_len = 2,
                                    .heads = heads,
                                    .page_size = 6,
                                    .causal = true,
                                    .logit_deviation = 4}));
}

// The smallest calls that reach each form of the portable kernel over a cache, in both 16-bit
// types.
TEST_P(KernelTest, EveryFormAtASmallSize) {
  std::vector<Shape> shapes;
  for (const mla_format type : {MLA_FORMAT_BF16, MLA_FORMAT_FP16}) {
    if (type == MLA_FORMAT_FP16 && MLA_FP16 == 0) continue;
    for (const mla_format format : {type, mla_format{MLA_FORMAT_E4M3}}) {
      const Shape plain{.kv_lens = {70}, .format = format, .out_format = type};
      for (const int heads : {16, 32, 64}) shapes.emplace_back(plain).heads = heads;
      for (const int heads : {16, 64}) {
        Shape& other = shapes.emplace_back(plain);
        other.heads = heads;
        if (format != type) other.encoding = MLA_ENCODING_FNUZ;
        if (format == type) other.bias.format = MLA_FORMAT_FP16;
      }
      Shape& other_width = shapes.emplace_back(plain);
      other_width.d_qk = other_width.d_v = 96;
    }
  }
  for (const mla_format format : {MLA_FORMAT_FP8_656, MLA_FORMAT_FP8_584}) {
    for (const mla_encoding encoding : {MLA_ENCODING_OCP, MLA_ENCODING_FNUZ}) {
      for (const int heads : {16, 64})
        shapes.push_back({.kv_lens = {70}, .heads = heads, .format = format, .encoding = encoding});
    }
  }
  check_accepted(shapes);
}

TEST_P(KernelTest, EveryFormatSparse) {
  for (const int heads : {16, 32, 72})
    check_accepted(in_every_format(
        {.kv_lens = {300}, .heads = heads, .logit_deviation = 4, .topk = 150, .holes = 0.1}));
}

TEST_P(KernelTest, EveryFormatPrefill) {
  check_accepted(in_every_format({.kv_lens = {100},
                                  .q_len = 5,
                                  .heads = 4,
                                  .prefill = true,
                                  .topk = 70,
                                  .list_lengths = true,
                                  .sinks = true,
                                  .max_logits = true}));
}

// Long enough for each worker to go several times round a ring of tiles.
TEST_P(KernelTest, QuantizedLongRuns) {
  if (is_simulated() || GetParam().backend == MLA_BACKEND_CPU)
    GTEST_SKIP() << "for the pipelines of real GPUs";
  for (const int heads : {16, 32, 64}) {
    check_accepted(in_formats({.kv_lens = mixed_lengths(compute_units(), 1, 1500),
                               .heads = heads,
                               .logit_deviation = 4},
                              is_quantized),
                   2);
  }
}

TEST_P(KernelTest, QuantizedWithFp16) {
  check_accepted(in_formats(
      {.kv_lens = {200, 2}, .heads = 20, .logit_deviation = 4, .out_format = MLA_FORMAT_FP16},
      is_quantized));
}

TEST_P(KernelTest, QuantizedStrides) {
  for (const Layout layout : {Layout::kPadded, Layout::kMisaligned})
    check_accepted(in_formats(
        {.kv_lens = {70, 3}, .heads = 4, .split_q = true, .split_cache = true, .layout = layout},
        is_quantized));
}

TEST_P(KernelTest, QuantizedKvHeads) {
  check_accepted(
      in_formats({.kv_lens = {70, 3}, .heads = 6, .kv_heads = 3, .layout = Layout::kHeadMajor},
                 [](mla_format format) {
                   return is_quantized(format) && reference::trailing_bytes(format) == 0;
                 }));
}

TEST_P(KernelTest, Fp8OtherWidths) {
  std::vector<Shape> shapes;
  for (const auto& [d_qk, d_v] : {std::pair{512, 512}, {320, 256}, {77, 70}}) {
    for (const Shape& shape : in_formats(
             {.kv_lens = {70, 3}, .heads = 4, .d_qk = d_qk, .d_v = d_v, .split_cache = d_qk == 77},
             has_whole_scale))
      shapes.push_back(shape);
  }
  check_accepted(shapes);
}

TEST_P(KernelTest, Fp8Queries) {
  for (const mla_format out_format : {MLA_FORMAT_BF16, MLA_FORMAT_FP16}) {
    if (out_format == MLA_FORMAT_FP16 && MLA_FP16 == 0) continue;
    check_accepted(in_formats({.kv_lens = {150, 3},
                               .q_len = 2,
                               .heads = 20,
                               .split_q = out_format == MLA_FORMAT_FP16,
                               .out_format = out_format,
                               .e4m3_q = true},
                              [](mla_format format) {
                                return has_whole_scale(format) ||
                                       reference::trailing_bytes(format) != 0;
                              }));
  }
}

// Enough rows for a kernel to multiply the codes as they are.
TEST_P(KernelTest, Fp8QueriesAndKeys) {
  const Shape wide{.kv_lens = {150, 3},
                   .heads = 40,
                   .format = MLA_FORMAT_E4M3,
                   .logit_deviation = 4,
                   .e4m3_q = true,
                   .fp8_products = true};
  std::vector<Shape> shapes(4, wide);
  shapes[0].q_len = 2;
  shapes[0].causal = true;
  shapes[1].d_qk = 512;
  shapes[1].page_size = 6;
  shapes[2].split_q = shapes[2].split_cache = true;
  if (!is_simulated() && GetParam().backend != MLA_BACKEND_CPU) {
    shapes[3].kv_lens = mixed_lengths(5 * compute_units(), 1, 700);
    shapes[3].topk = 300;
  }
  shapes[3].sinks = true;
  check_accepted(shapes, 20);
  // gfx942 converts this encoding in hardware.
  for (Shape& shape : shapes) shape.encoding = MLA_ENCODING_FNUZ;
  if (is_simulated()) check_accepted(shapes, 20);

  RandomCase negated(wide);
  negated.view<float>(Array::kQScale)[0] *= -1;
  check(negated);
}

// A call must be long before hopper_quantized gives it blocks of 48 or 64 rows.
TEST_P(KernelTest, Fp8ProductsInBlocksOfEverySize) {
  if (is_simulated() || GetParam().backend == MLA_BACKEND_CPU)
    GTEST_SKIP() << "for the pipelines of real GPUs";
  std::vector<Shape> shapes;
  for (const int heads : {17, 32, 33, 48, 64, 90}) {
    Shape shape{.kv_lens = mixed_lengths(compute_units() / 6, 1, 2400),
                .heads = heads,
                .format = MLA_FORMAT_E4M3,
                .logit_deviation = 4,
                .e4m3_q = true,
                .fp8_products = true};
    shape.invariant = heads % 2 != 0;
    shapes.push_back(shape);
    shape.max_logits = shape.sinks = true;
    shape.q_len = 3;
    shape.topk = 700;
    shape.holes = 0.1;
    shapes.push_back(shape);
    shape.topk = 0;
    shape.q_len = heads / 8;
    shape.heads = 8;
    shape.causal = true;
    shape.invariant = false;
    shapes.push_back(shape);
  }
  check_accepted(shapes, 12);
}

// A shape of few heads as it is, and in each encoding with the many heads for which an AMD GPU has
// a form of its own.
std::vector<Shape> narrow_and_wide(const Shape& shape) {
  std::vector<Shape> shapes(3, shape);
  shapes[1].heads = shapes[2].heads = 33;
  shapes[2].encoding = MLA_ENCODING_FNUZ;
  return shapes;
}

TEST_P(KernelTest, AnyWholeScale) {
  for (const Shape& shape :
       narrow_and_wide({.kv_lens = {150, 1}, .heads = 4, .format = MLA_FORMAT_E4M3})) {
    RandomCase host(shape);
    if (shape.encoding == MLA_ENCODING_FNUZ && !refusal(host).empty()) continue;
    const float softmax_scale = host.args.softmax_scale;
    for (const float scale : {-0.3F, 1e-9F, 3e9F, 0.0F}) {
      host.view<float>(Array::kCacheScale)[0] = scale;
      host.args.softmax_scale =
          softmax_scale * (scale == 0 ? 1 : harness::Draw::kScale / std::abs(scale));
      check(host);
    }
    host.bytes(Array::kCacheScale).clear();
    host.args.softmax_scale = softmax_scale * harness::Draw::kScale;
    check(host);
  }
}

// bf16 queries far outside the range of fp16, which the softmax scale makes up for.
TEST_P(KernelTest, QueriesOfAnyMagnitude) {
  for (const mla_format format : {MLA_FORMAT_E4M3, MLA_FORMAT_FP8_656, MLA_FORMAT_FP8_584}) {
    for (const int exponent : {-60, -9, 14, 60}) {
      RandomCase host({.kv_lens = {100}, .heads = 20, .format = format});
      for (uint16_t& bits : host.view<uint16_t>(Array::kQ))
        bits = reference::bits_of(MLA_FORMAT_BF16,
                                  std::ldexp(reference::value_of(MLA_FORMAT_BF16, bits), exponent));
      host.args.softmax_scale = std::ldexp(host.args.softmax_scale, -exponent);
      check(host);
    }
  }
}

TEST_P(KernelTest, KeysOfAnyMagnitude) {
  constexpr int kLength = 100;
  for (const int exponent : {-45, 45}) {
    RandomCase host({.kv_lens = {kLength}, .heads = 4, .format = MLA_FORMAT_FP8_528});
    for (int position = 0; position < kLength; ++position) {
      for (uint8_t& scale : host.key<uint8_t>(0, position).subspan(512)) scale += exponent;
    }
    host.args.softmax_scale = std::ldexp(host.args.softmax_scale, -exponent);
    check(host);
  }
}

// A kernel may take a faster way as long as the scales are powers of two.
TEST_P(KernelTest, AnyFloatScaleInFp8Of656) {
  constexpr int kLength = 100;
  for (const Shape& shape : narrow_and_wide(
           {.kv_lens = {kLength}, .heads = 4, .format = MLA_FORMAT_FP8_656, .uneven = false})) {
    const RandomCase plain(shape);
    RandomCase host = plain;
    if (shape.encoding == MLA_ENCODING_FNUZ && !refusal(host).empty()) continue;
    constexpr std::array kFactors{0.0F, -1.0F, 1e-12F, 1e-35F, 1.7F};
    for (int position = 0; position < kLength; ++position)
      host.key<float>(0, position)[128 + position % 4] *= kFactors[position % 5];
    check(host);
    for (int turn = 0; turn < 5; ++turn) {
      host = plain;
      host.key<float>(0, 33 + 7 * turn)[128 + turn % 4] *= kFactors[turn];
      check(host);
    }
  }
}

// A mainloop changes its arithmetic at the first scale that is no power of two. Each request has
// that at another tile.
TEST_P(KernelTest, AnOddScaleInTheMiddleOfARun) {
  const bool is_large = !is_simulated() && GetParam().backend != MLA_BACKEND_CPU;
  const int batch = is_large ? 2 * compute_units() : 2;
  for (const int heads : {16, 32, 64}) {
    RandomCase host({.kv_lens = std::vector(batch, 330),
                     .heads = heads,
                     .format = MLA_FORMAT_FP8_656,
                     .uneven = false});
    for (int request = 0; request < batch; ++request)
      host.key<float>(request, (70 + request * 37) % 330)[128 + request % 4] *= 1.7F;
    check(host, 0, 4);
  }
}

// Each quantized format, with one head, and with many in the formats that AMD GPUs have forms for.
std::vector<Shape> every_way_to_dequantize(Shape shape) {
  shape.heads = 1;
  std::vector<Shape> shapes = in_formats(shape, is_quantized);
  for (shape.heads = 33;
       const mla_format format : {MLA_FORMAT_E4M3, MLA_FORMAT_FP8_656, MLA_FORMAT_FP8_584}) {
    shape.format = format;
    for (const mla_encoding encoding : {MLA_ENCODING_OCP, MLA_ENCODING_FNUZ}) {
      shape.encoding = encoding;
      shapes.push_back(shape);
    }
  }
  return shapes;
}

// With one key and queries of zeros, the output is that key.
TEST_P(KernelTest, EveryCodeIsReadExactly) {
  constexpr int kCodes = 256;
  int checked = 0;
  for (const Shape& shape : every_way_to_dequantize(
           {.kv_lens = std::vector(kCodes / 8, 1), .page_size = 2, .uneven = false})) {
    SCOPED_TRACE(shape.format);
    RandomCase host(shape);
    if (!refusal(host).empty()) continue;
    ++checked;
    std::ranges::fill(host.bytes(Array::kQ), std::byte{0});
    host.bytes(Array::kCacheScale).clear();
    const reference::Codebook& bytes = reference::Codebook::of(
        shape.format == MLA_FORMAT_E5M2 ? shape.format : MLA_FORMAT_E4M3, shape.encoding);
    for (int request = 0; request < host.args.batch; ++request) {
      // Every byte is a pair of FP4 codes, and then come scales.
      const bool is_fp4 = reference::is_fp4(shape.format);
      const auto row_bytes = static_cast<int>(host.key<uint8_t>(request, 0).size());
      for (int i = 0; i < std::min(448, row_bytes); ++i) {
        const int code = (i + request * 9) % kCodes;
        if (shape.format == MLA_FORMAT_Q8_0) {
          // Its first two bytes in each block are a scale, and every other byte is a number.
          if (i % reference::kQ8Bytes >= 2) host.key<uint8_t>(request, 0)[i] = code;
          continue;
        }
        host.key<uint8_t>(request, 0)[i] =
            (is_fp4 && i < kCodes) || std::isfinite(bytes.value(code)) ? code : 0;
      }
    }
    check(host);
    const harness::Rows keys = harness::read_rows(host, harness::slots_of(host), MLA_FORMAT_BF16);
    const int d_v = host.cache.d_v;
    for (int i = 0; i < host.args.batch * d_v; ++i) {
      ASSERT_EQ(reference::value_of(
                    MLA_FORMAT_BF16,
                    host.view<uint16_t>(Array::kOut)[i / d_v * shape.heads * d_v + i % d_v]),
                reference::value_of(MLA_FORMAT_BF16, keys[i / d_v * host.cache.d_qk + i % d_v]))
          << i;
    }
  }
  if (checked == 0) GTEST_SKIP() << "the kernel takes no quantized cache";
}

TEST_P(KernelTest, EveryNanCodeShows) {
  int checked = 0;
  for (const Shape& shape : every_way_to_dequantize({.kv_lens = {20, 20}})) {
    RandomCase host(shape);
    // The rows of an FP4 format whose scales are apart hold no code that can be NaN.
    if (!refusal(host).empty() ||
        (reference::is_fp4(shape.format) && reference::trailing_bytes(shape.format) != 0))
      continue;
    const reference::Codebook& bytes = reference::Codebook::of(
        shape.format == MLA_FORMAT_E5M2 ? shape.format : MLA_FORMAT_E4M3, shape.encoding);
    for (int code = 0; code < 256; ++code) {
      if (!std::isnan(bytes.value(code))) continue;
      ++checked;
      RandomCase spoiled = host;
      // In FP4 this is a scale or a RoPE value, and in q8_0 the upper byte of one.
      const int place = shape.format == MLA_FORMAT_Q8_0 ? 1 : host.cache.d_v / 2 + code % 32;
      spoiled.key<uint8_t>(1, 13)[place] = code;
      run(spoiled);
      EXPECT_TRUE(std::isfinite(spoiled.view<float>(Array::kLse)[0]));
      EXPECT_TRUE(std::isnan(spoiled.view<float>(Array::kLse)[shape.heads]))
          << shape.format << " " << code;
    }
  }
  if (checked == 0) GTEST_SKIP() << "the kernel takes no quantized cache";
}

// Equal weights on keys that are all one value but for a few, whose mean lies between two bf16.
TEST_P(KernelTest, OutputRoundings) {
  struct Column {
    int larger_keys;  // of 512, which are 1.125 where the others are 1: 32 of them add one bf16
                      // step
    std::array<int, 3> steps;  // by mla_rounding
  };
  const std::array<Column, 3> columns{{{8, {0, 0, 0}}, {24, {1, 0, 1}}, {44, {1, 1, 1}}}};
  // One request is split and combined. Many are each written whole.
  for (const int batch : {1, compute_units()}) {
    RandomCase host(fitted({.kv_lens = std::vector(batch, 512), .heads = 1}));
    std::ranges::fill(host.bytes(Array::kQ), std::byte{0});
    host.bytes(Array::kCacheScale).clear();
    const reference::Codebook& codes = reference::Codebook::of(host.cache.format);
    for (int position = 0; position < 512; ++position) {
      for (int col = 0; col < 6; ++col) {
        const double value = position < columns[col / 2].larger_keys ? 1.125 : 1;
        codes.write(host.key(0, position).data(), col, col % 2 == 0 ? value : -value);
      }
    }
    for (const mla_rounding rounding :
         {MLA_ROUND_NEAREST_EVEN, MLA_ROUND_TRUNCATE, MLA_ROUND_HALF_AWAY}) {
      host.args.out_rounding = rounding;
      run(host);
      for (int col = 0; col < 6; ++col) {
        EXPECT_EQ(host.view<uint16_t>(Array::kOut)[col],
                  (col % 2 == 0 ? 0x3f80 : 0xbf80) + columns[col / 2].steps[rounding])
            << rounding << " " << col;
      }
    }
  }
}

// Two keys of equal weight have an exact mean, so it can be a tie.
TEST_P(KernelTest, OutputRoundingsOfATie) {
  RandomCase host(fitted({.kv_lens = {2}, .heads = 1}));
  std::ranges::fill(host.bytes(Array::kQ), std::byte{0});
  host.bytes(Array::kCacheScale).clear();
  const reference::Codebook& codes = reference::Codebook::of(host.cache.format);
  codes.write(host.key(0, 0).data(), 0, 2);
  codes.write(host.key(0, 1).data(), 0, 1.0 / 128);
  for (const mla_rounding rounding :
       {MLA_ROUND_NEAREST_EVEN, MLA_ROUND_TRUNCATE, MLA_ROUND_HALF_AWAY}) {
    host.args.out_rounding = rounding;
    run(host);
    EXPECT_EQ(host.view<uint16_t>(Array::kOut)[0],
              rounding == MLA_ROUND_HALF_AWAY ? 0x3f81 : 0x3f80)
        << rounding;
  }
}

}  // namespace
}  // namespace mla::test
