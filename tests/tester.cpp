#include "tests/tester.hpp"

#include <algorithm>
#include <utility>

namespace mla::test {
namespace {

// More than most test machines have cores, and odd, so that CPU plans cut requests as GPU plans do.
constexpr int kCpuThreads = 5;

template <class Word>
int64_t count_written(HostCase& results, Array array) {
  return std::ranges::count_if(results.view<Word>(array),
                               [](Word word) { return word != static_cast<Word>(-1); });
}

std::vector<mla_kernel_info> cache_kernels() {
  std::vector<mla_kernel_info> kernels = kernels_of(MLA_OPERATOR_ATTENTION);
  std::erase_if(kernels, [](const mla_kernel_info& kernel) {
    return std::string_view(kernel.name).ends_with("_prefill");
  });
  return kernels;
}

// A narrow page table tells a kernel that the call is short, and it then takes other paths.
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

void skip(const std::string& reason) { GTEST_SKIP() << reason; }

}  // namespace

std::vector<mla_kernel_info> kernels_of(mla_operator serves) {
  std::vector<mla_kernel_info> kernels = harness::Client(MLA_BACKEND_CPU, 0, 1).kernels();
  std::erase_if(kernels, [&](const mla_kernel_info& kernel) { return kernel.serves != serves; });
  return kernels;
}

std::string name_of(const testing::TestParamInfo<mla_kernel_info>& test) { return test.param.name; }

void expect_accurate(HostCase& results, int max_rows) {
  const harness::Accuracy accuracy = harness::measure(results, max_rows);
  EXPECT_TRUE(accuracy.passed()) << accuracy.describe();

  const reference::Attention call = results.reference();
  int64_t rows = 0;
  for (int request = 0; request < call.batch(); ++request)
    rows += int64_t{call.q_len(request)} * call.heads();
  EXPECT_EQ(count_written<uint16_t>(results, Array::kOut), rows * call.d_v());
  for (const Array array : {Array::kLse, Array::kMaxLogits}) {
    EXPECT_EQ(count_written<uint32_t>(results, array), results.bytes(array).empty() ? 0 : rows);
  }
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
  for (mla_format format = MLA_FORMAT_BF16; format <= MLA_FORMAT_FP8_132; ++format) {
    storages.push_back({format});
    if (format == MLA_FORMAT_E4M3 || format > MLA_FORMAT_E5M2)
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
