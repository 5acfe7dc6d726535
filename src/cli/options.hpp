// A command's arguments: "--name value", "--name=value", "--switch" and plain words.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "src/harness/client.hpp"

namespace mla::cli {

class Options {
 public:
  // Besides `valued`, every command takes --device and --threads.
  Options(std::span<const std::string> arguments, std::vector<std::string> valued,
          const std::vector<std::string>& switches = {});

  const std::vector<std::string>& words() const { return words_; }
  void forbid_words() const;

  bool has(const std::string& name) const { return values_.contains(name); }
  const char* text(const std::string& name) const;  // null if absent
  int number(const std::string& name, int fallback, int highest) const;

  std::unique_ptr<harness::Client> open_device() const;

 private:
  std::map<std::string, std::string> values_;
  std::vector<std::string> words_;
};

// Such as "NVIDIA H200 (cuda:0, sm_90, 132 SMs)".
std::string describe(const mla_device_info& device);

const char* backend_name(mla_backend backend);

}  // namespace mla::cli
