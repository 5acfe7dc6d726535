// Reading text as people save and type it.
#pragma once

#include <fmt/format.h>

#include <climits>
#include <filesystem>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace mla::cli {

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw std::runtime_error(fmt::format(message, std::forward<Args>(args)...));
}

struct Line {
  std::string where;  // "file:number", for messages
  std::string text;
};

std::string read_file(const std::filesystem::path& path);

// Trimmed lines of any ending, less a byte order mark, blank lines and those that start with #.
std::vector<Line> split_lines(std::string_view text, std::string_view source);

std::vector<std::string> split_words(std::string_view text);
std::string_view trim(std::string_view text);
std::string lowercase(std::string_view text);

// Returns a number in its shortest form, and other text in lowercase.
std::string plain_form(std::string_view text);

// `what` starts the message if the text is not such a number. A whole number may be written as
// pandas and spreadsheets do, such as 4096.0 or 1.28E+02.
int parse_int(std::string_view text, std::string_view what, int low = 1, int high = INT_MAX);
double parse_positive(std::string_view text, std::string_view what);

// The index of `text` in `choices`, whatever its case.
size_t parse_choice(std::string_view text, std::string_view what,
                    std::initializer_list<std::string_view> choices);

}  // namespace mla::cli
