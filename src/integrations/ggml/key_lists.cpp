#include "src/integrations/ggml/key_lists.hpp"

#include <algorithm>
#include <span>

namespace mla::ggml {
namespace {

constexpr uint16_t kHidden = 0xfc00;  // -infinity
constexpr size_t kTileKeys = 64;

}  // namespace

std::optional<KeyLists> list_keys(const ggml_tensor& mask, int64_t tokens, int64_t keys) {
  const auto row = [&](int64_t index) {
    const char* first = static_cast<const char*>(mask.data) + index / tokens * mask.nb[3] +
                        index % tokens * mask.nb[1];
    return std::span(reinterpret_cast<const uint16_t*>(first), keys);
  };
  KeyLists lists;
  lists.lengths.resize(mask.ne[3] * tokens);
  size_t listed = 0;
  size_t tiled = 0;  // the keys of the tiles that a dense call would compute
  for (int64_t index = 0; int32_t& length : lists.lengths) {
    for (std::span rest = row(index++); !rest.empty();) {
      const std::span tile = rest.first(std::min(rest.size(), kTileKeys));
      rest = rest.subspan(tile.size());
      uint16_t visible = 0;
      uint16_t hidden = 0;
      for (const uint16_t value : tile) {
        visible += value == 0 ? 1 : 0;
        hidden += value == kHidden ? 1 : 0;
      }
      if (visible + size_t{hidden} < tile.size()) return {};
      length += visible;
      tiled += visible > 0 ? tile.size() : 0;
    }
    listed += length;
    lists.size = std::max(lists.size, length);
  }
  if (listed == 0 || 2 * listed > tiled) return {};

  lists.columns.resize(lists.lengths.size() * lists.size);
  for (int64_t index = 0; index < std::ssize(lists.lengths); ++index) {
    int32_t* next = &lists.columns[index * lists.size];
    for (int32_t column = 0; const uint16_t value : row(index)) {
      if (value == 0) *next++ = column;
      ++column;
    }
  }
  return lists;
}

}  // namespace mla::ggml
