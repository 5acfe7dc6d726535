// One split on one CPU thread. It converts a KV tile to the form that its products take, and runs
// each of its 16-row query tiles against it. Keys that no row sees are not read, and a query tile
// skips the KV tiles of which it sees nothing.
//
// Each panel of a wide key has buffers of its own. Their scores are added up in the first's, which
// also hold the masks and the softmax.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <span>
#include <utility>

#include "kernels/common/numeric/q8.hpp"
#include "kernels/common/numeric/quantized_row.hpp"
#include "kernels/common/scheduler/float_results.hpp"
#include "kernels/cpu/row_masks.hpp"
#include "kernels/cpu/tile_order.hpp"

namespace mla::cpu {

// Up to kTileKeys consecutive keys of a KV tile. A word has a bit for each.
struct Part {
  int place;  // the tile row of its first key
  int keys;   // with padding
  uint64_t present;
  // Keys that only some rows see, and whose values are not finite. They are zeros in the tile,
  // since a weight of 0 would not keep them from the other rows, and the rows that see them become
  // NaN.
  uint64_t withheld;
  PartMask mask;
};

template <class Tile>
struct Buffers {
  QueryTile q_tiles[kQueryTiles];
  Tile tile;
  RowMasks masks;
  Part parts[Tile::kKeys / kTileKeys];
};

template <class Tile>
class SplitAttention {
  using Value = Tile::Value;
  static constexpr bool kIsBf16Tile = std::is_same_v<Tile, Bf16Tile>;

 public:
  SplitAttention(const Problem& p, const Schedule& s, const Simd& simd,
                 const Products<Tile>& products, const Split& split,
                 std::span<Buffers<Tile>> panels)
      : p_(p),
        s_(s),
        simd_(simd),
        products_(products),
        split_(split),
        order_(p, split),
        panels_(panels),
        buffers_(panels[0]),
        q_tiles_(ceil_div(split.block.rows, kQueryTileRows)),
        extent_(extent_of(0, 0)) {}

  // Computes the split. `next` is the split that the thread takes after it, if any, whose first
  // keys are prefetched.
  void run(const Split* next) {
    buffers_.masks.start(p_, split_, q_tiles_ * kQueryTileRows);
    for (int i = 0; i < q_tiles_ * panels(); ++i) start(i % q_tiles_, i / q_tiles_);
    for (int source = 0; source < kSources; ++source) {
      const KeyRun& run = split_.runs[source];
      for (int key = run.begin; key < run.end;) {
        key = load_tile(p_.sources[source], run, key);
        if (key < run.end || next == nullptr) {
          plan_prefetch(p_.sources[source], order_, run, key);
        } else {
          plan_prefetch(p_.sources[0], TileOrder(p_, *next), next->runs[0], next->runs[0].begin);
        }
        attend_to_tile();
      }
    }
    for (int row = 0; row < split_.block.rows; ++row) store(row);
  }

 private:
  std::span<Part> parts() const { return {buffers_.parts, part_count_}; }

  int panels() const { return static_cast<int>(panels_.size()); }

  int value_cols(int panel) const { return clamp(p_.d_v - panel * kMaxDv, 0, kMaxDv); }

  Extent extent_of(int panel, int keys) const {
    const Span cols = p_.panel_cols(panel);
    return {keys, round_up(cols.end - cols.begin, kProductStep), p_.has_cache() ? 0 : kSeparateCols,
            round_up(value_cols(panel), kProductStep), p_.scale_log2};
  }

  void convert(Code code, const char* from, float* to, int count) const {
    read_floats(simd_, code, from, to, count);
  }

  static void convert(Code /*bf16*/, const char* from, uint16_t* to, int count) {
    std::memcpy(to, from, count * sizeof *to);
  }

