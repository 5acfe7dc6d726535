#include "src/cli/options.hpp"

#include <algorithm>
#include <array>

#include "src/cli/text.hpp"

namespace mla::cli {

Options::Options(std::span<const std::string> arguments, std::vector<std::string> valued,
                 const std::vector<std::string>& switches) {
  valued.insert(valued.end(), {"device", "threads"});
  for (size_t i = 0; i < arguments.size(); ++i) {
    const std::string& argument = arguments[i];
    if (!argument.starts_with("-")) {
      words_.push_back(argument);
      continue;
    }
    const size_t equals = argument.find('=');
    const std::string name = argument.starts_with("--") ? argument.substr(0, equals).substr(2) : "";
    if (has(name)) fail("--{} is given twice", name);
    if (std::ranges::count(switches, name) > 0) {
      if (equals != std::string::npos) fail("--{} takes no value", name);
      values_[name] = "";
    } else if (std::ranges::count(valued, name) == 0) {
      fail("unknown option '{}'; see mla --help", argument);
    } else if (equals != std::string::npos) {
      values_[name] = argument.substr(equals + 1);
    } else if (i + 1 < arguments.size()) {
      values_[name] = arguments[++i];
    } else {
      fail("--{} needs a value", name);
    }
  }
}

void Options::forbid_words() const {
  if (!words_.empty()) fail("unexpected argument '{}'; see mla --help", words_[0]);
}

const char* Options::text(const std::string& name) const {
  return has(name) ? values_.at(name).c_str() : nullptr;
}

int Options::number(const std::string& name, int fallback, int highest) const {
  return has(name) ? parse_int(values_.at(name), "--" + name, 1, highest) : fallback;
}

std::unique_ptr<harness::Client> Options::open_device() const {
  const std::string_view device = has("device") ? text("device") : "auto";
  const size_t colon = device.find(':');
  const auto backend = static_cast<mla_backend>(
      parse_choice(device.substr(0, colon), "--device", {"auto", "cpu", "cuda", "hip"}));
  const int index = colon == std::string_view::npos
                        ? 0
                        : parse_int(device.substr(colon + 1), "the number in --device", 0);
  const int threads = number("threads", 0, INT_MAX);
  if (backend != MLA_BACKEND_AUTO || !has("kernel")) {
    return std::make_unique<harness::Client>(backend, index, threads);
  }
  // A forced kernel says which back end is meant.
  for (const mla_kernel_info& kernel : harness::Client(MLA_BACKEND_CPU, 0, 1).kernels()) {
    if (values_.at("kernel") == kernel.name)
      return std::make_unique<harness::Client>(kernel.backend, index, threads);
  }
  fail("--kernel is '{}'; mla info lists the kernels", text("kernel"));
}

const char* backend_name(mla_backend backend) {
  return std::array{"auto", "cpu", "cuda", "hip"}.at(backend);
}

std::string describe(const mla_device_info& device) {
  return fmt::format("{} ({}:{}, {}, {} {})", device.name, backend_name(device.backend),
                     device.device, device.architecture, device.compute_units,
                     std::array{"", "threads", "SMs", "CUs"}.at(device.backend));
}

}  // namespace mla::cli
