// What requests have to do with each other: shared prefixes, and batch-invariant mode.
#include <cmath>

#include "src/harness/replay.hpp"
#include "tests/tester.hpp"

namespace mla::test {
namespace {

TEST_P(KernelTest, SharedPrefixes) {
  const std::vector<harness::Group> groups{{3, 200}, {0, 9}, {1, 0}, {2, 64}};
  const std::vector lengths{300, 204, 270, 50, 68, 140};
  check({.kv_lens = lengths, .heads = 8, .groups = groups});
  check({.kv_lens = lengths,
         .q_len = 4,
         .heads = 6,
         .kv_heads = 2,
         .page_size = 16,
         .causal = true,
         .split_q = true,
         .csr = true,
         .sinks = true,
         .max_logits = true,
         .tree = true,
         .groups = groups});
  check({.kv_lens = lengths,
         .q_lens = {1, 4, 0, 2, 3, 1},
         .heads = 3,
         .causal = true,
         .layout = Layout::kMisaligned,
         .groups = groups});
}

TEST_P(KernelTest, SharedPrefixEndsInsideAShuffledPage) {
  RandomCase host({.kv_lens = {70, 45},
                   .heads = 4,
                   .page_size = 32,
                   .format = MLA_FORMAT_FP8_132_SHUFFLED,
                   .groups = {{2, 41}}});
  if (accepts(host)) check(host);
}

TEST_P(KernelTest, LongPrefixOfManyRequests) {
  const int requests = is_simulated() ? 5 : 32;
  const int shared = compute_units() * 16;
  check({.kv_lens = mixed_lengths(requests, shared, shared + 100), .groups = {{requests, shared}}},
        4);
}

TEST_P(KernelTest, SharedKeysAreReadThroughTheFirstRequestAlone) {
  RandomCase host(fitted({.kv_lens = {200, 150}, .heads = 4, .groups = {{2, 128}}}));
  RandomCase blinded = host;
  blinded.page_entry(1, 0) = blinded.page_entry(1, 1) = -1;
  const DeviceCase device(client(), blinded, kernel());
  device.plan();
  device.attend();
  check_results(device, host);
}

TEST_P(KernelTest, SharedPrefixIsOnlyAHint) {
  const Shape shape{.kv_lens = {200, 150}, .q_len = 2, .heads = 4, .groups = {{2, 128}}};
  for (const auto change :
       {+[](Shape& s) { s.layout = Layout::kPadded; }, +[](Shape& s) { s.prefill = true; },
        +[](Shape& s) { s.mask = MLA_MASK_WINDOW; }, +[](Shape& s) { s.topk = 20; }}) {
    Shape changed = shape;
    change(changed);
    check(changed);
  }
}

// The few values of e5m2 would all round the same way, twice.
TEST_P(KernelTest, SinksAndAPrefixRoundALoneKeyOnce) {
  RandomCase host({.kv_lens = {1, 1, 1, 1},
                   .format = MLA_FORMAT_E5M2,
                   .sinks = true,
                   .groups = {{2, 1}, {2, 0}}});
  if (!accepts(host)) return;
  host.view<float>(Array::kSinks)[0] = INFINITY;
  host.view<float>(Array::kSinks)[1] = -INFINITY;
  check(host);
  HostCase plain = host;
  plain.bytes(Array::kPrefixOffsets).clear();
  check(plain);
  EXPECT_TRUE(std::ranges::equal(host.view<uint16_t>(Array::kOut),
                                 plain.view<uint16_t>(Array::kOut),
                                 [](int a, int b) { return a == b || ((a | b) & 0x7fff) == 0; }));
}

TEST_P(KernelTest, PlansServeCallsWithAndWithoutAPrefix) {
  RandomCase host(fitted({.kv_lens = {400, 350}, .heads = 4, .groups = {{2, 320}}}));
  DeviceCase device(client(), host, kernel());
  const std::array<const mla_shared_prefix*, 2> choices{device.args.prefix, nullptr};
  for (const size_t planned : {0, 1}) {
    device.plan_buffer().fill(harness::kPoison);
    device.poison_results();
    device.args.prefix = choices[planned];
    device.plan();
    device.args.prefix = choices[1 - planned];
    device.attend();
    check_results(device, host);
  }
}

TEST_P(KernelTest, PrefixFaults) {
  for (const auto& [array, index, value] : {std::tuple{Array::kPrefixOffsets, 1, INT_MAX},
                                            {Array::kPrefixOffsets, 0, 1},
                                            {Array::kPrefixOffsets, 2, 2},
                                            {Array::kPrefixLengths, 0, -1},
                                            {Array::kPrefixLengths, 0, 160},
                                            {Array::kPrefixLengths, 1, INT_MAX}}) {
    RandomCase host(fitted({.kv_lens = {200, 150, 10}, .heads = 2, .groups = {{2, 128}, {1, 0}}}));
    host.view<int32_t>(array)[index] = value;
    run(host);
    EXPECT_NE(client().take_faults() & MLA_FAULT_PREFIX, 0U) << index << ", " << value;
  }
}

class InvarianceTest : public AnyKernelTest {
 protected:
  // Runs some of a ragged case's requests alone, and compares their bits with those in the batch.
  void expect_invariant(Shape shape, const std::vector<int>& requests) const {
    shape.invariant = true;
    for (RandomCase& host : forms(shape)) {
      SCOPED_TRACE(testing::Message() << "cache format " << host.cache.format);
      check(host, 0, 4);
      RandomCase alone = host;
      const DeviceCase device(client(), host, kernel());
      for (const int request : requests) {
        device.poison_results();
        attend_alone(host, device, request);
        device.download_results(alone);
        const std::span offsets = host.view<int32_t>(Array::kQOffsets);
        for (const Array array : {Array::kOut, Array::kLse}) {
          const size_t token_bytes = host.bytes(array).size() / host.args.q_tokens;
          const auto own = [&](RandomCase& results) {
            return results.view<std::byte>(array).subspan(offsets[request] * token_bytes,
                                                          shape.q_lens[request] * token_bytes);
          };
          EXPECT_TRUE(std::ranges::equal(own(host), own(alone))) << "request " << request;
        }
      }
    }
  }