  // Converts the columns `cols` of a row, in runs that share a number format and a scale.
  void read(const QuantizedTensor& tensor, RowIndex at, Span cols, Value* to) const {
    if constexpr (!kIsBf16Tile) {
      if (tensor.format == Format::kQ8)
        return simd_.q8_to_floats(
            tensor.latent.row(at) + cols.begin / Q8Block::kValues * sizeof(Q8Block), to,
            cols.end - cols.begin);
    }
    const QuantizedRow row(tensor, at);
    for (int col = cols.begin, count = 0; col < cols.end; col += count, to += count) {
      const Code code = row.code(col);
      count = (col < tensor.rope_col ? min(tensor.rope_col, cols.end) : cols.end) - col;
      if (bits_of(code) >= 16) {
        convert(code, row.column(col), to, count);
      } else if constexpr (!kIsBf16Tile) {
        count = min(count, tensor.scheme.is_shuffled ? kChunkBytes : 1 << tensor.scheme.group_log2);
        simd_.dequantize(tensor.scheme.minifloat(code),
                         reinterpret_cast<const uint8_t*>(row.column(col)),
                         row.is_scaled(col) ? row.scale(col) : 1, to, count);
      }
    }
  }

  void start(int index, int panel) {
    QueryTile& q_tile = panels_[panel].q_tiles[index];
    const Extent extent = extent_of(panel, 0);
    for (int lane = 0; lane < kQueryTileRows; ++lane) {
      const int row = index * kQueryTileRows + lane;
      std::array<Value, kMaxDqk> query{};
      if (row < split_.block.rows)
        read(p_.q, split_.block.locate(p_, row), p_.panel_cols(panel), query.data());
      products_.write_query(q_tile, lane, extent, query.data());
    }
    std::fill_n(q_tile.out, extent.value_cols, Column{});
    std::fill_n(q_tile.max.rows, kQueryTileRows, -kInfinity);
    std::fill_n(q_tile.sum, kQueryTileRows, 0);
  }

  // Points the prefetcher at the tile that starts at `key`. It covers as much of each part as is
  // contiguous in memory.
  void plan_prefetch(const KeySource& source, const TileOrder& order, const KeyRun& run, int key) {
    ahead_ = {};
    const Tensor& rows = source.rows.latent;
    const int64_t step = source.pages.page_size.value() > 1 ? rows.token_stride : rows.outer_stride;
    if (p_.queries.listing != Listing::kNone || step > kMaxDqk * kValueBytes) return;
    // Prefetching runs this much ahead of an even pace, so that the last lines arrive in time.
    constexpr float kHaste = 1.2F;
    const int terms =
        extent_.keys * (extent_.depth + extent_.value_cols) / products_.word_values * q_tiles_;
    const float share = kHaste / static_cast<float>(max(terms, 1));
    for (int part = 0; part < products_.parts && key < run.end; ++part, key += kTileKeys) {
      const KeyRun next = order.at(run, key);
      const KeySlot slot = source.locate(next, next.begin, p_.faults);
      if (!slot.present()) return;
      const int wanted = min(next.end - next.begin, kTileKeys);
      const KeySlot last = source.locate(next, next.begin + wanted - 1, p_.faults);
      const char* first = rows.row({slot.page, slot.token, 0});
      // Small pages that follow each other in memory count as one.
      const bool is_run =
          last.present() && rows.row({last.page, last.token, 0}) - first == (wanted - 1) * step;
      const int keys = is_run ? wanted : min(wanted, source.pages.page_size.value() - slot.token);
      const int lines = keys * static_cast<int>(step) / Prefetcher::kLineBytes;
      ahead_.parts[part] = {first, lines};
      ahead_.pace += static_cast<float>(lines) * share;
    }
  }

  // Loads the tile that starts at `key`, and returns the key after it. Parts that no row sees are
  // left out, unless the call is batch-invariant and its tiles must not depend on the rows.
  int load_tile(const KeySource& source, const KeyRun& run, int key) {
    extent_.keys = 0;
    part_count_ = 0;
    for (; std::cmp_less(part_count_, products_.parts) && key < run.end; key += kTileKeys) {
      const KeyRun keys = order_.at(run, key);
      if (keys.empty()) continue;
      Part& part = buffers_.parts[part_count_];
      buffers_.masks.read(p_, simd_, keys, part.mask);
      if (part.mask.seen_by_any == 0 && !(p_.invariant && products_.parts > 1)) continue;
      load_part(source, keys, part);
      ++part_count_;
    }
    if (products_.prepare != nullptr && part_count_ > 0) products_.prepare(buffers_.tile, extent_);
    return key;
  }

