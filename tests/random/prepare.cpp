// Random calls of mla_prepare.
#include "src/harness/prepare_case.hpp"
#include "tests/random/operators.hpp"

namespace mla::test {
namespace {

using harness::Pooling;
using harness::Scales;

mla_format draw_plain_format(Trial& trial) {
  return trial.pick({MLA_FORMAT_BF16, MLA_FORMAT_FP16, MLA_FORMAT_FP32});
}

// A power of two from 8 to 128 that divides `width`.
int draw_block(Trial& trial, int width) {
  return std::min(8 << trial.between(0, 4), width & -width);
}

void draw_target(Trial& trial, harness::TransformShape& t) {
  if (trial.percent(45)) {
    const Storage storage = trial.pick(all_storages());
    t.cache_format = storage.format;
    t.encoding = storage.encoding;
    t.width = reference::token_bytes(storage.format) != 0 ? reference::token_values(storage.format)
                                                          : 32 * trial.between(1, 18);
    if (reference::trailing_bytes(storage.format) != 0) t.heads = 1;
    return;
  }
  t.width = trial.pick({128, 512, 8 * trial.size(1, 128)});
  t.out_format =
      trial.pick<mla_format>({draw_plain_format(trial), MLA_FORMAT_E4M3, MLA_FORMAT_E2M1});
  t.has_head_weights = trial.percent(20);
  if (harness::alignment_of(t.out_format) > 1) return;
  t.group_size = draw_block(trial, t.width);
  t.scale_format = trial.pick({MLA_FORMAT_FP32, MLA_FORMAT_E8M0});
  t.scales = static_cast<Scales>(trial.between(0, t.group_size == t.width ? 2 : 1));
  t.amax_floor = trial.pick({0.0F, 1e-10F, 5.0F});
}

harness::TransformShape draw_transform(Trial& trial, int d_rope) {
  harness::TransformShape t{.heads = trial.size(1, 4 + trial.scale / 4),
                            .format = draw_plain_format(trial)};
  draw_target(trial, t);
  if (trial.percent(40)) {
    t.heads = 1;
    t.ratio = trial.size(1, 8 + trial.scale);
    t.pooling = trial.pick({Pooling::kNone, Pooling::kPlain, Pooling::kOverlapping});
    t.drafts = trial.size(0, 8);
    t.has_pool_bias = trial.percent(50);
  }
  t.norm = trial.between(MLA_NORM_NONE, MLA_NORM_LAYER);
  t.norm_width = trial.percent(70) ? 0 : 8 * trial.between(1, t.width / 8);
  t.weight_format = trial.percent(70) ? draw_plain_format(trial) : 0;
  if (d_rope <= t.width && trial.percent(60)) {
    t.turn = trial.pick({MLA_TURN_LAST, MLA_TURN_FIRST});
    t.inverse = trial.percent(30);
    if (128 % d_rope == 0 && t.width % d_rope == 0) t.pairing = trial.between(0, 1);
  }
  if (trial.percent(30)) t.hadamard = draw_block(trial, t.width);
  return t;
}

}  // namespace

void try_prepare(Trial& trial) {
  harness::PrepareShape shape{
      .q_lens = std::vector(trial.size(1, 3 + trial.scale / 8), trial.size(1, 4)),
      .transforms = {},
      .d_rope = trial.pick({64, 64, 8 * trial.between(2, 16)}),
      .cos_sin_format = draw_plain_format(trial),
      .layout = trial.layout(false)};
  const bool is_ragged = trial.percent(50);
  for (int& length : shape.q_lens) {
    if (is_ragged) length = trial.size(&length == shape.q_lens.data() ? 1 : 0, 10 + trial.scale);
    shape.first_positions.push_back(trial.size(0, 300));
  }
  for (int count = trial.size(1, 6); count > 0; --count)
    shape.transforms.push_back(draw_transform(trial, shape.d_rope));
  harness::PrepareCase host(shape);

  // A negative slot or state index is no fault, so those arrays are only ever ruined.
  mla_pool& pool = host.pools[0];
  trial.harm({{numbers_of(host, host.args.positions), 1 << 30, 0},
              {numbers_of(host, host.transforms[0].slots), host.caches[0].num_pages * 16, 0},
              {numbers_of(host, pool.state_indices), pool.states, 0},
              {numbers_of(host, pool.q_offsets), host.args.tokens + 1, MLA_FAULT_Q_OFFSETS}});
  run_on_device(trial, host, MLA_OK);
  trial.checked.push_back("prepare");
  trial.judge([&](bool /*is_harmed*/) {
    const harness::Accuracy accuracy = host.measure();
    EXPECT_TRUE(accuracy.passed()) << accuracy.describe();
  });
}

}  // namespace mla::test
