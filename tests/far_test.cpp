// Each strided array of each call, spread over more than 2^31 elements and across a 4 GiB address
// boundary, must give the bits that it gives when packed.
#include <sys/mman.h>

#include "src/harness/prepare_case.hpp"
#include "src/harness/scan_case.hpp"
#include "src/harness/select_case.hpp"
#include "src/harness/vsa_case.hpp"
#include "tests/cache_pair.hpp"

namespace mla::test {
namespace {

class FarEdgeTest : public BackEndTest {
 protected:
  using Bytes = std::span<std::byte>;

  // On the host, pages that are never touched take no memory.
  void SetUp() override {
    BackEndTest::SetUp();
    if (IsSkipped()) return;
    void* start = nullptr;
    if (is_on_host()) {
      start = mmap(nullptr, kRoom, PROT_READ | PROT_WRITE,
                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    } else {
      mla_malloc(client().context(), kRoom, &start);
    }
    if (start == nullptr || start == MAP_FAILED) GTEST_SKIP() << "needs 12 GiB of addresses";
    room_ = static_cast<std::byte*>(start);
  }

  void TearDown() override {
    BackEndTest::TearDown();
    if (room_ != nullptr && is_on_host()) munmap(room_, kRoom);
    if (!is_on_host()) mla_free(client().context(), room_);
  }

  // Sets the call that spread() tries.
  void expect_of(std::function<void()> call, std::vector<Bytes> results) {
    call_ = std::move(call);
    results_ = std::move(results);
    poison();
    call_();
    expected_ = read();
  }

  // For an array of `bytes` whose outermost axis has `count` slices of `unit`-byte elements.
  template <class T>
  void spread(const char* name, T*& pointer, int64_t& stride, int64_t count, size_t bytes,
              int unit = 2) {
    if (pointer == nullptr) return;
    const auto* home = reinterpret_cast<const std::byte*>(pointer);
    const size_t slice = bytes / count;
    const size_t step = (2 * kBoundary / (count - 1) / kStep + 1) * kStep;
    const size_t to_middle = (count - 1) * step + slice / 2 / 16 * 16;
    std::byte* first =
        room_ + (kBoundary - (reinterpret_cast<uintptr_t>(room_) + to_middle) % kBoundary);
    poison();
    for (int64_t index = 0; index < count; ++index)
      copy(first + index * step, home + index * slice, slice);
    T* const near = std::exchange(pointer, reinterpret_cast<T*>(first));
    const int64_t near_stride = std::exchange(stride, step / unit);
    call_();
    std::tie(pointer, stride) = std::pair(near, near_stride);
    for (int64_t index = 0; index < count; ++index)
      copy(const_cast<std::byte*>(home) + index * slice, first + index * step, slice);
    EXPECT_TRUE(read() == expected_) << name;
  }

  // The same for an array of an operator's case.
  template <class Host, class T>
  void spread(const char* name, Host& host, T*& own, T*& pointer, int64_t& stride, int64_t count,
              int unit = 2) {
    spread(name, pointer, stride, count, host.template view<std::byte>(own).size(), unit);
  }

  template <class Host, class T>
  static Bytes bytes_of(Host& host, T*& own, T* pointer) {
    return {reinterpret_cast<std::byte*>(pointer), host.template view<std::byte>(own).size()};
  }

  static Bytes bytes_of(const harness::Buffer& buffer) { return {buffer.data(), buffer.size()}; }

  std::vector<const char*> kernels(mla_operator serves) const {
    return usable_kernels(client(), serves);
  }

  void check_attention(const Shape& shape);

 private:
  static constexpr size_t kBoundary = size_t{1} << 32;
  static constexpr size_t kStep = 256;
  static constexpr size_t kRoom = 3 * kBoundary + (size_t{1} << 24);

  bool is_on_host() const {
    return client().device().backend == MLA_BACKEND_CPU || is_simulated(client());
  }

  void copy(void* to, const void* from, size_t bytes) const {
    harness::check(mla_copy(client().context(), to, from, bytes, client().stream()));
  }

  void poison() const {
    for (const Bytes result : results_)
      copy(result.data(), harness::poison(result.size()).data(), result.size());
  }

  std::vector<std::vector<std::byte>> read() const {
    std::vector<std::vector<std::byte>> all;
    for (const Bytes result : results_)
      copy(all.emplace_back(result.size()).data(), result.data(), result.size());
    return all;
  }

  std::byte* room_ = nullptr;
  std::function<void()> call_;
  std::vector<Bytes> results_;
  std::vector<std::vector<std::byte>> expected_;
};

INSTANTIATE_TEST_SUITE_P(BackEnds, FarEdgeTest, testing::Bool(), back_end_name);

void FarEdgeTest::check_attention(const Shape& shape) {
  RandomCase host(shape);
  DeviceCase d(client(), host);
  mla_attention_args& a = d.args;
  const auto size = [&](Array array) { return d.buffer(array).size(); };
  const bool is_ragged = a.q_offsets != nullptr;
  const auto by_token = [&](const char* name, auto*& pointer, mla_strides& strides, Array array,
                            int unit) {
    spread(name, pointer, is_ragged ? strides.token : strides.request,
           is_ragged ? a.q_tokens : a.batch, size(array), unit);
  };
  const auto by_key = [&](const char* name, const void*& pointer, mla_strides& strides,
                          Array array) {
    spread(name, pointer, d.keys.tokens > 0 ? strides.token : strides.request,
           d.keys.tokens > 0 ? d.keys.tokens : a.batch, size(array));
  };
  for (const char* kernel : kernels(MLA_OPERATOR_ATTENTION)) {
    SCOPED_TRACE(testing::Message() << kernel << ", format " << shape.format);
    a.kernel = kernel;
    mla_call_info info = MLA_CALL_INFO_INIT;
    if (d.query(client(), a, info) == MLA_ERROR_UNSUPPORTED) continue;
    d.plan();
    expect_of([&] { d.attend(); },
              {bytes_of(d.buffer(Array::kOut)), bytes_of(d.buffer(Array::kLse))});
    d.download_results(host);
    expect_accurate(host);

    by_token("q", a.q, a.q_strides, Array::kQ, 2);
    by_token("q_rope", a.q_rope, a.q_rope_strides, Array::kQRope, 2);
    by_token("out", a.out, a.out_strides, Array::kOut, 2);
    by_token("lse", a.lse, a.lse_strides, Array::kLse, 4);
    by_token("indices", d.selection.indices, d.selection.strides, Array::kIndices, 4);
    spread("bias", d.bias.data, d.bias.strides.request, a.batch, size(Array::kBias), 4);
    by_key("k", d.keys.k, d.keys.k_strides, Array::kCache);
    by_key("v", d.keys.v, d.keys.v_strides, Array::kValues);
    if (a.cache == nullptr) continue;
    const int unit = reference::is_16_bit(shape.format) ? 2 : 1;
    spread("cache", d.cache.data, d.cache.strides.page, d.cache.num_pages, size(Array::kCache),
           unit);
    spread("rope", d.cache.rope, d.cache.rope_strides.page, d.cache.num_pages,
           size(Array::kCacheRope), unit);
    spread("page_table", a.page_table, a.page_table_stride, a.batch, size(Array::kPageTable), 4);
  }
}

TEST_P(FarEdgeTest, AttentionOverACache) {
  for (const mla_format format : {MLA_FORMAT_BF16, MLA_FORMAT_E4M3, MLA_FORMAT_FP8_584}) {
    check_attention({.kv_lens = {70, 3, 20}, .heads = 2, .format = format});
    check_attention({.kv_lens = {70, 3, 20},
                     .q_lens = {1, 0, 2},
                     .heads = 2,
                     .page_size = 6,
                     .format = format,
                     .split_q = true,
                     .split_cache = true,
                     .topk = 30});
  }
}

TEST_P(FarEdgeTest, AttentionOverKeysInNoCache) {
  const Shape shape{.kv_lens = {70, 3, 20}, .q_len = 2, .heads = 2, .keys = Keys::kByRequest};
  Shape flat = shape;
  flat.keys = Keys::kByOffsets;
  flat.q_lens = {9, 1, 2};
  Shape biased = shape;
  biased.bias.format = MLA_FORMAT_FP32;
  for (const Shape& each : {shape, flat, biased}) check_attention(expanded(each));
}

TEST_P(FarEdgeTest, AppendAndGather) {
  for (const mla_format format : {MLA_FORMAT_BF16, MLA_FORMAT_FP8_584}) {
    Pair pair(client(),
              RandomCase({.kv_lens = {12}, .heads = 1, .page_size = 4, .format = format}));
    mla_cache& cache = pair.device.cache;
    const Bytes pages = bytes_of(pair.device.buffer(Array::kCache));
    const Bytes rows = bytes_of(pair.transfer.rows);
    const auto spread_both = [&](auto*& keys, mla_strides& strides) {
      spread("cache", cache.data, cache.strides.page, cache.num_pages, pages.size(),
             reference::is_16_bit(format) ? 2 : 1);
      spread("rows", keys, strides.token, 12, rows.size());
    };
    expect_of([&] { pair.transfer.gather(); }, {rows});
    spread_both(pair.transfer.gather_args.out, pair.transfer.gather_args.out_strides);
    expect_of([&] { pair.transfer.append(); }, {pages});
    spread_both(pair.transfer.append_args.keys, pair.transfer.append_args.strides);
  }
}

TEST_P(FarEdgeTest, Merge) {
  constexpr int kRows = 3;
  const harness::Buffer outs = upload(client(), random_rows(2 * kRows * 8, MLA_FORMAT_BF16));
  const harness::Buffer lses = upload(client(), std::vector<float>{1, 2, 3, 3, 1, 2});
  const harness::Buffer out(client(), outs.size() / 2);
  mla_states states = MLA_STATES_INIT;
  states.format = MLA_FORMAT_BF16;
  states.count = 2;
  states.out = outs.data();
  states.lse = reinterpret_cast<const float*>(lses.data());
  const mla_states* inputs = &states;
  mla_merge_args args = MLA_MERGE_ARGS_INIT;
  std::tie(args.batch, args.heads, args.d_v, args.inputs) = std::tuple(kRows, 1, 8, 1);
  args.states = &inputs;
  args.out = out.data();
  expect_of([&] { harness::check(mla_merge(client().context(), &args, client().stream())); },
            {bytes_of(out)});
  spread("states' out", states.out, states.out_step, 2, outs.size());
  spread("states' lse", states.lse, states.lse_step, 2, lses.size(), 4);
  spread("out", args.out, args.out_strides.request, kRows, out.size());
}

TEST_P(FarEdgeTest, Prepare) {
  harness::PrepareCase host({.q_lens = {2, 2},
                             .first_positions = {0, 7},
                             .transforms = {{.width = 128, .out_format = MLA_FORMAT_E4M3},
                                            {.width = 128,
                                             .ratio = 2,
                                             .pooling = harness::Pooling::kPlain,
                                             .drafts = 2,
                                             .cache_format = MLA_FORMAT_FP4_68}}});
  harness::OnDevice<harness::PrepareCall> device(client(), host);
  mla_transform& h = host.transforms[0];
  mla_transform& t = device.transforms[0];
  mla_pool& pool = device.pools[1];
  mla_cache& cache = device.caches[1];
  expect_of([&] { device.run(); },
            {bytes_of(host, h.out, t.out), bytes_of(host, h.scales, t.scales),
             bytes_of(host, host.pools[1].state, pool.state),
             bytes_of(host, host.caches[1].data, cache.data)});
  spread("values", host, h.values, t.values, t.strides.token, 4);
  spread("out", host, h.out, t.out, t.out_strides.token, 4, 1);
  spread("scales", host, h.scales, t.scales, t.scale_strides.token, 4, 4);
  spread("gates", host, host.pools[1].gates, pool.gates, pool.gates_stride, 4);
  spread("state", host, host.pools[1].state, pool.state, pool.state_stride, 3, 4);
  spread("cache", host, host.caches[1].data, cache.data, cache.strides.page, cache.num_pages, 1);
}

TEST_P(FarEdgeTest, Select) {
  if (kernels(MLA_OPERATOR_SELECT).empty()) GTEST_SKIP() << "this build lacks it";
  for (const char* kernel : kernels(MLA_OPERATOR_SELECT)) {
    harness::SelectCase host(
        {.kv_lens = {70, 3, 20}, .format = MLA_FORMAT_FP8_132, .e4m3_q = true, .topk = 8});
    mla_select_args& h = host.args;
    h.kernel = kernel;
    harness::OnDevice<harness::SelectCall> device(client(), host);
    mla_select_args& a = device.args;
    expect_of([&] { device.run(); },
              {bytes_of(host, h.indices, a.indices), bytes_of(host, h.scores, a.scores)});
    spread("q", host, h.q, a.q, a.q_strides.request, 3, 1);
    spread("weights", host, h.weights, a.weights, a.weights_strides.request, 3, 4);
    spread("cache", host, host.cache.data, device.cache.data, device.cache.strides.page,
           host.cache.num_pages, 1);
    spread("page_table", host, h.page_table, a.page_table, a.page_table_stride, 3, 4);
    spread("indices", host, h.indices, a.indices, a.indices_stride, 3, 4);
    spread("scores", host, h.scores, a.scores, a.scores_stride, 3, 4);
  }
}

TEST_P(FarEdgeTest, Vsa) {
  if (kernels(MLA_OPERATOR_VSA).empty()) GTEST_SKIP() << "this build lacks it";
  harness::VsaCase host({.batch = 3, .d = 64, .q_len = 70});
  harness::OnDevice<harness::VsaCall> device(client(), host);
  mla_vsa_args& h = host.args;
  mla_vsa_args& a = device.args;
  expect_of([&] { device.run(); }, {bytes_of(host, h.out, a.out)});
  spread("q", host, h.q, a.q, a.q_strides.request, 3);
  spread("k", host, h.k, a.k, a.k_strides.request, 3);
  spread("v", host, h.v, a.v, a.v_strides.request, 3);
  spread("gate", host, h.gate, a.gate, a.gate_strides.request, 3);
  spread("out", host, h.out, a.out, a.out_strides.request, 3);
}

TEST_P(FarEdgeTest, Scan) {
  if (kernels(MLA_OPERATOR_SCAN).empty()) GTEST_SKIP() << "this build lacks it";
  harness::ScanCase host({.batch = 3, .channels = 5, .steps = 40});
  harness::OnDevice<harness::ScanCall> device(client(), host);
  mla_scan_args& h = host.args;
  mla_scan_args& a = device.args;
  expect_of([&] { device.run(); }, {bytes_of(host, h.out, a.out)});
  spread("u", host, h.u, a.u, a.u_strides.request, 3, 4);
  spread("delta", host, h.delta, a.delta, a.delta_strides.request, 3, 4);
  spread("b", host, h.b, a.b, a.b_strides.request, 3, 4);
  spread("c", host, h.c, a.c, a.c_strides.request, 3, 4);
  spread("out", host, h.out, a.out, a.out_strides.request, 3, 4);
}

}  // namespace
}  // namespace mla::test
