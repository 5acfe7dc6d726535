#include "src/cli/csv.hpp"

#include <algorithm>

namespace mla::cli {
namespace {

std::vector<std::string> split_cells(const Line& line, char separator) {
  std::vector<std::string> cells(1);
  bool quoted = false;
  char previous = 0;
  for (const char c : line.text) {
    if (c == '"') {
      if (!quoted && previous == '"') cells.back() += c;
      quoted = !quoted;
    } else if (c == separator && !quoted) {
      cells.emplace_back();
    } else {
      cells.back() += c;
    }
    previous = c;
  }
  if (quoted) fail("{}: a quote is not closed", line.where);
  for (std::string& cell : cells) cell = std::string(trim(cell));
  while (!cells.empty() && cells.back().empty()) cells.pop_back();
  return cells;
}

// Returns the separator of a header, or 0 for any other line, such as a title.
char separator_of_header(const Line& line) {
  if (std::ranges::count(line.text, '"') % 2 != 0) return 0;
  for (const char separator : {',', ';', '\t'}) {
    const std::vector<std::string> cells = split_cells(line, separator);
    if (cells.size() > 1 && std::ranges::count(cells, "name", lowercase) > 0) return separator;
  }
  return 0;
}

}  // namespace

const std::string& Record::at(const std::string& column) const {
  const auto found = cells.find(column);
  if (found == cells.end()) fail("{}: the header has no column '{}'", where, column);
  return found->second;
}

std::vector<Record> parse_csv(std::string_view text, std::string_view source) {
  std::vector<Record> records;
  std::vector<std::string> header;
  char separator = 0;
  for (const Line& line : split_lines(text, source)) {
    if (header.empty()) separator = separator_of_header(line);
    if (separator == 0) continue;
    std::vector<std::string> cells = split_cells(line, separator);
    if (header.empty()) {
      for (const std::string& cell : cells) {
        if (!cell.empty() && std::ranges::count(header, lowercase(cell)) > 0) {
          fail("{}: the column '{}' appears twice", line.where, cell);
        }
        header.push_back(lowercase(cell));
      }
    } else if (cells.size() > header.size()) {
      fail("{}: {} cells, but the header has {}", line.where, cells.size(), header.size());
    } else if (!cells.empty()) {
      cells.resize(header.size());
      Record& record = records.emplace_back(Record{line.where, {}});
      for (size_t i = 0; i < header.size(); ++i) record.cells[header[i]] = cells[i];
    }
  }
  if (header.empty()) fail("{} has no header with the column 'name' and others", source);
  if (records.empty()) fail("{} has no rows below a header", source);
  return records;
}

std::string quote_csv(std::string_view cell) {
  if (cell.find_first_of(",\"#") == std::string_view::npos) return std::string(cell);
  std::string quoted = "\"";
  for (const char c : cell) quoted.append(c == '"' ? 2 : 1, c);
  return quoted + '"';
}

}  // namespace mla::cli
