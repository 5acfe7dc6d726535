// The reader of workloads. An input is the CSV.
#include "src/cli/workloads.hpp"

#include <algorithm>

#include "src/cli/csv.hpp"
#include "tests/fuzz/fuzz.hpp"

namespace mla::fuzz {
namespace {

// Such a row is valid, and takes long to make.
bool has_huge_batch(std::string_view text) try {
  return std::ranges::any_of(cli::parse_csv(text, ""), [](const cli::Record& record) {
    const double batch = std::strtod(record.at("batch").c_str(), nullptr);
    return batch >= 1e4 && batch < 1e8;
  });
} catch (const std::runtime_error&) {
  return false;
}

// Their definitions, or nothing if the file is refused.
std::string read_workloads(std::string_view text) {
  static const Folder folder;
  const std::vector<std::string> words{"--workloads", folder.write("workloads.csv", text)};
  std::string definitions;
  try {
    for (const cli::Workload& each : cli::select_workloads({words, cli::workload_options()}))
      definitions += each.definition + "\n";
  } catch (const std::runtime_error& error) {
    const std::string_view message = error.what();
    const bool names_line = message.starts_with(words[1] + ":");
    require(names_line || message.starts_with(words[1] + " is UTF-16") ||
                message.starts_with(words[1] + " has no "),
            fmt::format("an error names its line: {}", message));
  }
  return definitions;
}

}  // namespace
}  // namespace mla::fuzz

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace mla::fuzz;
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  if (has_huge_batch(text)) return -1;
  const std::string definitions = read_workloads(text);
  require(read_workloads(saved_otherwise(text)) == definitions,
          "how a file was saved changes nothing");
  if (!definitions.empty()) {
    require(read_workloads(mla::cli::workload_header() + "\n" + definitions) == definitions,
            "a list reads back as itself");
  }
  return 0;
}
