// The reference's gradients, against finite differences of the reference's forward passes.
#include <cmath>
#include <numeric>

#include "src/harness/gradient_case.hpp"
#include "src/reference/scan.hpp"
#include "src/reference/vsa.hpp"
#include "tests/tester.hpp"

namespace mla::test {
namespace {

double inner(const std::vector<double>& a, const std::vector<double>& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

// Moves each value of a packed input to its two neighbours in turn, and compares the slope of
// `loss` with the gradient.
void expect_slopes(const reference::Gradient& gradient, const void* input,
                   const std::function<double()>& loss) {
  SCOPED_TRACE(gradient.name);
  const bool is_float = gradient.format == MLA_FORMAT_FP32;
  const reference::Codebook& codes = reference::Codebook::of(gradient.format);
  std::vector<double> slopes;
  std::vector<double> expected;
  for (const auto& [at, row] : gradient.rows) {
    const int64_t first = reference::offset_of({}, gradient.sizes[1], gradient.sizes[2],
                                               gradient.width, at[0], at[1], at[2]);
    for (int col = 0; col < gradient.width; ++col) {
      const double value = reference::read_plain(gradient.format, input, first + col);
      const auto move_to = [&](double wanted) {
        codes.write(const_cast<void*>(input), first + col, wanted);
        return reference::read_plain(gradient.format, input, first + col);
      };
      const double step = is_float ? 1e-3 : std::max(std::abs(value), 0.1) / 100;
      const double high = move_to(value + step);
      const double at_high = loss();
      const double low = move_to(value - step);
      slopes.push_back((at_high - loss()) / (high - low));
      expected.push_back(row[col]);
      move_to(value);
    }
  }
  EXPECT_GT(inner(expected, expected), 0);
  EXPECT_LT(harness::relative_error(slopes, expected, expected), is_float ? 1e-4 : 2e-3);
}

TEST(ReferenceGradients, Attention) {
  for (const Keys keys : {Keys::kByOffsets, Keys::kPaged}) {
    const bool is_sparse = keys == Keys::kPaged;
    RandomCase host({.kv_lens = {7, 3},
                     .q_lens = {3, 4},
                     .heads = 4,
                     .kv_heads = 2,
                     .d_qk = 12,
                     .d_v = 8,
                     .page_size = 4,
                     .causal = !is_sparse,
                     .logit_deviation = 1,
                     .uneven = false,
                     .prefill = true,
                     .topk = is_sparse ? 5 : 0,
                     .sinks = true,
                     .keys = keys,
                     .softcap = 2});
    const harness::PrefillGradients given(host, Layout::kPacked, true);
    const mla_attention_args args = host.bind_host();
    const reference::Attention call = host.reference();
    const reference::Gradient d_out{"", given.args.d_out, MLA_FORMAT_BF16, call.query_sizes(), 8};
    const reference::Gradient d_lse{"", given.args.d_lse, MLA_FORMAT_FP32, call.query_sizes(), 1};
    const auto loss = [&] {
      double sum = 0;
      for (int request = 0; request < 2; ++request) {
        for (int row = 0; row < 4 * call.q_len(request); ++row) {
          const reference::Query query{request, row / 4, row % 4};
          const reference::Result result = call.compute(query);
          sum += inner(result.out, d_out.stored_row(call.index_of(query)));
          if (std::isfinite(result.lse))
            sum += result.lse * d_lse.stored_row(call.index_of(query))[0];
        }
      }
      return sum;
    };
    const std::vector all = given.expected(args);
    expect_slopes(all[0], args.q, loss);
    expect_slopes(all[1], is_sparse ? args.cache->data : args.keys->k, loss);
    if (!is_sparse) expect_slopes(all[2], args.keys->v, loss);
    expect_slopes(all[3], args.sinks, loss);
  }
}

TEST(ReferenceGradients, Scan) {
  const harness::ScanCase host({.batch = 2,
                                .channels = 4,
                                .steps = 6,
                                .states = 3,
                                .groups = 2,
                                .delta_channels = 2,
                                .gate = true});
  const harness::ScanGradients given(host, Layout::kPacked);
  const mla_scan_args& a = host.args;
  const auto loss = [&] {
    double sum = 0;
    for (int row = 0; row < 8; ++row) {
      const reference::ScanChannel own(a, row / 4, row % 4);
      const reference::Scanned result = own.compute();
      sum += inner(result.out, own.read(given.args.d_out, MLA_FORMAT_FP32, {}, 0));
      sum += std::inner_product(result.state.begin(), result.state.end(),
                                given.args.d_final_state + ptrdiff_t{3} * row, 0.0);
    }
    return sum;
  };
  const std::vector<const void*> inputs{a.u,          a.delta,        a.b, a.c, a.z, a.a, a.d,
                                        a.delta_bias, a.initial_state};
  for (size_t i = 0; const reference::Gradient& gradient : given.expected(a))
    expect_slopes(gradient, inputs[i++], loss);
}

TEST(ReferenceGradients, VideoSparseAttention) {
  harness::VsaCase host({.d = 3, .q_len = 66, .kv_len = 130});
  std::ranges::copy(std::array{5, 2}, host.allocate(host.args.q_sizes, 2).begin());
  std::ranges::copy(std::array{4, 6, 2}, host.allocate(host.args.kv_sizes, 3).begin());
  std::ranges::copy(std::array{1, 0}, host.args.blocks);
  const harness::VsaGradients given(host, Layout::kPacked);
  const mla_vsa_args& a = host.args;
  const auto loss = [&] {
    const reference::VideoHead video(a, 0, 0);
    double sum = 0;
    for (int token = 0; token < a.q_len; ++token)
      sum += inner(video.compute(token), video.read(given.args.d_out, {}, a.q_len, token));
    return sum;
  };
  const std::vector inputs{a.q, a.k, a.v, a.gate};
  for (size_t i = 0; const reference::Gradient& gradient : given.expected(a))
    expect_slopes(gradient, inputs[i++], loss);
}

}  // namespace
}  // namespace mla::test
