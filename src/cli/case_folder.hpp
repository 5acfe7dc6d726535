// Case folders: a call's inputs with the results that some implementation gave. See docs/cli.md.
#pragma once

#include <filesystem>

#include "src/harness/case.hpp"

namespace mla::cli {

struct StoredCase {
  harness::HostCase call;  // its outputs hold the stored results
  // If not empty, the value of every slot of the first cache before it was quantized.
  std::vector<std::byte> cache_source;
  mla_format source_format = 0;
};

StoredCase read_case_folder(const std::filesystem::path& folder);

}  // namespace mla::cli
