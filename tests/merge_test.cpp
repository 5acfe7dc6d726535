// mla_merge, alone and as the end of a chunked or a context-parallel call.
#include <cmath>
#include <deque>

#include "src/harness/transfer.hpp"
#include "tests/tester.hpp"

namespace mla::test {
namespace {

using harness::Buffer;
using harness::download;
using harness::upload;

// Results for the rows of a case, with room for `count` states.
struct Stack {
  Stack(const harness::Client& client, const DeviceCase& device, int count)
      : out_bytes(device.buffer(Array::kOut).size()),
        lse_bytes(device.buffer(Array::kLse).size()),
        out(client, count * out_bytes),
        lse(client, count * lse_bytes) {
    states.format = MLA_FORMAT_BF16;
    states.count = count;
    states.out = out.data();
    states.lse = reinterpret_cast<float*>(lse.data());
  }

  mla_attention_args into(int index, mla_attention_args args) const {
    args.out = out.data() + index * out_bytes;
    args.lse = reinterpret_cast<float*>(lse.data() + index * lse_bytes);
    args.sinks = nullptr;
    return args;
  }

  size_t out_bytes;
  size_t lse_bytes;
  Buffer out;
  Buffer lse;
  mla_states states = MLA_STATES_INIT;
};

// Into a case's own results.
void merge(const harness::Client& client, RandomCase& host, const DeviceCase& device,
           const Stack& stack) {
  const mla_states* inputs = &stack.states;
  mla_merge_args args = MLA_MERGE_ARGS_INIT;
  args.batch = device.args.batch;
  args.q_len = device.args.q_len;
  args.heads = device.args.heads;
  args.d_v = host.reference().d_v();
  args.inputs = 1;
  args.states = &inputs;
  args.out = device.args.out;
  args.lse = device.args.lse;
  args.sinks = device.args.sinks;
  harness::check(mla_merge(client.context(), &args, client.stream()));
}

TEST_P(AnyKernelTest, EdgeOfChunksThatAreMerged) {
  const int cached = is_simulated() ? 256 : 3072;
  constexpr int kNew = 64;
  for (RandomCase& host : forms({.kv_lens = {cached + kNew, kNew + 5},
                                 .q_len = kNew,
                                 .heads = 2,
                                 .causal = true,
                                 .prefill = true,
                                 .sinks = true})) {
    const DeviceCase device(client(), host, kernel());
    const Stack stack(client(), device, 3);
    // Two chunks of the cached keys, one of them empty for the short request, and the new keys.
    const std::vector<std::vector<int32_t>> starts{{0, 0}, {100, 5}, {cached, 5}};
    const std::vector<std::vector<int32_t>> lengths{{100, 5}, {cached - 100, 0}, {kNew, kNew}};
    for (int chunk = 0; chunk < 3; ++chunk) {
      const Buffer start = upload(client(), starts[chunk]);
      const Buffer length = upload(client(), lengths[chunk]);
      mla_attention_args args = stack.into(chunk, device.args);
      args.kv_starts = reinterpret_cast<int32_t*>(start.data());
      args.kv_lens = reinterpret_cast<int32_t*>(length.data());
      args.mask = chunk == 2 ? MLA_MASK_CAUSAL : MLA_MASK_NONE;
      attend(client(), host, args);
      EXPECT_EQ(client().take_faults(), 0U);
    }
    merge(client(), host, device, stack);
    check_results(device, host, 0, 40);
  }
}

// With runs of a page, a rank's page table is every third entry of the whole one.
TEST_P(KernelTest, RanksAndMergeEqualOnePass) {
  constexpr int kRanks = 3;
  constexpr int kRun = 16;
  constexpr int kLength = 200;
  RandomCase host(
      fitted({.kv_lens = {kLength}, .q_len = 40, .heads = 1, .page_size = kRun, .causal = true}));
  const DeviceCase device(client(), host, kernel());
  const Stack stack(client(), device, kRanks);
  for (int rank = 0; rank < kRanks; ++rank) {
    std::vector<int32_t> pages;
    std::vector<int32_t> own{0};
    for (int first = rank * kRun; first < kLength; first += kRanks * kRun) {
      pages.push_back(host.page_entry(0, first / kRun));
      own[0] += std::min(kRun, kLength - first);
    }
    const Buffer table = upload(client(), pages);
    const Buffer length = upload(client(), own);
    const mla_partition partition{sizeof partition, kRanks, rank, kRun, device.args.kv_lens};
    mla_attention_args args = stack.into(rank, device.args);
    args.partition = &partition;
    args.page_table = reinterpret_cast<int32_t*>(table.data());
    args.page_table_len = std::ssize(pages);
    args.kv_lens = reinterpret_cast<int32_t*>(length.data());
    attend(client(), host, args);
    EXPECT_EQ(client().take_faults(), 0U);
  }
  merge(client(), host, device, stack);
  check_results(device, host);
}

// On the CPU, and on the GPU if there is one. States are FP32 unless a test says otherwise.
class Merge : public testing::TestWithParam<mla_backend> {
 protected:
  struct Input {
    Buffer out;
    Buffer lse;
    mla_states states = MLA_STATES_INIT;
  };

