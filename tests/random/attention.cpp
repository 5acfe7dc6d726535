// Random calls of mla_decode and mla_prefill.
#include <cstring>
#include <map>
#include <numeric>
#include <ranges>

#include "tests/backward_tester.hpp"
#include "tests/random/shapes.hpp"
#include "tests/values.hpp"

namespace mla::test {
namespace {

// As from an older header, which ends after the last field that is set.
template <class... Structs>
void shorten(Structs&... structs) {
  const auto cut = [](auto& given) {
    auto* bytes = reinterpret_cast<char*>(&given);
    size_t size = sizeof given;
    while (size > 8 && std::count(bytes + size - 8, bytes + size, 0) == 8) size -= 8;
    given.struct_size = static_cast<uint32_t>(size);
    std::memset(bytes + size, 0xff, sizeof given - size);
  };
  (cut(structs), ...);
}

class AttentionTrial {
 public:
  AttentionTrial(Trial& trial, bool is_backward)
      : trial_(trial),
        shape_(is_backward ? draw_backward_shape(trial) : draw_attention_shape(trial)),
        host_(shape_) {
    if (is_backward) {
      trial.harm(targets());
      return;
    }
    if (trial.percent(10)) host_.bytes(Array::kLse).clear();
    if (!trial.is_hostile && shape_.keys == Keys::kPaged && !shape_.csr && host_.args.batch <= 8 &&
        trial.percent(30))
      widen_page_table(host_);
    if (!trial.is_hostile && trial.percent(25)) poison_rows();
    ruins_plan_ = trial.is_hostile && !shape_.prefill && trial.percent(25);
    if (!ruins_plan_) trial.harm(targets());
  }

  void run() {
    DeviceCase device(trial_.client, host_);
    const mla_attention_args args = device.args;
    const bool is_old = trial_.percent(30);
    if (is_old)
      shorten(device.cache, device.selection, device.second, device.second_cache,
              device.second_selection, device.keys, device.bias, device.blocks);
    const bool plans = ruins_plan_ || trial_.percent(75);
    for (const char* kernel : trial_.kernels(MLA_OPERATOR_ATTENTION)) {
      SCOPED_TRACE(kernel);
      device.args = args;
      device.args.kernel = kernel;
      if (!plans) device.args.plan = nullptr;
      if (is_old) shorten(device.args);
      mla_call_info info = MLA_CALL_INFO_INIT;
      if (device.query(trial_.client, device.args, info) == MLA_ERROR_UNSUPPORTED) continue;
      trial_.checked.push_back(kernel);
      device.poison_results();
      trial_.scramble(device.workspace());
      if (plans) device.plan();
      if (ruins_plan_) ruin_plan(device, trial_.engine);
      device.attend();
      device.download_results(host_);
      host_.computed_by = kernel;
      judge();
    }
    for (size_t index = 0; index < harness::kArrays; ++index) {
      const auto array = static_cast<Array>(index);
      EXPECT_TRUE(device.buffer(array).holds(host_.bytes(array))) << "array " << index;
    }
  }

  void differentiate() {
    const DeviceCase forward(trial_.client, host_);
    forward.attend();
    trial_.client.take_faults();
    // About 50 rows keep the reference quick.
    const int rows = host_.args.batch * shape_.q_len * shape_.heads;
    harness::PrefillGradients gradients(host_, shape_.layout, trial_.percent(50),
                                        1 + rows / 100 * 2);
    run_backward(trial_.client, gradients, forward.args);
    trial_.checked.push_back("backward");
    trial_.judge([&](bool is_harmed) {
      const auto requests = std::views::iota(0, host_.args.batch);
      if (!is_harmed || std::ranges::none_of(requests, [&](int each) { return sees_poison(each); }))
        expect_right_gradients(gradients, host_.bind_host());
    });
  }

 private:
  std::span<int32_t> numbers(Array array) { return host_.view<int32_t>(array); }

  // Overwrites some queries with NaN, infinities and huge values, which the other rows must not
  // notice. A request keeps none of its rows, or enough for its error to be an average.
  void poison_rows() {
    const int share = trial_.pick({3, 30, 100});
    const int kept =
        std::min(shape_.heads, std::max((kLeastValues - 1) / shape_.d_v + 1, shape_.sinks ? 4 : 1));
    for (int request = 0; request < host_.args.batch; ++request) {
      const int rows = shape_.queries_of(request) * shape_.heads;
      const bool is_lost = trial_.percent(15);
      const int first_kept = trial_.between(0, std::max(rows - kept, 0));
      for (int row = 0; row < rows; ++row) {
        if (is_lost || ((row < first_kept || row >= first_kept + kept) && trial_.percent(share)))
          poisoned_.poison(host_, {request, row / shape_.heads, row % shape_.heads},
                           kPoisons[trial_.between(0, kPoisons.size() - 1)]);
      }
    }
  }