  // Returns the address of kTileKeys keys if the cache already has them in the tile's layout, and
  // else null.
  const uint16_t* find_in_place(const KeySource& source, const KeyRun& run, int head) const {
    const QuantizedTensor& rows = source.rows;
    if (run.list != nullptr || !p_.aligned || rows.rope_col != kMaxDqk ||
        rows.latent.token_stride != sizeof *Tile::rows)
      return nullptr;
    const KeySlot first = source.locate(run, run.begin, p_.faults);
    const bool is_whole =
        first.present() && source.pages.page_size.value() - first.token >= kTileKeys;
    return is_whole
               ? reinterpret_cast<const uint16_t*>(rows.latent.row({first.page, first.token, head}))
               : nullptr;
  }

  void load_part(const KeySource& source, const KeyRun& run, Part& part) {
    const int head = p_.kv_repeats.quotient(split_.block.kv_head);
    part.place = extent_.keys;
    part.keys = round_up(min(run.end - run.begin, kTileKeys), kProductStep);
    part.present = part.withheld = 0;
    extent_.keys += part.keys;
    if constexpr (kIsBf16Tile) {
      const uint16_t* in_place =
          part.mask.seen_by_all == UINT64_MAX ? find_in_place(source, run, head) : nullptr;
      const uint16_t* first = in_place != nullptr ? in_place : buffers_.tile.rows[part.place];
      for (int key = 0; key < part.keys; key += kProductStep)
        buffers_.tile.steps[(part.place + key) / kProductStep] = first + ptrdiff_t{key} * kMaxDqk;
      if (in_place != nullptr) {
        part.present = UINT64_MAX;
        return;
      }
    }
    // All slots are looked up first. Between rows, each lookup would wait for the stores of the row
    // before.
    std::array<KeySlot, kTileKeys> slots;
    for (int key = 0; key < part.keys; ++key)
      slots[key] = source.locate(run, run.begin + key, p_.faults);
    for (int panel = 0; panel < panels(); ++panel) load_panel(source, slots, head, panel, part);
  }

  void load_panel(const KeySource& source, const std::array<KeySlot, kTileKeys>& slots, int head,
                  int panel, Part& part) {
    const Extent extent = extent_of(panel, 0);
    const Span own = p_.panel_cols(panel);
    const int cols = max(extent.depth, extent.value_col + extent.value_cols);
    for (int key = 0; key < part.keys; ++key) {
      const uint64_t bit = uint64_t{1} << key;
      const bool is_read = slots[key].present() && (part.mask.seen_by_any & bit) != 0;
      Value* row = panels_[panel].tile.rows[part.place + key];
      std::fill(row + (is_read ? own.end - own.begin : 0), row + cols, Value{});
      if (!is_read) continue;
      part.present |= bit;
      const RowIndex at{slots[key].page, slots[key].token, head};
      read(source.rows, at, own, row);
      if (!p_.has_cache())
        convert(source.rows.scheme.latent, p_.values.row(at), row + extent.value_col, p_.d_v);
      if ((part.mask.seen_by_all & bit) != 0 || has_finite_value(row, extent)) continue;
      part.withheld |= bit;
      std::fill_n(row, cols, Value{});
    }
  }

  bool has_finite_value(const Value* row, Extent extent) const {
    const auto columns = static_cast<int>(extent.value_cols * sizeof(Value) / sizeof(Column));
    return !simd_.has_special(row + extent.value_col, columns,
                              kIsBf16Tile ? 0x7f807f80U : 0x7f800000U);
  }

  bool sees_any(int q_tile) const {
    uint64_t seen = 0;
    for (const Part& part : parts()) {
      for (int lane = 0; lane < kQueryTileRows; ++lane)
        seen |= part.mask.seen[q_tile * kQueryTileRows + lane] & part.present;
    }
    return seen != 0;
  }

  // Takes the query tiles that see any of the KV tile, as many at once as the products do.
  void attend_to_tile() {
    for (int first = 0, count = 0; first < q_tiles_; first += max(count, 1)) {
      count = 0;
      while (count < min(products_.q_tiles, q_tiles_ - first) && sees_any(first + count)) ++count;
      if (count == 0) continue;
      QueryTile* q_tiles = &buffers_.q_tiles[first];
      products_.score(q_tiles, count, buffers_.tile, extent_, ahead_);
      if (panels() > 1) add_second_panel_scores(first, count);
      for (int q_tile = first; q_tile < first + count; ++q_tile) apply_softmax(q_tile);
      products_.accumulate(q_tiles, count, buffers_.tile, extent_, ahead_);
      if (panels() > 1) accumulate_second_panel(first, count);
    }
  }

