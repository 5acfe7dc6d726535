// Random calls of the operators beside attention. A build that lacks one tries attention instead.
#include "tests/random/operators.hpp"

#include "src/harness/select_case.hpp"
#include "tests/backward_tester.hpp"
#include "tests/random/shapes.hpp"

namespace mla::test {
namespace {

harness::SelectFeatures draw_select_features(Trial& trial, const Shape& shape) {
  using harness::Blocks;
  harness::SelectFeatures features{.e2m1_q =
                                       trial.percent(shape.format == MLA_FORMAT_FP4_68 ? 70 : 5)};
  if (trial.percent(40)) return features;
  features.ratio = trial.size(1, 16);
  if (shape.positions) features.expand = trial.between(MLA_EXPAND_NONE, MLA_EXPAND_WITH_TAIL);
  features.levels = trial.pick({Blocks::kNone, Blocks::kNone, Blocks::kBest, Blocks::kCandidates});
  features.block_size = trial.size(1, 20);
  features.blocks = trial.size(1, 10 * trial.scale);
  features.has_starts = features.levels != Blocks::kBest && trial.percent(20);
  features.has_ends = trial.percent(20);
  if (features.levels == Blocks::kCandidates || trial.percent(60)) return features;
  features.keep_first = trial.size(0, shape.topk);
  features.keep_last = trial.size(0, shape.topk - features.keep_first);
  return features;
}

template <class Case, class Query, class Measure>
void try_kernels(Trial& trial, Case& host, mla_operator serves, Query query, Measure measure) {
  const auto made = host.arrays;
  for (const char* kernel : trial.kernels(serves)) {
    SCOPED_TRACE(kernel);
    for (size_t i = 0; i < made.size(); ++i)
      std::ranges::copy(made[i].bytes, host.arrays[i].bytes.begin());
    host.args.kernel = kernel;
    mla_call_info info = MLA_CALL_INFO_INIT;
    if (!run_on_device(trial, host, query(trial.client.context(), &host.args, &info))) continue;
    trial.checked.push_back(serves == MLA_OPERATOR_ATTENTION ? "vsa" : kernel);
    trial.judge([&](bool /*is_harmed*/) {
      const harness::Accuracy accuracy = measure();
      EXPECT_TRUE(accuracy.passed()) << accuracy.describe();
    });
  }
}

// Sometimes takes the backward pass of a case that has run, if the build has it.
template <class Gradients, class Case>
void try_gradients(Trial& trial, Case& host, mla_operator serves, int sampling) {
  if (!trial.percent(40) || trial.kernels(serves).empty()) return;
  const harness::OnDevice forward(trial.client, host);
  Gradients gradients(host, trial.layout(false), sampling);
  run_backward(trial.client, gradients, forward.args);
  trial.checked.push_back(trial.kernels(serves)[0]);
  trial.judge([&](bool /*is_harmed*/) { expect_right_gradients(gradients, host.args); });
}

}  // namespace

void try_select(Trial& trial) {
  if (trial.kernels(MLA_OPERATOR_SELECT).empty()) return try_attention(trial);
  const Shape shape = draw_select_shape(trial);
  harness::SelectCase host(shape, draw_select_features(trial, shape));
  mla_select_args& args = host.args;
  trial.harm(
      {{numbers_of(host, args.q_offsets), args.q_tokens + 1, MLA_FAULT_Q_OFFSETS},
       {numbers_of(host, args.kv_lens), 1 << 24, MLA_FAULT_KV_LENGTH, MLA_FAULT_PAGE_ID},
       {numbers_of(host, args.page_table), host.cache.num_pages, MLA_FAULT_PAGE_ID},
       {numbers_of(host, args.page_offsets), args.page_table_len + 1, MLA_FAULT_PAGE_OFFSETS},
       {numbers_of(host, args.starts), INT_MAX, MLA_FAULT_KV_START},
       {numbers_of(host, args.ends), INT_MAX, MLA_FAULT_KV_START},
       {numbers_of(host, args.candidates), 1 << 10, 0}});
  try_kernels(trial, host, MLA_OPERATOR_SELECT, mla_select_query,
              [&] { return host.measure(args.kernel, 6); });
}

void try_vsa(Trial& trial) {
  if (trial.kernels(MLA_OPERATOR_VSA).empty()) return try_attention(trial);
  const int tokens = 150 + 20 * trial.scale;
  const bool is_tuned = trial.percent(60);
  harness::VsaCase host({.batch = trial.size(1, 3),
                         .heads = trial.between(2, 4),
                         .d = is_tuned ? trial.pick({64, 128}) : trial.between(32, 128),
                         .q_len = trial.between(1, tokens),
                         .kv_len = trial.between(0, tokens),
                         .topk = trial.size(1, 12),
                         .format = trial.wide_format(),
                         .gate = trial.percent(50),
                         .sizes = static_cast<harness::VsaShape::Sizes>(trial.between(0, 2)),
                         .layout = trial.layout(is_tuned),
                         .block_tokens = trial.pick({64, 64, 128, 256})});
  // A size that grows would show the poison in a block's other tokens.
  trial.harm({{numbers_of(host, host.args.q_sizes), INT_MAX, MLA_FAULT_KV_LENGTH},
              {numbers_of(host, host.args.kv_sizes), INT_MAX, MLA_FAULT_KV_LENGTH}});
  try_kernels(trial, host, MLA_OPERATOR_ATTENTION, mla_vsa_query, [&] {
    const harness::Accuracy sample = host.measure(12);
    return sample.passed() ? sample : host.measure();
  });
  try_gradients<harness::VsaGradients>(trial, host, MLA_OPERATOR_VSA_BACKWARD,
                                       1 + host.args.q_len / 20 * 2);
}

void try_scan(Trial& trial) {
  if (trial.kernels(MLA_OPERATOR_SCAN).empty()) return try_attention(trial);
  const int groups = trial.size(1, 4);
  const int sharers = trial.size(1, 4);
  const int channels = groups * sharers * trial.size(1, 8 + trial.scale);
  const mla_format format = trial.pick({MLA_FORMAT_FP32, MLA_FORMAT_BF16, MLA_FORMAT_FP16});
  const bool is_plain = !trial.is_hostile && trial.percent(40);
  std::vector<int> lengths(!is_plain && trial.percent(50) ? trial.size(1, 6) : 0);
  for (int& length : lengths) length = trial.size(0, 40 + trial.scale);
  harness::ScanCase host({.batch = trial.size(1, 4),
                          .channels = channels,
                          .steps = trial.size(1, 40 + 6 * trial.scale),
                          .states = trial.pick({16, trial.size(1, 256)}),
                          .groups = groups,
                          .delta_channels = channels / sharers,
                          .format = format,
                          .out_format = trial.percent(50) ? format : MLA_FORMAT_FP32,
                          .bare = trial.percent(25),
                          .layout = trial.layout(false),
                          .gate = !is_plain && trial.percent(50),
                          .channels_last = !is_plain && trial.percent(40),
                          .lengths = lengths,
                          .pool = !is_plain && trial.percent(50),
                          .state_format = !is_plain && trial.percent(30) ? MLA_FORMAT_BF16 : 0,
                          .segments = !is_plain && trial.percent(30) ? trial.size(1, 9) : 0});
  trial.harm(
      {{numbers_of(host, host.args.offsets), host.args.steps + 1, MLA_FAULT_Q_OFFSETS},
       {numbers_of(host, host.args.state_indices), host.args.state_slots, 0, MLA_FAULT_STATE}});
  run_on_device(trial, host, MLA_OK);
  trial.checked.push_back("scan");
  trial.judge([&](bool /*is_harmed*/) {
    const harness::Accuracy accuracy = host.measure(64);
    EXPECT_TRUE(accuracy.passed()) << accuracy.describe();
  });
  if (channels * host.args.states <= 2048)
    try_gradients<harness::ScanGradients>(trial, host, MLA_OPERATOR_SCAN_BACKWARD, 1);
}

}  // namespace mla::test
