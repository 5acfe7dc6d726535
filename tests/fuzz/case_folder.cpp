// The reader of case folders. An input is case.txt, and each of its small tensors gets a file.
#include "src/cli/case_folder.hpp"

#include <sstream>

#include "tests/fuzz/fuzz.hpp"

namespace mla::fuzz {
namespace {

void write_tensors(const Folder& folder, const std::string& manifest) {
  constexpr double kMostBytes = 1 << 16;
  std::istringstream lines(manifest);
  for (std::string line; std::getline(lines, line);) {
    std::istringstream words(line);
    std::string key;
    std::string name;
    std::string type;
    words >> key >> name >> type;
    double bytes = type == "u8" ? 1 : type.ends_with("16") ? 2 : 4;
    for (double size = 0; words >> size;) bytes *= size;
    if (key == "tensor" && name.find('/') == std::string::npos && bytes >= 0 && bytes < kMostBytes)
      folder.write(name + ".bin", std::string(static_cast<size_t>(bytes), 0));
  }
}

// If the library takes a case, its arrays must be as large as its arguments say.
void use(harness::HostCase& host) {
  static const harness::Client client(MLA_BACKEND_CPU, 0, 1);
  mla_call_info info = MLA_CALL_INFO_INIT;
  if (host.query(client, host.bind_host(), info) != MLA_OK) return;
  for (size_t source = 0; source < harness::kSources; ++source) {
    const mla_cache& cache = host.cache_of(source);
    std::ranges::fill(host.view<int32_t>(of_source(source, harness::Array::kIndices)),
                      cache.num_pages * cache.page_size - 1);
  }
  std::ranges::fill(host.view<int32_t>(harness::Array::kPageTable), host.cache.num_pages - 1);
  std::ranges::fill(host.view<int32_t>(harness::Array::kKvLens), host.cache.page_size);
  const reference::Attention call = host.reference();
  const reference::Query last{call.batch() - 1, call.q_len(0) - 1, call.heads() - 1};
  require(call.compute(last).out.size() == call.stored(last).out.size(), "widths agree");
}

// Returns whether it could be read.
bool read(const Folder& folder, std::string_view manifest) {
  folder.write("case.txt", manifest);
  try {
    cli::StoredCase stored = cli::read_case_folder(folder.path);
    use(stored.call);
    return true;
  } catch (const std::runtime_error& error) {
    require(std::string_view(error.what()).find(folder.path.string()) != std::string::npos,
            fmt::format("an error names its file: {}", error.what()));
    return false;
  }
}

}  // namespace
}  // namespace mla::fuzz

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace mla::fuzz;
  const std::string manifest(reinterpret_cast<const char*>(data), size);
  const Folder folder;
  write_tensors(folder, manifest);
  require(read(folder, manifest) == read(folder, saved_otherwise(manifest)),
          "how a file was saved changes nothing");
  return 0;
}
