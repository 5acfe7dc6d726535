#include "tests/tester.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

namespace mla::test {
namespace {

// More than most test machines have cores, and odd, so that CPU plans split as GPU plans do.
constexpr int kCpuThreads = 5;

void skip(const std::string& reason) { GTEST_SKIP() << reason; }

bool is_beyond_this_cpu(const mla_kernel_info& kernel) {
  return kernel.backend == MLA_BACKEND_CPU && kernel.unavailable != nullptr;
}

// Such kernels get no tests of their own, so this one skip names them all.
TEST(Table, ThisCpuRunsEveryCpuKernel) {
  const harness::Client client(MLA_BACKEND_CPU, 0, 1);
  std::string untested;
  for (const mla_kernel_info& kernel : client.kernels()) {
    if (is_beyond_this_cpu(kernel))
      untested += std::string(kernel.name) + " is not tested: " + kernel.unavailable + "\n";
  }
  EXPECT_EQ(untested.find("cpu_portable"), std::string::npos);
  if (!untested.empty()) GTEST_SKIP() << untested;
}

}  // namespace

std::vector<mla_kernel_info> kernels_of(mla_operator serves) {
  std::vector<mla_kernel_info> kernels = harness::Client(MLA_BACKEND_CPU, 0, 1).kernels();
  std::erase_if(kernels, [&](const mla_kernel_info& kernel) {
    return kernel.serves != serves || is_beyond_this_cpu(kernel);
  });
  return kernels;
}

std::vector<mla_kernel_info> cache_kernels() {
  std::vector<mla_kernel_info> kernels = kernels_of(MLA_OPERATOR_ATTENTION);
  std::erase_if(kernels, [](const mla_kernel_info& kernel) {
    return std::string_view(kernel.name).ends_with("_prefill");
  });
  return kernels;
}

std::vector<const char*> usable_kernels(const harness::Client& client, mla_operator serves) {
  std::vector<const char*> names;
  for (const mla_kernel_info& kernel : client.kernels()) {
    if (kernel.serves == serves && kernel.unavailable == nullptr) names.push_back(kernel.name);
  }
  return names;
}

std::string name_of(const testing::TestParamInfo<mla_kernel_info>& test) { return test.param.name; }

void expect_accurate(HostCase& results, int max_rows) {
  const harness::Accuracy accuracy = harness::measure(results, max_rows);
  EXPECT_TRUE(accuracy.passed()) << accuracy.describe();
  EXPECT_TRUE(harness::is_only_written_in_rows(results));
}

void expect_accurate_but(HostCase& results, const std::function<bool(reference::Query)>& spared) {
  const reference::Attention call = results.reference();
  const harness::Accuracy accuracy = harness::measure(
      results, [&](reference::Query row) { return call.compute(row); }, INT_MAX, spared);
  EXPECT_TRUE(accuracy.passed()) << accuracy.describe();
}

std::vector<int> seen_keys(HostCase& results) {
  std::vector<int> counts;
  for (const float lse : results.view<float>(Array::kLse))
    counts.push_back(static_cast<int>(std::lround(std::exp(lse))));
  return counts;
}

bool is_simulated(const harness::Client& client) {
  return std::string_view(client.device().name) == "Wave simulator";
}

void widen_page_table(HostCase& host) {
  constexpr int64_t kKeys = 1 << 16;
  const int64_t width = host.args.page_table_len;
  const int64_t stride = std::max(host.args.page_table_stride, width);
  const int64_t wider = width + kKeys / host.cache.page_size;
  std::vector<int32_t> table(host.args.batch * wider, -1);
  for (int request = 0; request < host.args.batch; ++request)
    std::ranges::copy(host.view<int32_t>(Array::kPageTable).subspan(request * stride, width),
                      table.begin() + request * wider);
  host.assign(Array::kPageTable, table);
  host.args.page_table_len = wider;
  host.args.page_table_stride = 0;
}

void ruin_plan(const DeviceCase& device, std::mt19937_64& random) {
  std::vector<std::array<int32_t, 4>> boundaries(device.plan_buffer().size() / 16);
  device.plan_buffer().read(std::as_writable_bytes(std::span(boundaries)));
  const uint32_t range = std::array{1U, 2U, 5U, 40U, 1U << 31, ~0U}[random() % 6];
  const uint64_t kind = random() % 4;
  for (auto& boundary : boundaries) {
    if (kind > 0 || random() % 8 == 0)
      std::generate_n(boundary.begin(), kind == 1 ? 4 : 3,
                      [&] { return static_cast<int32_t>(random() % range); });
  }
  if (kind == 2) std::ranges::sort(boundaries);
  if (kind == 3) std::sort(boundaries.begin(), boundaries.begin() + std::ssize(boundaries) / 8);
  device.plan_buffer().write(std::as_bytes(std::span(boundaries)));
}

void BackEndTest::SetUp() {
  client_ = std::make_unique<harness::Client>(GetParam() ? MLA_BACKEND_AUTO : MLA_BACKEND_CPU, 0,
                                              kCpuThreads);
  if (GetParam() && client().device().backend == MLA_BACKEND_CPU) GTEST_SKIP() << "no GPU";
}

void BackEndTest::TearDown() { EXPECT_EQ(client().take_faults(), 0); }

std::string back_end_name(const testing::TestParamInfo<bool>& test) {
  return test.param ? "gpu" : "cpu";
}

void KernelTest::SetUp() {
  int32_t devices = 0;
  ASSERT_EQ(mla_get_device_count(GetParam().backend, &devices), MLA_OK);
  if (devices == 0) GTEST_SKIP() << "no GPU for " << kernel();
  client_ = std::make_unique<harness::Client>(GetParam().backend, 0, kCpuThreads);
  for (const mla_kernel_info& info : client().kernels()) {
    if (info.name == std::string_view(kernel()) && info.unavailable != nullptr)
      GTEST_SKIP() << info.unavailable;
  }
}

Shape KernelTest::fitted(Shape shape, mla_format quantized) const {
  RandomCase probe({.kv_lens = {0}, .heads = 1, .page_size = 1});
  if (!reference::is_16_bit(shape.format) || refusal(probe).empty()) return shape;
  shape.out_format = std::exchange(shape.format, quantized);
  return shape;
}

std::string KernelTest::refusal(HostCase& host) const {
  mla_attention_args args = host.bind_host();
  args.kernel = kernel();
  mla_call_info info = MLA_CALL_INFO_INIT;
  return host.query(client(), args, info) == MLA_ERROR_UNSUPPORTED ? mla_last_error() : "";
}

bool KernelTest::accepts(HostCase& host) const {
  const std::string reason = refusal(host);
  if (!reason.empty()) skip(reason);
  return reason.empty();
}

void KernelTest::run(HostCase& host) const {
  const DeviceCase device(client(), host, kernel());
  EXPECT_STREQ(device.kernel(), kernel());
  device.poison_results();
  device.plan();
  device.attend();
  device.download_results(host);
}

void KernelTest::check(HostCase& host, uint32_t expected_faults, int max_rows) const {
  if (!accepts(host)) return;
  run(host);
  EXPECT_EQ(client().take_faults(), expected_faults);
  expect_accurate(host, max_rows);

  const bool has_table =
      !host.bytes(Array::kPageTable).empty() && host.bytes(Array::kPageOffsets).empty();
  if (!std::string_view(kernel()).starts_with("hopper") || !has_table || expected_faults != 0 ||
      host.args.batch > compute_units())
    return;
  SCOPED_TRACE("with a wide page table");
  HostCase wide = host;
  widen_page_table(wide);
  run(wide);
  EXPECT_EQ(client().take_faults(), 0);
  expect_accurate(wide, max_rows);
}

void KernelTest::check(const Shape& shape, int max_rows) const {
  RandomCase host(fitted(shape));
  check(host, 0, max_rows);
}

void KernelTest::check_accepted(const std::vector<Shape>& shapes, int max_rows) const {
  std::string reason = "there is no shape";
  bool has_checked = false;
  for (size_t index = 0; const Shape& shape : shapes) {
    SCOPED_TRACE(testing::Message() << "shape " << index++ << ", format " << shape.format
                                    << ", heads " << shape.heads);
    RandomCase host(shape);
    reason = refusal(host);
    if (!reason.empty()) continue;
    check(host, 0, max_rows);
    has_checked = true;
  }
  if (!has_checked) skip(reason);
}

void KernelTest::check_results(const DeviceCase& device, HostCase& host, uint32_t expected_faults,
                               int max_rows) const {
  EXPECT_STREQ(device.kernel(), kernel());
  device.download_results(host);
  EXPECT_EQ(client().take_faults(), expected_faults);
  expect_accurate(host, max_rows);
}

std::vector<RandomCase> AnyKernelTest::forms(const Shape& shape) const {
  // The tuned kernels need the true latent widths, which the simulator is slow at.
  Shape latent = shape;
  if (is_simulated()) std::tie(latent.d_qk, latent.d_v) = std::pair(96, 64);
  Shape quantized = latent;
  quantized.format = MLA_FORMAT_E4M3;
  std::vector<RandomCase> accepted;
  std::string reason;
  for (const Shape& form : {latent, quantized, expanded(shape)}) {
    if (form.keys != harness::Keys::kPaged && (form.topk > 0 || !form.groups.empty())) continue;
    RandomCase host(form);
    reason = refusal(host);
    if (reason.empty()) accepted.push_back(std::move(host));
  }
  if (accepted.empty()) skip(reason);
  return accepted;
}

void AnyKernelTest::check_forms(const std::vector<Shape>& shapes, int max_rows) const {
  for (size_t index = 0; index < shapes.size(); ++index) {
    for (RandomCase& host : forms(shapes[index])) {
      SCOPED_TRACE(testing::Message()
                   << "shape " << index << ", cache format " << host.cache.format);
      check(host, 0, max_rows);
    }
  }
}

void AnyKernelTest::expect_seen_keys(const Shape& shape, const std::vector<int>& counts) const {
  for (RandomCase& host : forms(shape)) {
    std::ranges::fill(host.bytes(Array::kQ), std::byte{0});
    check(host);
    EXPECT_EQ(seen_keys(host), counts);
  }
}

Shape expanded(Shape shape) {
  if (shape.keys == harness::Keys::kPaged) shape.keys = harness::Keys::kByOffsets;
  shape.d_qk = 192;
  shape.d_v = 128;
  shape.prefill = true;
  return shape;
}

void attend(const harness::Client& client, const HostCase& host, mla_attention_args args) {
  args.plan = nullptr;
  harness::check(
      (host.is_prefill ? mla_prefill : mla_decode)(client.context(), &args, client.stream()));
}

std::vector<Storage> all_storages() {
  std::vector<Storage> storages;
  for (mla_format format = MLA_FORMAT_BF16; format <= reference::kLastCacheFormat; ++format) {
    storages.push_back({format});
    if (format == MLA_FORMAT_E4M3 ||
        (reference::token_bytes(format) != 0 && format != MLA_FORMAT_FP4_68))
      storages.push_back({format, MLA_ENCODING_FNUZ});
  }
  return storages;
}

std::vector<int> mixed_lengths(int count, int shortest, int longest) {
  std::mt19937 random(count);
  std::vector<int> lengths(count);
  for (int& length : lengths)
    length = shortest + static_cast<int>(random() % (longest - shortest + 1));
  return lengths;
}

INSTANTIATE_TEST_SUITE_P(Table, KernelTest, testing::ValuesIn(cache_kernels()), name_of);
INSTANTIATE_TEST_SUITE_P(Table, AnyKernelTest,
                         testing::ValuesIn(kernels_of(MLA_OPERATOR_ATTENTION)), name_of);

}  // namespace mla::test
