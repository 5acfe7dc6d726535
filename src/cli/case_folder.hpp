// Case folders: a call's inputs with the results that some implementation gave. See docs/cli.md.
#pragma once

#include <filesystem>

#include "src/harness/case.hpp"

namespace mla::cli {

// The case's out and lse arrays hold the stored results.
harness::HostCase read_case_folder(const std::filesystem::path& folder);

}  // namespace mla::cli