  std::vector<Target> targets() {
    // A fault in a request that shares its keys may be one of the whole prefix.
    const auto fault = [&](uint32_t flag) { return shape_.groups.empty() ? flag : 0; };
    const bool is_paged = shape_.keys == Keys::kPaged;
    std::vector<Target> all{
        {numbers(Array::kQOffsets), host_.args.q_tokens + 1, fault(MLA_FAULT_Q_OFFSETS)},
        {numbers(Array::kKvStarts), 1 << 24, fault(MLA_FAULT_KV_START)},
        {numbers(Array::kTotalLens), INT_MAX, MLA_FAULT_KV_LENGTH},
        {numbers(Array::kBlockIndices), 1 << 8, 0},
        {numbers(Array::kBlockCounts), shape_.block_list + 1, MLA_FAULT_KV_LENGTH},
        {numbers(Array::kBlockSizes), 65, MLA_FAULT_KV_LENGTH},
        {numbers(Array::kPrefixOffsets), host_.args.batch + 1, 0},
        {numbers(Array::kPrefixLengths), 1 << 12, 0}};
    for (size_t source = 0; source < harness::kSources; ++source) {
      const auto own = [&](Array array) { return numbers(harness::of_source(source, array)); };
      const mla_cache& cache = host_.cache_of(source);
      const int64_t entries = is_paged ? std::ssize(own(Array::kPageTable)) : host_.keys.tokens;
      all.insert(all.end(), {{own(Array::kKvLens), 1 << 24, fault(MLA_FAULT_KV_LENGTH),
                              MLA_FAULT_PAGE_ID | MLA_FAULT_EXTENT},
                             {own(Array::kPageTable), cache.num_pages, fault(MLA_FAULT_PAGE_ID)},
                             {own(Array::kPageOffsets), entries + 1,
                              fault(is_paged ? MLA_FAULT_PAGE_OFFSETS : MLA_FAULT_KV_START)},
                             {own(Array::kIndices), cache.num_pages * cache.page_size, 0},
                             {own(Array::kListLengths), host_.selection_of(source).topk + 1,
                              MLA_FAULT_KV_LENGTH}});
    }
    return all;
  }

  // A length that is too large shows its own request the poison in unused slots.
  bool sees_poison(int request) {
    const int64_t size = trial_.raised_index(numbers(Array::kBlockSizes));
    const int64_t stride = host_.blocks.sizes_stride;
    return (size >= 0 && (stride == 0 || size / stride == request)) ||
           trial_.raised_index(numbers(Array::kKvLens)) == request ||
           trial_.raised_index(numbers(Array::kSecondKvLens)) == request;
  }

  void judge() {
    if (!ruins_plan_) {
      trial_.judge([&](bool is_harmed) { check(is_harmed); });
    } else if (const uint32_t faults = trial_.client.take_faults(); faults != MLA_FAULT_PLAN) {
      EXPECT_EQ(faults, 0U);
      check(false);
    }
  }

  void check(bool is_harmed) {
    constexpr int kCheckedPairs = 16000;
    const reference::Attention call = host_.reference();
    const auto expected = [&](reference::Query query) {
      const std::tuple key(is_harmed, query.request, query.token, query.head);
      std::unique_lock lock(mutex_);
      if (const auto known = known_.find(key); known != known_.end()) return known->second;
      lock.unlock();
      const reference::Result result = call.compute(query);
      lock.lock();
      return known_[key] = result;
    };
    const auto measure = [&](int max_rows) {
      return harness::measure(host_, expected, max_rows, [&](reference::Query row) {
        return poisoned_.holds(row) || (is_harmed && sees_poison(row.request));
      });
    };
    const int keys = std::reduce(shape_.kv_lens.begin(), shape_.kv_lens.end(), 1);
    harness::Accuracy accuracy = measure(std::max(kCheckedPairs / keys, 2));
    // The limit is that of a whole request, which a sample can miss by chance.
    if (!accuracy.passed()) accuracy = measure(INT_MAX);
    EXPECT_TRUE(accuracy.passed()) << accuracy.describe();
    EXPECT_TRUE(harness::is_only_written_in_rows(host_));
  }

  Trial& trial_;
  Shape shape_;
  RandomCase host_;
  PoisonedRows poisoned_;
  bool ruins_plan_ = false;
  std::mutex mutex_;
  std::map<std::tuple<bool, int, int, int>, reference::Result> known_;  // which kernels share
};

}  // namespace

void try_attention(Trial& trial) { AttentionTrial(trial, false).run(); }

void try_backward(Trial& trial) {
  if (trial.kernels(MLA_OPERATOR_PREFILL_BACKWARD).empty()) return try_attention(trial);
  AttentionTrial(trial, true).differentiate();
}

}  // namespace mla::test
