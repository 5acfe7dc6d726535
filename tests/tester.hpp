// The one tester. A KernelTest runs once for each kernel in the table, through the public API.
#pragma once

#include <gtest/gtest.h>

#include <optional>

#include "src/harness/accuracy.hpp"
#include "src/harness/generate.hpp"

// NOLINTNEXTLINE(readability-identifier-naming): GoogleTest's name
inline void PrintTo(const mla_kernel_info& kernel, std::ostream* out) { *out << kernel.name; }

namespace mla::test {

using harness::Array;
using harness::DeviceCase;
using harness::HostCase;
using harness::Keys;
using harness::Layout;
using harness::RandomCase;
using harness::Shape;

// For instantiating a suite. These leave out the CPU kernels that this processor cannot run.
std::vector<mla_kernel_info> kernels_of(mla_operator serves);
std::vector<mla_kernel_info> cache_kernels();
std::string name_of(const testing::TestParamInfo<mla_kernel_info>& test);

// The results are within the limits of the reference, and all else in their arrays is still poison.
void expect_accurate(HostCase& results, int max_rows = INT_MAX);

// The rows that are not `spared` are within the limits.
void expect_accurate_but(HostCase& results, const std::function<bool(reference::Query)>& spared);

// With zero queries, exp(LSE) counts the keys that a row sees.
std::vector<int> seen_keys(HostCase& results);

std::vector<const char*> usable_kernels(const harness::Client& client, mla_operator serves);
bool is_simulated(const harness::Client& client);

// A narrow page table tells a kernel that the call is short, and it then takes other paths.
void widen_page_table(HostCase& host);

// Turns a plan that was made into garbage of some kind.
void ruin_plan(const DeviceCase& device, std::mt19937_64& random);

// Runs on the CPU, and with a parameter of true on the GPU. It must leave no fault.
class BackEndTest : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override;
  void TearDown() override;

  const harness::Client& client() const { return *client_; }

 private:
  std::unique_ptr<harness::Client> client_;
};

std::string back_end_name(const testing::TestParamInfo<bool>& test);

// For the kernels that read caches. Skips where one cannot run.
class KernelTest : public testing::TestWithParam<mla_kernel_info> {
 protected:
  void SetUp() override;

  const harness::Client& client() const { return *client_; }
  const char* kernel() const { return GetParam().name; }

  // For sizing a batch so that every worker has several tiles or requests.
  int compute_units() const { return client().device().compute_units; }

  bool is_simulated() const { return test::is_simulated(client()); }

  // For a test that holds in any format: the shape, in `quantized` if the kernel takes no 16-bit
  // cache.
  Shape fitted(Shape shape, mla_format quantized = MLA_FORMAT_E4M3) const;

  // Why the kernel or the build declines a case, or "".
  std::string refusal(HostCase& host) const;

  // False, and the test is marked as skipped, if the kernel or the build declines the case.
  bool accepts(HostCase& host) const;

  // Plans and attends. Leaves the results in `host`.
  void run(HostCase& host) const;

  // The same, and checks them.
  void check(HostCase& host, uint32_t expected_faults = 0, int max_rows = INT_MAX) const;
  // The same for a fitted shape.
  void check(const Shape& shape, int max_rows = INT_MAX) const;

  // Checks those shapes that the kernel accepts, as they are. Skips if there is none.
  void check_accepted(const std::vector<Shape>& shapes, int max_rows = INT_MAX) const;

  // Checks what a device case holds once its stream is done.
  void check_results(const DeviceCase& device, HostCase& host, uint32_t expected_faults = 0,
                     int max_rows = INT_MAX) const;

 private:
  std::unique_ptr<harness::Client> client_;
};

// The same for tests that every kernel takes, those that read no cache too.
class AnyKernelTest : public KernelTest {
 protected:
  // Checks those forms of a call that the kernel accepts: over a 16-bit cache, a quantized one, and
  // keys in no cache. The shape gives no widths or formats.
  void check_forms(const std::vector<Shape>& shapes, int max_rows = INT_MAX) const;

  // One case of each of those forms that the kernel accepts. Skips if there is none.
  std::vector<RandomCase> forms(const Shape& shape) const;

  // In each of them, the rows of a call with one head see this many keys.
  void expect_seen_keys(const Shape& shape, const std::vector<int>& counts) const;
};

// MLA's expanded form, in mla_prefill.
Shape expanded(Shape shape);

// Makes mla_decode or mla_prefill of changed arguments, with no plan.
void attend(const harness::Client& client, const HostCase& host, mla_attention_args args);

struct Storage {
  mla_format format;
  mla_encoding encoding = MLA_ENCODING_OCP;
};

// Every format in every encoding that it has.
std::vector<Storage> all_storages();

// `count` lengths from `shortest` to `longest`, in no order.
std::vector<int> mixed_lengths(int count, int shortest, int longest);

}  // namespace mla::test
