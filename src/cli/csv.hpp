// Tables with a header row, separated by commas, semicolons or tabs. The header is the first line
// that has the column "name", and lines above it are titles.
#pragma once

#include <map>

#include "src/cli/text.hpp"

namespace mla::cli {

struct Record {
  std::string where;
  std::map<std::string, std::string> cells;  // by lowercase column name

  // Fails if the table has no such column.
  const std::string& at(const std::string& column) const;
};

std::vector<Record> parse_csv(std::string_view text, std::string_view source);

// A cell as it must be written.
std::string quote_csv(std::string_view cell);

}  // namespace mla::cli
