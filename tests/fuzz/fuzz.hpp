// What the fuzz targets share.
#pragma once

#include <fmt/format.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

namespace mla::fuzz {

inline void require(bool condition, std::string_view promise) {
  if (condition) return;
  fmt::print(stderr, "broken: {}\n", promise);
  std::abort();
}

// What the dry kernels know of the call in hand.
struct Watch {
  int launches = 0;
  uintptr_t workspace = 0;
  uint64_t workspace_bytes = 0;
};
inline Watch watch;

// A folder that lasts as long as this does.
class Folder {
 public:
  Folder() { std::filesystem::create_directories(path); }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder() {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }

  std::string write(const std::string& name, std::string_view contents) const {
    std::ofstream(path / name, std::ios::binary) << contents;
    return (path / name).string();
  }

  const std::filesystem::path path =
      std::filesystem::temp_directory_path() / fmt::format("mla-fuzz-{}", getpid());
};

// The same lines as another editor might save them.
inline std::string saved_otherwise(std::string_view text) {
  std::string other = text.starts_with("\xef\xbb\xbf") ? "" : "\xef\xbb\xbf";
  for (const char c : text) other += c == '\n' ? " \r\n\r\n  " : std::string(1, c);
  return other;
}

}  // namespace mla::fuzz