  template <class T = float>
  mla_states& add(const std::vector<T>& out, const std::vector<float>& lse,
                  mla_format format = MLA_FORMAT_FP32) {
    Input& input = inputs_.emplace_back(upload(client_, out), upload(client_, lse));
    input.states.format = format;
    input.states.out = input.out.data();
    input.states.lse = reinterpret_cast<float*>(input.lse.data());
    pointers_.push_back(&input.states);
    return input.states;
  }

  // Into the first input.
  mla_merge_args in_place(int heads, int d_v) const {
    mla_merge_args args = MLA_MERGE_ARGS_INIT;
    args.batch = 1;
    args.heads = heads;
    args.d_v = d_v;
    args.inputs = static_cast<int>(pointers_.size());
    args.states = pointers_.data();
    args.out = inputs_[0].out.data();
    args.lse = reinterpret_cast<float*>(inputs_[0].lse.data());
    return args;
  }

  mla_status run(const mla_merge_args& args) const {
    return mla_merge(client_.context(), &args, client_.stream());
  }

  harness::Client client_{GetParam()};
  std::deque<Input> inputs_;
  std::vector<const mla_states*> pointers_;
};

TEST_P(Merge, EdgeOfEmptyStates) {
  add({NAN, 5, NAN, 1}, {-INFINITY, 2, INFINITY, 1e4F});
  add({NAN, NAN, 7, 9}, {-INFINITY, -INFINITY, -1e4F, -1e4F});
  ASSERT_EQ(run(in_place(4, 1)), MLA_OK) << mla_last_error();
  EXPECT_EQ(download<float>(inputs_[0].out), (std::vector<float>{0, 5, 7, 1}));
  EXPECT_EQ(download<float>(inputs_[0].lse), (std::vector<float>{-INFINITY, 2, -1e4F, 1e4F}));
}

TEST_P(Merge, ManyStatesInMixedFormatsAndLayouts) {
  constexpr int kHeads = 21;
  constexpr int kCount = 100;
  for (const int d_v : {512, 72, 5}) {
    inputs_.clear();
    pointers_.clear();
    std::mt19937 random(d_v);
    std::normal_distribution<float> normal;
    std::vector<double> sums(size_t{kHeads} * d_v);
    std::vector<double> weights(kHeads);
    // The 16-bit states are [heads, count, d_v], and their LSE [heads, count].
    const auto draw = [&](int count, mla_format format) {
      std::vector<float> values(size_t{kHeads} * count * d_v);
      std::vector<uint16_t> bits(values.size());
      std::vector<float> lse(size_t{kHeads} * count);
      std::ranges::generate(lse, [&] { return 3 * normal(random); });
      for (size_t row = 0; row < lse.size(); ++row) weights[row / count] += std::exp(lse[row]);
      for (size_t i = 0; i < values.size(); ++i) {
        values[i] = static_cast<float>(static_cast<int>(random() % 255) - 127) / 16;
        if (format != MLA_FORMAT_FP32) bits[i] = reference::bits_of(format, values[i]);
        sums[i / d_v / count * d_v + i % d_v] += std::exp(lse[i / d_v]) * values[i];
      }
      mla_states& states = format == MLA_FORMAT_FP32 ? add(values, lse) : add(bits, lse, format);
      states.count = states.lse_strides.head = count;
      states.out_strides.head = int64_t{count} * d_v;
      states.out_step = d_v;
      states.lse_step = 1;
    };
    draw(1, MLA_FORMAT_FP32);
    draw(kCount, MLA_FORMAT_BF16);
    draw(3, MLA_FORMAT_FP16);
    ASSERT_EQ(run(in_place(kHeads, d_v)), MLA_OK) << mla_last_error();
    const std::vector out = download<float>(inputs_[0].out);
    const std::vector lse = download<float>(inputs_[0].lse);
    for (size_t i = 0; i < out.size(); ++i)
      ASSERT_NEAR(out[i], sums[i] / weights[i / d_v], 1e-4) << i;
    for (int head = 0; head < kHeads; ++head) EXPECT_NEAR(lse[head], std::log(weights[head]), 1e-5);
  }
}

TEST_P(Merge, RoundsAsAsked) {
  add({1 + 3.0F / 512}, {0});
  const Buffer out(client_, sizeof(uint16_t));
  for (const auto& [format, rounding, bits] :
       {std::tuple{MLA_FORMAT_BF16, MLA_ROUND_NEAREST_EVEN, 0x3f81},
        {MLA_FORMAT_BF16, MLA_ROUND_TRUNCATE, 0x3f80},
        {MLA_FORMAT_FP16, MLA_ROUND_NEAREST_EVEN, 0x3c06}}) {
    mla_merge_args args = in_place(1, 1);
    args.out = out.data();
    args.lse = nullptr;
    args.out_format = format;
    args.out_rounding = rounding;
    ASSERT_EQ(run(args), MLA_OK) << mla_last_error();
    EXPECT_EQ(download<uint16_t>(out)[0], bits);
  }
}

TEST_P(Merge, RefusesBadArgumentsAndWritesNothing) {
  add({1, 2}, {0, 0});
  mla_states& second = add({3, 4}, {0, 0});
  const auto expect_refusal = [&](const char* message,
                                  const std::function<void(mla_merge_args&)>& change) {
    const mla_states saved = second;
    mla_merge_args args = in_place(2, 1);
    change(args);
    EXPECT_EQ(run(args), MLA_ERROR_INVALID_ARGUMENT);
    EXPECT_PRED_FORMAT2(testing::IsSubstring, message, mla_last_error());
    second = saved;
  };
  expect_refusal("inputs is 0", [](auto& a) { a.inputs = 0; });
  expect_refusal("inputs is 33; it must be at most 32. Give evenly",
                 [](auto& a) { a.inputs = 33; });
  expect_refusal("states is NULL", [](auto& a) { a.states = nullptr; });
  expect_refusal("out is NULL", [](auto& a) { a.out = nullptr; });
  expect_refusal("d_v is 1025", [](auto& a) { a.d_v = 1025; });
  expect_refusal("out is states[0]->out; to merge in place",
                 [](auto& a) { a.out_format = MLA_FORMAT_BF16; });
  expect_refusal("lse is states[0]->lse; to merge in place",
                 [](auto& a) { a.lse_strides.head = 2; });
  expect_refusal("states[1]->lse is NULL", [&](auto&) { second.lse = nullptr; });
  expect_refusal("states[1]->format is 3", [&](auto&) { second.format = MLA_FORMAT_E4M3; });
  expect_refusal("states[1]->out_step is -1", [&](auto&) { second.out_step = -1; });
  EXPECT_EQ(download<float>(inputs_[0].out), (std::vector<float>{1, 2}));
}

INSTANTIATE_TEST_SUITE_P(Backends, Merge, testing::Values(MLA_BACKEND_CPU, MLA_BACKEND_AUTO),
                         [](const auto& test) {
                           return test.param == MLA_BACKEND_CPU ? "Cpu" : "Auto";
                         });

}  // namespace
}  // namespace mla::test
