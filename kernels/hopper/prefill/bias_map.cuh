// A map of which tiles a bias hides and which it leaves as they are. Frameworks pass a mask as a
// bias of 0 and -infinity, and most tiles of such a bias are one or the other.
//
// A launch before the attention kernel writes the map, with a block for each cell of 128 queries by
// 128 keys. All the heads and requests that share a bias share its cells.
#pragma once

#include "kernels/common/attention/problem.hpp"
#include "kernels/gpu/sm90/ptx.cuh"

namespace mla::gpu::hopper::prefill {

class BiasMap {
 public:
  static constexpr int kCellSize = 128;
  static constexpr int kThreads = 2 * kCellSize;

  // The bits of a cell, for whether any of its values is not -infinity, and any is not 0.
  enum Bits : uint32_t { kShowsKeys = 1, kAdds = 2, kMixed = kShowsKeys | kAdds };

  // There is no map if its cells need over `room_bytes`. Nor has a batch-invariant call one, since
  // a tile rounds differently when its bias is left out.
  BiasMap(const Problem& p, uint8_t* room, size_t room_bytes) {
    if (!p.bias.exists() || p.invariant) return;
    const Tensor& values = p.bias.values;
    const int queries = p.queries.offsets != nullptr ? p.queries.tokens : p.queries.q_len;
    rows_ = values.token_stride != 0 ? min(p.bias.q_len, queries) : 1;
    heads_ = values.head_stride != 0 ? p.heads() : 1;
    row_cells_ = ceil_div(rows_, kCellSize);
    col_cells_ = ceil_div(p.bias.kv_len, kCellSize);
    const int64_t matrices = int64_t{values.outer_stride != 0 ? p.batch : 1} * heads_;
    if (matrices > static_cast<int64_t>(room_bytes) / row_cells_ / col_cells_) return;
    cells_ = room;
    count_ = static_cast<int>(matrices) * row_cells_ * col_cells_;
  }

  int cells() const { return count_; }

  // Returns the bits of a tile. `first` is its first query and `last` its last, and those and
  // `keys` count from the start of their request. A tile that the bias does not cover is mixed.
  MLA_DEVICE uint32_t of_tile(const Bias& bias, RowIndex first, int last, Span keys) const {
    if (cells_ == nullptr || last >= bias.q_len || keys.end > bias.kv_len || keys.empty())
      return kMixed;
    const int matrix =
        (bias.values.outer_stride != 0 ? first.outer : 0) * heads_ + min(first.head, heads_ - 1);
    const uint8_t* row =
        cells_ + (matrix * row_cells_ + min(first.token / kCellSize, row_cells_ - 1)) * col_cells_;
    return row[keys.begin / kCellSize] | row[(keys.end - 1) / kCellSize];
  }

  // Writes the block's cell. It stops reading once the cell is known to be mixed.
  MLA_DEVICE void write_cell(const Bias& bias) const {
    constexpr int kOwnRows = 8;  // the loads that a thread has in flight
    const auto cell = static_cast<int>(blockIdx.x);
    const int matrix = cell / col_cells_ / row_cells_;
    const int first = cell / col_cells_ % row_cells_ * kCellSize;
    const int last = min(first + kCellSize, rows_) - 1;
    const int col =
        min(cell % col_cells_ * kCellSize + thread_index() % kCellSize, bias.kv_len - 1);
    uint32_t bits = 0;
    MLA_NO_UNROLL
    for (int row = first; row <= last && bits != kMixed; row += 2 * kOwnRows) {
      bool shows = false;
      bool adds = false;
      MLA_UNROLL
      for (int i = 0; i < kOwnRows; ++i) {
        const int own = min(row + 2 * i + thread_index() / kCellSize, last);
        const float value =
            read_plain(bias.values.row({matrix / heads_, own, matrix % heads_}), col, bias.code);
        shows |= value != -kInfinity;
        adds |= value != 0;
      }
      if (any_thread<kThreads>(0, shows)) bits |= kShowsKeys;
      if (any_thread<kThreads>(0, adds)) bits |= kAdds;
    }
    if (thread_index() == 0) cells_[cell] = static_cast<uint8_t>(bits);
  }

 private:
  uint8_t* cells_ = nullptr;  // [requests, heads, row cells, column cells]
  int count_ = 0;
  int rows_ = 0;
  int heads_ = 0;
  int row_cells_ = 0;
  int col_cells_ = 0;
};

}  // namespace mla::gpu::hopper::prefill
