// mla check
#include <cmath>

#include "src/cli/case_folder.hpp"
#include "src/cli/commands.hpp"
#include "src/cli/options.hpp"
#include "src/cli/text.hpp"
#include "src/harness/accuracy.hpp"

namespace mla::cli {
namespace {

bool check_folder(const harness::Client& client, const std::string& folder, const char* kernel) {
  harness::HostCase stored = read_case_folder(folder);
  harness::HostCase ours = stored;
  const harness::DeviceCase device(client, ours, kernel);
  device.poison_results();
  device.plan();
  device.decode();
  device.download_results(ours);
  const uint32_t faults = client.take_faults();

  const reference::Decode theirs(stored.bind_host());
  const harness::Accuracy to_stored = harness::measure(ours, [&](reference::Query query) {
    reference::Result result = theirs.stored(query);
    // FlashMLA marks a row that sees no key with +inf.
    if (std::isinf(result.lse)) result.lse = -std::abs(result.lse);
    return result;
  });
  const harness::Accuracy to_float64 = harness::measure(ours);

  const bool passed = to_stored.passed() && to_float64.passed() && faults == 0;
  fmt::print("{} {} on {}\n  against the stored results: {}\n  against float64:            {}\n",
             passed ? "PASS" : "FAIL", folder, device.kernel(), to_stored.describe(),
             to_float64.describe());
  if ((faults & MLA_FAULT_PAGE_ID) != 0)
    fmt::print("  block_table names a page outside the cache\n");
  if ((faults & MLA_FAULT_KV_LENGTH) != 0)
    fmt::print("  kv_lens is negative or longer than block_table\n");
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
