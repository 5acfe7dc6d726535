// Plans that are absent, shared or stale.
#include <algorithm>
#include <thread>
#include <utility>

#include "src/harness/replay.hpp"
#include "src/harness/transfer.hpp"
#include "tests/tester.hpp"

namespace mla::test {
namespace {

TEST_P(KernelTest, PlansForItself) {
  RandomCase host(fitted({.kv_lens = {500, 30}}));
  DeviceCase device(client(), host, kernel());
  device.args.plan = nullptr;
  device.attend();
  check_results(device, host);
}

TEST_P(KernelTest, PlansFromShapesAndLengthsAlone) {
  RandomCase host(fitted({.kv_lens = {500, 30}}));
  const DeviceCase device(client(), host, kernel());
  mla_cache cache = device.cache;
  cache.data = nullptr;
  cache.num_pages = 0;
  mla_attention_args args = device.args;
  args.cache = &cache;
  args.q = args.out = args.workspace = nullptr;
  args.page_table = nullptr;
  args.page_table_len = 0;
  ASSERT_EQ(mla_get_sched_meta(client().context(), &args, client().stream()), MLA_OK)
      << mla_last_error();
  device.attend();
  check_results(device, host);
}

// Back to back, launches overlap, and each layer's partial results overwrite the last one's.
TEST_P(KernelTest, LayersShareAPlanAndAWorkspace) {
  RandomCase first_host(fitted({.kv_lens = {compute_units() * 40, 100}, .heads = 8}));
  RandomCase second_host = first_host;
  second_host.draw_queries();
  const DeviceCase first(client(), first_host, kernel());
  const DeviceCase second(client(), second_host, kernel(), &first);
  harness::record(client(), [&] {
    first.plan();
    for (const DeviceCase* layer : {&first, &second, &first, &second}) layer->attend();
  })();
  check_results(first, first_host);
  check_results(second, second_host);
}

// As when an engine overlaps two micro-batches. Every request is split, and so merged.
TEST_P(KernelTest, TwoStreamsShareAPlan) {
  const bool is_gpu = GetParam().backend != MLA_BACKEND_CPU && !is_simulated();
  const RandomCase drawn(
      fitted({.kv_lens = std::vector(3, is_gpu ? 700 : 150), .heads = is_gpu ? 64 : 2}));
  const DeviceCase planner(client(), drawn, kernel());
  planner.plan();
  const std::vector plan = harness::download<std::byte>(planner.plan_buffer());
  const auto work = [&](bool redraws) {
    const harness::Client own(GetParam().backend, 0, compute_units());
    RandomCase host = drawn;
    if (redraws) host.draw_queries();
    DeviceCase device(own, host, kernel());
    device.args.plan = planner.args.plan;
    device.attend();
    device.download_results(host);
    expect_accurate(host, 4);
    int differing = 0;
    for (int turn = 0; turn < (is_gpu ? 500 : 1); ++turn) {
      device.poison_results();
      for (int layer = 0; layer < (is_gpu ? 10 : 1); ++layer) device.attend();
      differing += device.buffer(Array::kOut).holds(host.bytes(Array::kOut)) ? 0 : 1;
    }
    EXPECT_EQ(differing, 0);
    EXPECT_EQ(own.take_faults(), 0);
  };
  {
    const std::jthread other(work, true);
    work(false);
  }
  EXPECT_TRUE(planner.plan_buffer().holds(plan));
}

// A framework's allocator lends the same memory to other tensors between two calls, and those may
// end anywhere.
TEST_P(KernelTest, AWorkspaceThatWasPartlyOverwritten) {
  if (GetParam().backend == MLA_BACKEND_CPU || is_simulated())
    GTEST_SKIP() << "for kernels that keep counters in the workspace";
  RandomCase host(fitted({.kv_lens = {3000, 500}}));
  const DeviceCase device(client(), host, kernel());
  device.plan();
  device.attend();
  for (size_t byte = 0; byte < sizeof(uint64_t); ++byte) {
    std::vector bytes = harness::download<uint8_t>(device.workspace());
    for (size_t i = byte; i < bytes.size(); i += sizeof(uint64_t)) ++bytes[i];
    device.workspace().write(std::as_bytes(std::span(bytes)));
    device.poison_results();
    device.attend();
    check_results(device, host, 0, 2);
  }
}

// The combine takes another shape as the splits of a work item grow in number.
TEST_P(KernelTest, UnitsOfFewPartsAndOfMany) {
  for (const int parts : {2, 3, 7, 17, 40, 130}) {
    if (parts > compute_units()) break;
    check({.kv_lens = std::vector(compute_units() / parts, parts * 192 - 5),
           .heads = parts < 40 ? 64 : 24,
           .sinks = true,
           .max_logits = true});
  }
}

// Hopper's kernels replace a plan that they find stale. They cannot tell if the requests that trade
// their keys are 128 apart. One worker then gets far more than the others, who do not wait for it
// forever.
TEST_P(KernelTest, BitsRepeatWhenAPlanIsFarOutOfDate) {
  const int planned = compute_units() * 64;
  const bool is_large = compute_units() >= 64;
  for (const auto& [heads, apart] : {std::pair{2, 1}, {72, 1}, {2, 128}, {72, 128}}) {
    if ((heads > 2 || apart > 1) && !is_large) break;
    std::vector lengths(apart + 1, 0);
    lengths.front() = planned;
    lengths.back() = 2 * planned;
    const DeviceCase planner(client(), RandomCase(fitted({.kv_lens = lengths, .heads = heads})),
                             kernel());
    planner.plan();
    lengths.front() += std::exchange(lengths.back(), 0);
    RandomCase host(fitted({.kv_lens = lengths, .heads = heads}));
    DeviceCase device(client(), host, kernel());
    device.args.plan = planner.args.plan;
    device.attend();
    check_results(device, host);
    const auto first = host.bytes(Array::kOut);
    device.poison_results();
    device.attend();
    device.download_results(host);
    EXPECT_TRUE(host.bytes(Array::kOut) == first);
  }
}

// The bits of a split sum depend on the plan, so they show which plan a call followed.
TEST_P(KernelTest, HopperReplacesStalePlansAlike) {
  if (!std::string_view(kernel()).starts_with("hopper")) GTEST_SKIP() << "it follows any plan";
  const auto skewed = [&](int long_request) {
    std::vector lengths(200, 70);
    lengths[long_request] = 20000;
    return fitted({.kv_lens = lengths, .q_len = 2, .heads = 8, .causal = true});
  };
  RandomCase host(skewed(40));
  DeviceCase device(client(), host, kernel());
  std::vector<std::vector<std::byte>> results;
  for (const int long_request : {0, 199}) {
    const DeviceCase planner(client(), RandomCase(skewed(long_request)), kernel());
    planner.plan();
    device.args.plan = planner.args.plan;
    device.poison_results();
    device.attend();
    check_results(device, host, 0, 4);
    results.emplace_back(host.bytes(Array::kOut).begin(), host.bytes(Array::kOut).end());
  }
  EXPECT_TRUE(results[0] == results[1]);
}

TEST_P(KernelTest, ThreadsShareAContext) {
  const auto work = [&](int length) {
    RandomCase host(fitted({.kv_lens = {length, 20}, .heads = 4}));
    const DeviceCase device(client(), host, kernel());
    for (int step = 0; step < 3; ++step) {
      device.plan();
      device.attend();
    }
    check_results(device, host);
  };
  const std::jthread other(work, 150);
  work(270);
}

TEST(Choice, HopperTakesNarrowBlocksForFewRowsOrShortCalls) {
  const harness::Client client(MLA_BACKEND_AUTO);
  if (std::string_view(usable_kernels(client, MLA_OPERATOR_ATTENTION).front()) != "hopper_narrow")
    GTEST_SKIP() << "needs a Hopper GPU";
  const auto chosen = [&](const Shape& shape) {
    RandomCase host(shape);
    return std::string(DeviceCase(client, host, nullptr).kernel());
  };
  const std::vector lengths(client.device().compute_units, 200);
  EXPECT_EQ(chosen({.kv_lens = lengths, .heads = 16}), "hopper_narrow");
  EXPECT_EQ(chosen({.kv_lens = {200}, .heads = 128}), "hopper_narrow");
  EXPECT_EQ(chosen({.kv_lens = lengths, .heads = 64}), "hopper_wgmma");
  EXPECT_EQ(chosen({.kv_lens = {200}, .invariant = true}), "hopper_wgmma");
  EXPECT_EQ(chosen({.kv_lens = {2100, 2500}, .groups = {{2, 2048}}}), "hopper_wgmma");
}

}  // namespace
}  // namespace mla::test
