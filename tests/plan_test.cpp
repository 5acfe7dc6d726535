// Plans that are absent, stale or garbage, and steps replayed from a graph.
#include <algorithm>
#include <thread>

#include "src/harness/replay.hpp"
#include "tests/tester.hpp"

namespace mla::test {
namespace {

void grow(RandomCase& host, const DeviceCase& device, int tokens) {
  for (int request = 0; request < host.args.batch; ++request) {
    for (int token = 0; token < tokens; ++token) host.append(request);
  }
  host.draw_queries();
  for (const Array array : {Array::kQ, Array::kCache, Array::kKvLens, Array::kPageTable})
    device.upload(host, array);
  device.poison_results();
}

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

TEST_P(KernelTest, GraphReplaysAsLengthsGrow) {
  for (const bool replans : {true, false}) {
    SCOPED_TRACE(replans ? "replanning" : "with the first plan");
    RandomCase host(
        fitted({.kv_lens = {60, 250, 0}, .q_len = 2, .heads = 12, .causal = true, .room = 70}));
    const DeviceCase device(client(), host, kernel());
    device.plan();
    const harness::Replay step = harness::record(client(), [&] {
      if (replans) device.plan();
      device.attend();
    });
    for (const int tokens : {0, 1, 3, 1, 65}) {
      grow(host, device, tokens);
      step();
      check_results(device, host);
    }
  }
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

TEST_P(KernelTest, APlanForAnotherBatchIsOnlySlower) {
  const Shape shapes[] = {
      {.kv_lens = {900, 40, 300}},
      {.kv_lens = {10, 200, 0, 70, 64, 1, 130, 5}},
      {.kv_lens = {100, 260}, .q_lens = {6, 1}, .heads = 48, .kv_heads = 2, .causal = true}};
  for (const Shape& planned : shapes) {
    const DeviceCase planner(client(), RandomCase(fitted(planned)), kernel());
    planner.plan();
    for (const Shape& used : shapes) {
      RandomCase host(fitted(used));
      DeviceCase device(client(), host, kernel());
      device.args.plan = planner.args.plan;
      device.attend();
      check_results(device, host);
    }
  }
}

// One worker gets far more than the others, who do not wait for it forever.
TEST_P(KernelTest, BitsRepeatWhenAPlanIsFarOutOfDate) {
  const int planned = compute_units() * 64;
  for (const int heads : {2, 72}) {
    if (heads > 2 && compute_units() < 64) break;
    const DeviceCase planner(client(), RandomCase(fitted({.kv_lens = {planned}, .heads = heads})),
                             kernel());
    planner.plan();
    RandomCase host(fitted({.kv_lens = {planned * 3}, .heads = heads}));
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

TEST_P(KernelTest, AGarbagePlanIsRightOrRaisesTheFlag) {
  for (const int topk : {0, 130}) {
    RandomCase host(
        fitted({.kv_lens = {200, 0, 70}, .q_len = 2, .heads = 4, .kv_heads = 2, .topk = topk}));
    const DeviceCase device(client(), host, kernel());
    std::mt19937 random(1);
    std::vector<std::array<int32_t, 4>> words(device.plan_buffer().size() / 16);
    device.plan();
    device.plan_buffer().read(std::as_writable_bytes(std::span(words)));
    const int32_t counter = words[0].back();
    int right = 0;
    int flagged = 0;
    for (const uint32_t range : {1U, 2U, 5U, 1U << 31, ~0U}) {
      for (const bool sorted : {false, true}) {
        for (auto& four : words) {
          std::ranges::generate(four, [&] { return static_cast<int32_t>(random() % range); });
          if (sorted) four.back() = counter;
        }
        if (sorted) std::sort(words.begin(), words.begin() + std::min(2 * compute_units(), 512));
        device.plan_buffer().write(std::as_bytes(std::span(words)));
        device.poison_results();
        device.attend();
        const uint32_t faults = client().take_faults();
        if (faults == 0) check_results(device, host);
        right += faults == 0 ? 1 : 0;
        flagged += faults == MLA_FAULT_PLAN ? 1 : 0;
      }
    }
    EXPECT_GT(right, 0);
    EXPECT_GT(flagged, 0);
    EXPECT_EQ(right + flagged, 10);
  }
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

}  // namespace
}  // namespace mla::test