 private:
  // As a uniform call of one request, whose arrays start where the request's rows do.
  void attend_alone(RandomCase& host, const DeviceCase& device, int request) const {
    const std::span offsets = host.view<int32_t>(Array::kQOffsets);
    const ptrdiff_t token = offsets[request];
    mla_attention_args args = device.args;
    const auto skip = [&](Array array) {
      return device.buffer(array).data() + token * (device.buffer(array).size() / args.q_tokens);
    };
    args.q = skip(Array::kQ);
    args.out = skip(Array::kOut);
    args.lse = reinterpret_cast<float*>(skip(Array::kLse));
    mla_keys keys = device.keys;
    mla_selection selection = device.selection;
    if (args.keys != nullptr) {
      keys.offsets += request;
      args.keys = &keys;
    } else {
      args.kv_lens += request;
      args.page_table += request * args.page_table_len;
    }
    if (args.selection != nullptr) {
      selection.indices += token * selection.topk;
      args.selection = &selection;
    }
    args.batch = 1;
    args.q_len = offsets[request + 1] - offsets[request];
    args.q_offsets = nullptr;
    args.q_tokens = 0;
    attend(client(), host, args);
  }
};

TEST_P(InvarianceTest, EdgeOfDecodingAloneAndInABatch) {
  const int batch = is_simulated() ? 5 : 32;
  Shape shape{.kv_lens = mixed_lengths(batch, 1, 900),
              .q_lens = mixed_lengths(batch, 1, 3),
              .causal = true};
  shape.kv_lens[1] = is_simulated() ? 1500 : 20000;
  shape.kv_lens[2] = 0;
  for (const int heads : {4, is_simulated() ? 20 : 128}) {
    shape.heads = heads;
    shape.kv_heads = heads == 4 ? 2 : 1;
    expect_invariant(shape, {0, 1, 2, batch - 1});
  }
}

TEST_P(InvarianceTest, DensePrefill) {
  const Shape shape{.kv_lens = {333, 900, 70},
                    .q_lens = {150, 5, 70},
                    .heads = 2,
                    .causal = true,
                    .prefill = true,
                    .sinks = true};
  expect_invariant(shape, {0, 1, 2});
}

TEST_P(InvarianceTest, Window) {
  const Shape shape{.kv_lens = {333, 1900},
                    .q_lens = {1, 3},
                    .heads = 4,
                    .mask = MLA_MASK_WINDOW,
                    .window_left = 700};
  expect_invariant(shape, {0, 1});
}

TEST_P(InvarianceTest, Sparse) {
  const int batch = is_simulated() ? 3 : 40;
  for (const bool prefill : {false, true}) {
    expect_invariant({.kv_lens = std::vector(batch, 700),
                      .q_lens = mixed_lengths(batch, 1, prefill ? 6 : 2),
                      .heads = is_simulated() ? 4 : 64,
                      .prefill = prefill,
                      .topk = 520,
                      .holes = 0.05},
                     {0, batch - 1});
  }
}

TEST_P(InvarianceTest, MoreRequestsThanOneLaunchTakes) {
  Shape shape{.kv_lens = mixed_lengths(140, 0, 3), .q_lens = std::vector(140, 1), .heads = 1};
  shape.kv_lens[5] = shape.kv_lens[135] = 600;
  expect_invariant(shape, {5, 135});
}

INSTANTIATE_TEST_SUITE_P(Table, InvarianceTest,
                         testing::ValuesIn(kernels_of(MLA_OPERATOR_ATTENTION)), name_of);

TEST_P(KernelTest, InvariantBitsDoNotDependOnThePlan) {
  const Shape shape =
      fitted({.kv_lens = {1500, 700}, .heads = 4, .max_logits = true, .invariant = true});
  RandomCase host(shape);
  check(host);
  const DeviceCase planner(client(), RandomCase(fitted({.kv_lens = {90, 2000}, .heads = 4})),
                           kernel());
  planner.plan();
  RandomCase stale(shape);
  DeviceCase device(client(), stale, kernel());
  device.args.plan = planner.args.plan;
  device.attend();
  device.download_results(stale);
  for (const Array array : harness::kResults) EXPECT_EQ(stale.bytes(array), host.bytes(array));
}

TEST_P(AnyKernelTest, InvariantAndSharedCallsReplayInAGraph) {
  for (const Shape& shape : {Shape{.kv_lens = {400, 350}, .heads = 4, .invariant = true},
                             Shape{.kv_lens = {400, 350}, .heads = 4, .groups = {{2, 256}}}}) {
    if (!shape.groups.empty() && std::string_view(kernel()).ends_with("_prefill")) continue;
    for (RandomCase& host : forms(shape)) {
      const DeviceCase device(client(), host, kernel());
      const harness::Replay replay = harness::record(client(), [&] {
        device.plan();
        device.attend();
      });
      for (int round = 0; round < 2; ++round) {
        host.draw_queries();
        device.upload(host, Array::kQ);
        replay();
        check_results(device, host);
      }
    }
  }
}

}  // namespace
}  // namespace mla::test