  // These two take `count` query tiles from the `first`.
  void add_second_panel_scores(int first, int count) {
    Buffers<Tile>& second = panels_[1];
    products_.score(&second.q_tiles[first], count, second.tile, extent_of(1, extent_.keys), ahead_);
    for (int q_tile = first; q_tile < first + count; ++q_tile) {
      for (int key = 0; key < extent_.keys; ++key) {
        for (int lane = 0; lane < kQueryTileRows; ++lane)
          buffers_.q_tiles[q_tile].scores[key].rows[lane] +=
              second.q_tiles[q_tile].scores[key].rows[lane];
      }
    }
  }

  void accumulate_second_panel(int first, int count) {
    Buffers<Tile>& second = panels_[1];
    for (int q_tile = first; q_tile < first + count; ++q_tile) {
      std::copy_n(buffers_.q_tiles[q_tile].scores, extent_.keys, second.q_tiles[q_tile].scores);
      second.q_tiles[q_tile].factors = buffers_.q_tiles[q_tile].factors;
    }
    products_.accumulate(&second.q_tiles[first], count, second.tile, extent_of(1, extent_.keys),
                         ahead_);
  }

  // Turns a query tile's scores into weights.
  void apply_softmax(int index) {
    QueryTile& q_tile = buffers_.q_tiles[index];
    const bool takes_logits = p_.bias.exists() || p_.softcap_log2 > 0;
    if (takes_logits) simd_.to_logits(q_tile, p_.softcap_log2, extent_);
    for (const Part& part : parts()) {
      Column* scores = q_tile.scores + part.place;
      std::array<uint64_t, kQueryTileRows> seen;
      uint64_t seen_by_all = UINT64_MAX;
      for (int lane = 0; lane < kQueryTileRows; ++lane) {
        const int row = index * kQueryTileRows + lane;
        seen_by_all &= seen[lane] = part.mask.seen[row] & part.present;
        if (const float* bias = part.mask.bias[row]) {
          for (int key = 0; key < part.keys; ++key)
            scores[key].rows[lane] = Bias::add_finite(scores[key].rows[lane], bias[key]);
        }
        if (const uint64_t spoilt = seen[lane] & part.withheld; spoilt != 0)
          scores[std::countr_zero(spoilt)].rows[lane] = kNan;
      }
      if (seen_by_all != low_bits(part.keys)) simd_.hide(scores, part.keys, seen.data());
    }
    simd_.softmax(q_tile, takes_logits ? 1.0F : p_.scale_log2, extent_);
  }

  void store(int row) const {
    const QueryTile& q_tile = buffers_.q_tiles[row / kQueryTileRows];
    const int lane = row % kQueryTileRows;
    const Softmax softmax{q_tile.max.rows[lane], static_cast<float>(q_tile.sum[lane])};
    const RowEnd end = softmax.finish(split_.sink_logit(p_, row));
    const int count = value_panels(p_.d_v);
    for (int panel = 0; panel < count; ++panel) {
      FloatPartialRow whole;
      auto& [out, lse2] = split_.is_partial()
                              ? *s_.partial<FloatPartialRow>(split_.partial_row + row, panel, count)
                              : whole;
      lse2 = end.lse2;
      products_.read_row(panels_[panel].q_tiles[row / kQueryTileRows], lane, end.normalizer,
                         extent_of(panel, 0), out);
      if (!split_.is_partial())
        store_floats(p_, split_.block.locate(p_, row), panel * kMaxDv, out, value_cols(panel));
    }
    split_.store_statistics(p_, s_, row, end.lse2, softmax.max);
  }

  const Problem& p_;
  const Schedule& s_;
  const Simd& simd_;
  const Products<Tile>& products_;
  const Split& split_;
  TileOrder order_;
  std::span<Buffers<Tile>> panels_;
  Buffers<Tile>& buffers_;  // those of the first panel
  int q_tiles_;
  Extent extent_;  // of the first panel
  Prefetcher ahead_;
  size_t part_count_ = 0;
};

}  // namespace mla::cpu
