#include "src/cli/text.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <fstream>
#include <sstream>

namespace mla::cli {
namespace {

bool parse(std::string_view text, double& value) {
  const char* const first = std::to_address(text.begin());
  const char* const last = std::to_address(text.end());
  const auto [end, error] = std::from_chars(first, last, value);
  return error == std::errc() && end == last;
}

}  // namespace

std::string read_file(const std::filesystem::path& path) {
  std::error_code ignored;
  const std::ifstream file(path, std::ios::binary);
  if (!file || std::filesystem::is_directory(path, ignored))
    fail("cannot read the file {}", path.string());
  std::ostringstream contents;
  contents << file.rdbuf();
  return contents.str();
}

std::string_view trim(std::string_view text) {
  constexpr std::string_view kBlank = " \t";
  text.remove_prefix(std::min(text.find_first_not_of(kBlank), text.size()));
  return text.substr(0, text.find_last_not_of(kBlank) + 1);
}

std::string lowercase(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return lower;
}

std::vector<Line> split_lines(std::string_view text, std::string_view source) {
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  if (text.find('\0') != std::string_view::npos)
    fail("{} is UTF-16 or binary; save it as UTF-8", source);
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  std::vector<Line> lines;
  for (int number = 1; !text.empty(); ++number) {
    const size_t end = std::min(text.find_first_of("\r\n"), text.size());
    const std::string_view line = trim(text.substr(0, end));
    if (!line.empty() && line[0] != '#') {
      lines.push_back({fmt::format("{}:{}", source, number), std::string(line)});
    }
    text.remove_prefix(end);
    text.remove_prefix(text.starts_with("\r\n") ? 2 : std::min<size_t>(1, text.size()));
  }
  return lines;
}

std::vector<std::string> split_words(std::string_view text) {
  std::istringstream stream{std::string(text)};
  std::vector<std::string> words;
  for (std::string word; stream >> word;) words.push_back(word);
  return words;
}

std::string plain_form(std::string_view text) {
  double value = 0;
  return parse(text, value) ? fmt::format("{}", value) : lowercase(text);
}

int parse_int(std::string_view text, std::string_view what, int low, int high) {
  double value = 0;
  if (!parse(text, value) || value != std::trunc(value) || value < low || value > high) {
    fail("{} is '{}'; it must be a whole number from {} to {}", what, text, low, high);
  }
  if (text.ends_with(".000"))
    fail("{} is '{}', which may mean thousands; write it with no point", what, text);
  return static_cast<int>(value);
}

double parse_positive(std::string_view text, std::string_view what) {
  double value = 0;
  if (!parse(text, value) || !std::isfinite(value) || value <= 0) {
    fail("{} is '{}'; it must be a positive number, such as 0.07", what, text);
  }
  return value;
}

size_t parse_choice(std::string_view text, std::string_view what,
                    std::initializer_list<std::string_view> choices) {
  const auto* found = std::ranges::find(choices, lowercase(text));
  if (found == choices.end())
    fail("{} is '{}'; it must be one of {}", what, text, fmt::join(choices, ", "));
  return found - choices.begin();
}

}  // namespace mla::cli
