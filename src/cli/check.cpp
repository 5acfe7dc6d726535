// mla check
#include <cmath>
#include <numeric>

#include "src/cli/case_folder.hpp"
#include "src/cli/commands.hpp"
#include "src/cli/options.hpp"
#include "src/cli/text.hpp"
#include "src/harness/accuracy.hpp"
#include "src/harness/transfer.hpp"

namespace mla::cli {
namespace {

// Appends the source to an emptied cache, and counts the bytes that then differ from the stored
// ones.
size_t count_wrong_bytes(const harness::Client& client, const StoredCase& stored,
                         const harness::DeviceCase& device) {
  std::vector<int32_t> numbers(device.cache.num_pages * device.cache.page_size);
  std::iota(numbers.begin(), numbers.end(), 0);
  const harness::Buffer slots = harness::upload(client, numbers);
  const harness::Buffer keys = harness::upload(client, stored.cache_source);
  const harness::Buffer& cache = device.buffer(harness::Array::kCache);
  cache.fill(harness::kPoison);

  mla_append_args args = MLA_APPEND_ARGS_INIT;
  args.format = stored.source_format;
  args.cache = &device.cache;
  args.tokens = std::ssize(numbers);
  args.slots = reinterpret_cast<const int32_t*>(slots.data());
  args.keys = keys.data();
  harness::check(mla_cache_append(client.context(), &args, client.stream()));
  const std::vector written = harness::download<std::byte>(cache);
  return std::transform_reduce(written.begin(), written.end(),
                               stored.call.bytes(harness::Array::kCache).begin(), size_t{0},
                               std::plus(), std::not_equal_to());
}

bool check_folder(const harness::Client& client, const std::string& folder, const char* kernel) {
  StoredCase stored = read_case_folder(folder);
  harness::HostCase ours = stored.call;
  const harness::DeviceCase device(client, ours, kernel);
  device.poison_results();
  device.plan();
  device.attend();
  device.download_results(ours);
  const uint32_t faults = client.take_faults();

  const reference::Attention theirs = stored.call.reference();
  const harness::Accuracy to_stored = harness::measure(ours, [&](reference::Query query) {
    reference::Result result = theirs.stored(query);
    // FlashMLA marks a row that sees no key with +inf.
    if (std::isinf(result.lse)) result.lse = -std::abs(result.lse);
    return result;
  });
  const harness::Accuracy to_float64 = harness::measure(ours);

  const size_t wrong_bytes =
      stored.cache_source.empty() ? 0 : count_wrong_bytes(client, stored, device);
  const bool passed = to_stored.passed() && to_float64.passed() && faults == 0 && wrong_bytes == 0;
  fmt::print("{} {} on {}\n  against the stored results: {}\n  against float64:            {}\n",
             passed ? "PASS" : "FAIL", folder, device.kernel(), to_stored.describe(),
             to_float64.describe());
  if (!stored.cache_source.empty())
    fmt::print("  cache_source, appended:     {} bytes differ from cache\n", wrong_bytes);
  if ((faults & MLA_FAULT_PAGE_ID) != 0)
    fmt::print("  block_table names a page outside the cache\n");
  if ((faults & MLA_FAULT_KV_LENGTH) != 0)
    fmt::print("  a length is negative, or longer than its block_table or indices\n");
  return passed;
}

}  // namespace

bool run_check(Arguments arguments) {
  const Options options(arguments, {"kernel"});
  if (options.words().empty()) fail("check needs a case folder, which holds case.txt");
  const auto client = options.open_device();
  bool passed = true;
  for (const std::string& folder : options.words()) {
    passed = check_folder(*client, folder, options.text("kernel")) && passed;
  }
  return passed;
}

}  // namespace mla::cli
