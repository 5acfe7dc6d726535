// Timing mla_prepare beside a copy of its bytes, as a prefill's epilogue, and in a whole layer's
// step beside its selection and attention.
#include "src/cli/layer_rows.hpp"
#include "src/cli/rotation.hpp"
#include "src/harness/select_case.hpp"

namespace mla::cli {
namespace {

constexpr int kCheckedTransformRows = 64;

// Keeps the accuracy that fails, or else the first.
void join(harness::Accuracy& first, const harness::Accuracy& other) {
  if (first.passed() && !other.passed()) first = other;
}

// A pool changes its state, so only the first run of a call can be compared with the reference.
harness::Accuracy check_once(const harness::Client& client, harness::PrepareCase& host) {
  harness::OnDevice<harness::PrepareCall> device(client, host);
  device.run();
  device.download_results(host);
  return host.measure(kCheckedTransformRows);
}

}  // namespace

Timing time_prepare(const harness::Client& client, const harness::PrepareShape& shape) {
  const harness::TransformShape& t = shape.transforms[0];
  const double most_bytes =
      8.0 * shape.q_lens[0] * static_cast<double>(shape.q_lens.size()) * t.heads * t.width;
  count_copies(client, most_bytes, most_bytes);

  harness::PrepareCase host(shape);
  Timing timing;
  timing.work.bytes = host.moved_bytes();
  timing.accuracy = check_once(client, host);
  const int count = count_copies(client, timing.work.bytes, timing.work.bytes);
  timing.seconds = Rotation(client, host, count).time_whole(host);
  timing.yardstick = {"a copy of its bytes", time_copy(client, timing.work.bytes, count)};
  return timing;
}

// The yardstick's epilogue reads the attention's output too, some of which L2 still has.
void time_epilogue(const harness::Client& client, const harness::Shape& shape,
                   const harness::RandomCase& host, const Copies& copies, Timing& timing) {
  harness::TransformShape transform = transform_of(Rows::kOutput, shape.heads);
  transform.width = shape.d_v;
  harness::PrepareCase epilogue(
      step_of(static_cast<int>(shape.kv_lens.size()), shape.q_len, shape.kv_lens[0], {transform}));
  std::ranges::copy(host.bytes(harness::Array::kOut),
                    epilogue.view<std::byte>(epilogue.transforms[0].values).begin());
  harness::OnDevice<harness::PrepareCall> device(client, epilogue);
  const auto count = static_cast<int>(copies.size());
  timing.yardstick = {"mla_prefill and then mla_prepare", time_calls(client, count, [&](int turn) {
                        copies[turn % count].attend();
                        device.transforms[0].values = copies[turn % count].args.out;
                        device.run();
                      })};
  harness::OnDevice<harness::PrepareCall> fresh(client, epilogue);
  timing.seconds = time_calls(client, count, [&](int turn) {
    harness::check(fresh.call_after(client, copies[turn % count].args));
  });
  fresh.download_results(epilogue);
  // A kernel that applies the epilogue splits no keys, so its output differs in the last bits.
  harness::Accuracy accuracy = epilogue.measure(kCheckedTransformRows);
  accuracy.out_limit = timing.accuracy.out_limit;
  join(timing.accuracy, accuracy);
}

// Each call has data of its own, and is checked by itself.
Timing time_layer(const harness::Client& client, const harness::Shape& given, const char* kernel) {
  constexpr int kWindow = 128;
  const auto batch = static_cast<int>(given.kv_lens.size());
  harness::Shape scored{.kv_lens = given.kv_lens,
                        .q_len = given.q_len,
                        .heads = kLayerIndexHeads,
                        .format = MLA_FORMAT_FP8_132,
                        .causal = true,
                        .e4m3_q = true,
                        .uneven = false,
                        .topk = given.topk,
                        .fp8_products = given.fp8_products};
  for (int& length : scored.kv_lens) length = std::max(length / kLayerRatio, 1);
  const harness::Shape attended{.kv_lens = scored.kv_lens,
                                .q_len = given.q_len,
                                .heads = given.heads,
                                .d_qk = 512,
                                .format = MLA_FORMAT_FP8_584,
                                .uneven = false,
                                .sinks = true,
                                .second = {.format = MLA_FORMAT_FP8_584, .topk = given.topk},
                                .mask = MLA_MASK_WINDOW,
                                .window_left = kWindow - 1};
  Timing timing;
  timing.work = Work(attended, attended.kv_lens);
  const double entries = 1.0 * batch * std::ranges::max(scored.kv_lens);
  timing.work.bytes += entries * Work::token_bytes(scored);
  const int count =
      count_copies(client, entries * (2 * Work::token_bytes(attended) + Work::token_bytes(scored)),
                   timing.work.bytes);

  // One call follows each of the two rounds of projections, and one the attention.
  std::deque<harness::PrepareCase> hosts;
  std::deque<Rotation<harness::PrepareCall>> prepares;
  using enum Rows;
  for (const std::vector<Rows>& all :
       {std::vector{kLatent, kKey, kEntry, kIndexEntry}, {kQuery, kIndexQuery}, {kOutput}}) {
    std::vector<harness::TransformShape> transforms;
    transforms.reserve(all.size());
    for (const Rows rows : all)
      transforms.push_back(
          transform_of(rows, rows == kIndexQuery ? kLayerIndexHeads : given.heads));
    harness::PrepareCase& host =
        hosts.emplace_back(step_of(batch, given.q_len, given.kv_lens[0], transforms));
    join(timing.accuracy, check_once(client, host));
    prepares.emplace_back(client, host, count);
    timing.work.bytes += host.moved_bytes();
  }
  harness::SelectCase selection(scored, {.ratio = kLayerRatio});
  Rotation selections(client, selection, count);
  harness::RandomCase attention(attended);
  std::deque<harness::DeviceCase> attentions;
  for (int index = 0; index < count; ++index)
    attentions.emplace_back(client, attention, kernel, index > 0 ? &attentions.front() : nullptr);
  timing.kernel = attentions.front().kernel();
  timing.plan_seconds = time_calls(client, 1, [&](int) { attentions.front().plan(); });

  const auto select_and_attend = [&](int turn) {
    selections.queue(turn);
    attentions[turn % count].attend();
  };
  timing.yardstick = {"its selection and attention", time_calls(client, count, select_and_attend)};
  timing.seconds = time_calls(client, count, [&](int turn) {
    prepares[0].queue(turn);
    prepares[1].queue(turn);
    select_and_attend(turn);
    prepares[2].queue(turn);
  });

  const harness::Accuracy prepared = timing.accuracy;
  attentions.back().download_results(attention);
  timing.accuracy = harness::measure(attention, 2);
  selections.download_results(selection);
  join(timing.accuracy, selection.measure(selection.needs(client).kernel, 2));
  join(timing.accuracy, prepared);
  return timing;
}

}  // namespace mla::cli
