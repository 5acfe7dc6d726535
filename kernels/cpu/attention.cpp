// Attention on the CPU. Each thread is a worker. It converts a KV tile to the form that its
// products take, and runs each of its 16-row query tiles against it. Its buffers are in the
// caller's workspace.
#include <algorithm>
#include <array>
#include <cstring>
#include <new>

#include "kernels/common/numeric/quantized_row.hpp"
#include "kernels/common/scheduler/tile_scheduler.hpp"
#include "kernels/cpu/kernels.hpp"
#include "kernels/cpu/processor.hpp"
#include "kernels/cpu/simd.hpp"
#include "src/runtime/cpu_device.hpp"

namespace mla::cpu {
namespace {

constexpr int kQueryTiles = 8;

template <class Tile>
struct Buffers {
  QueryTile q_tiles[kQueryTiles];
  Tile tile;
  RowView views[kQueryTiles * kQueryTileRows];
};

// Up to kTileKeys consecutive keys of a KV tile.
struct Part {
  int first_key;
  int place;  // the tile row of first_key
  int keys;
  uint64_t present;  // a bit for each key that is present
};

template <class Tile>
class SplitAttention {
  static constexpr int kParts = Tile::kKeys / kTileKeys;
  using Value = Tile::Value;
  static constexpr bool kIsBf16Tile = std::is_same_v<Tile, Bf16Tile>;
  static constexpr int kWordValues = kIsBf16Tile ? 2 : 1;

 public:
  SplitAttention(const Launch& launch, const Simd& simd, const Products<Tile>& products,
                 const Split& split, Buffers<Tile>& buffers)
      : p_(launch.problem),
        s_(launch.schedule),
        simd_(simd),
        products_(products),
        split_(split),
        buffers_(buffers),
        q_tiles_(ceil_div(split.block.rows, kQueryTileRows)),
        extent_{0, round_up(p_.d_qk, kProductStep), p_.has_cache() ? 0 : kSeparateCols,
                round_up(p_.d_v, kProductStep)} {}

  // Computes the split. `next` is the split that the thread takes after it, if any, whose first
  // keys are prefetched.
  void run(const Split* next) {
    for (int q_tile = 0; q_tile < q_tiles_; ++q_tile) start(q_tile);
    for (int source = 0; source < kSources; ++source) {
      const KeyRun& run = split_.runs[source];
      for (int key = run.begin; key < run.end;) {
        key = load_tile(p_.sources[source], run, key);
        if (key < run.end || next == nullptr) {
          plan_prefetch(p_.sources[source], run, key);
        } else {
          plan_prefetch(p_.sources[0], next->runs[0], next->runs[0].begin);
        }
        for (int first = 0; first < q_tiles_; first += products_.q_tiles)
          attend(first, min(products_.q_tiles, q_tiles_ - first));
      }
    }
    for (int row = 0; row < split_.block.rows; ++row) store(row);
  }

 private:
  void convert(Code code, const char* from, float* to, int count) const {
    (code == Code::kBf16 ? simd_.bf16_to_floats : simd_.fp16_to_floats)(
        reinterpret_cast<const uint16_t*>(from), to, count);
  }

  static void convert(Code /*bf16*/, const char* from, uint16_t* to, int count) {
    std::memcpy(to, from, count * sizeof *to);
  }

  // Converts a row, in runs of columns that share a number format and a scale.
  void read(const QuantizedTensor& tensor, RowIndex at, Value* to) const {
    const QuantizedRow row(tensor, at);
    for (int col = 0, count = 0; col < p_.d_qk; col += count) {
      const Code code = row.code(col);
      count = (col < tensor.rope_col ? tensor.rope_col : p_.d_qk) - col;
      if (!row.is_scaled(col)) {
        convert(code, row.column(col), to + col, count);
      } else if constexpr (!kIsBf16Tile) {
        count = min(count, tensor.scheme.is_shuffled ? kChunkBytes : 1 << tensor.scheme.group_log2);
        simd_.dequantize(tensor.scheme.minifloat(code),
                         reinterpret_cast<const uint8_t*>(row.column(col)), row.scale(col),
                         to + col, count);
      }
    }
  }

  void start(int index) {
    QueryTile& q_tile = buffers_.q_tiles[index];
    for (int lane = 0; lane < kQueryTileRows; ++lane) {
      const int row = index * kQueryTileRows + lane;
      std::array<Value, kMaxDqk> query{};
      if (row < split_.block.rows) read(p_.q, split_.block.locate(p_, row), query.data());
      products_.write_query(q_tile, lane, extent_, query.data());
      buffers_.views[row] = split_.view(p_, row);
    }
    std::fill_n(q_tile.out, extent_.value_cols, Column{});
    std::fill_n(q_tile.max.rows, kQueryTileRows, -kInfinity);
    std::fill_n(q_tile.sum, kQueryTileRows, 0);
  }

  // Points the prefetcher at the tile that starts at `key`. It covers as much of each part as is
  // contiguous in memory.
  void plan_prefetch(const KeySource& source, const KeyRun& run, int key) {
    ahead_ = {};
    const Tensor& rows = source.rows.latent;
    if (p_.queries.listing != Listing::kNone || rows.token_stride > kMaxDqk * kValueBytes) return;
    // Prefetching runs this much ahead of an even pace, so that the last lines arrive in time.
    constexpr float kHaste = 1.2F;
    const int terms = extent_.keys * (extent_.depth + extent_.value_cols) / kWordValues * q_tiles_;
    const float share = kHaste / static_cast<float>(max(terms, 1));
    for (int part = 0; part < products_.parts && key < run.end; ++part, key += kTileKeys) {
      const KeySlot slot = source.locate(run, key, p_.faults);
      if (!slot.present()) return;
      const int keys =
          min(min(run.end - key, kTileKeys), source.pages.page_size.value() - slot.token);
      const int lines = keys * static_cast<int>(rows.token_stride) / Prefetcher::kLineBytes;
      ahead_.parts[part] = {rows.row({slot.page, slot.token, 0}), lines};
      ahead_.pace += static_cast<float>(lines) * share;
    }
  }

  // Loads the tile that starts at `key`, and returns the key after it.
  int load_tile(const KeySource& source, const KeyRun& run, int key) {
    extent_.keys = 0;
    for (part_count_ = 0; part_count_ < products_.parts && key < run.end; key += kTileKeys) {
      const KeyRun keys = split_.from(p_, run, key);
      if (!keys.empty()) load_part(source, keys, parts_[part_count_++]);
    }
    if (products_.prepare != nullptr) products_.prepare(buffers_.tile, extent_);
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
    const bool is_whole = first.present() && run.end - run.begin >= kTileKeys &&
                          source.pages.page_size.value() - first.token >= kTileKeys;
    return is_whole
               ? reinterpret_cast<const uint16_t*>(rows.latent.row({first.page, first.token, head}))
               : nullptr;
  }

  void load_part(const KeySource& source, const KeyRun& run, Part& part) {
    const int head = p_.kv_repeats.quotient(split_.block.kv_head);
    const int cols = max(extent_.depth, extent_.value_col + extent_.value_cols);
    part = {run.begin, extent_.keys, round_up(min(run.end - run.begin, kTileKeys), kProductStep),
            0};
    extent_.keys += part.keys;
    if constexpr (kIsBf16Tile) {
      const uint16_t* in_place = find_in_place(source, run, head);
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
    for (int key = 0; key < part.keys; ++key) {
      const KeySlot& slot = slots[key];
      Value* row = buffers_.tile.rows[part.place + key];
      std::fill(row + (slot.present() ? p_.d_qk : 0), row + cols, Value{});
      if (!slot.present()) continue;
      part.present |= uint64_t{1} << key;
      const RowIndex at{slot.page, slot.token, head};
      read(source.rows, at, row);
      if (!p_.has_cache())
        convert(source.rows.scheme.latent, p_.values.row(at), row + extent_.value_col, p_.d_v);
    }
  }

  void attend(int first, int count) {
    const int rows = count * kQueryTileRows;
    std::array<std::array<uint64_t, kMaxQueryTiles * kQueryTileRows>, kParts> seen{};
    for (int part = 0; part < part_count_; ++part) {
      for (int i = 0; i < rows; ++i)
        seen[part][i] = buffers_.views[first * kQueryTileRows + i].seen(parts_[part].first_key) &
                        parts_[part].present;
    }
    if (seen == decltype(seen){}) return;

    QueryTile* q_tiles = &buffers_.q_tiles[first];
    products_.score(q_tiles, count, buffers_.tile, extent_, ahead_);
    for (int part = 0; part < part_count_; ++part) {
      for (int i = 0; i < rows; ++i) mask(first * kQueryTileRows + i, parts_[part], seen[part][i]);
    }
    for (int i = 0; i < count; ++i)
      simd_.softmax(q_tiles[i], p_.bias.exists() ? 1.0F : p_.scale_log2, extent_);
    products_.accumulate(q_tiles, count, buffers_.tile, extent_, ahead_);
  }

  // Masks one row's scores. With a bias, this also turns them into logits.
  void mask(int row, const Part& part, uint64_t seen) {
    if (seen == UINT64_MAX && !p_.bias.exists()) return;
    for (int key = 0; key < part.keys; ++key) {
      float& score = buffers_.q_tiles[row / kQueryTileRows]
                         .scores[part.place + key]
                         .rows[row % kQueryTileRows];
      if ((seen >> key & 1U) == 0) {
        score = -kInfinity;
      } else if (p_.bias.exists()) {
        score = split_.add_bias(p_, score * p_.scale_log2, row, part.first_key + key);
      }
    }
  }

  void store(int row) const {
    const QueryTile& q_tile = buffers_.q_tiles[row / kQueryTileRows];
    const int lane = row % kQueryTileRows;
    const Softmax softmax{q_tile.max.rows[lane], static_cast<float>(q_tile.sum[lane])};
    PartialRow whole{};
    auto& [out, lse2] =
        split_.is_partial() ? *s_.partial<PartialRow>(split_.partial_row + row) : whole;
    const RowEnd end = softmax.finish(split_.sink_logit(p_, row));
    lse2 = end.lse2;
    products_.read_row(q_tile, lane, end.normalizer, extent_, out.data());
    if (!split_.is_partial()) store_row(p_, split_.block.locate(p_, row), out);
    split_.store_statistics(p_, s_, row, lse2, softmax.max);
  }

  const Problem& p_;
  const Schedule& s_;
  const Simd& simd_;
  const Products<Tile>& products_;
  const Split& split_;
  Buffers<Tile>& buffers_;
  int q_tiles_;
  Extent extent_;
  Prefetcher ahead_;
  std::array<Part, kParts> parts_{};
  int part_count_ = 0;
};

constexpr size_t kScratchBytes = max(sizeof(Buffers<FloatTile>), sizeof(Buffers<Bf16Tile>));

Tiling tiling(const Problem& /*problem*/, const Device& device) {
  return {kQueryTiles * kQueryTileRows,
          device.properties().compute_units,
          1,
          1,
          sizeof(PartialRow),
          kScratchBytes};
}

template <class Tile>
void attend_with(const Launch& launch, const Simd& simd, const Products<Tile>& products) {
  parallel_for(launch.device, launch.schedule.workers, [&](int worker) {
    auto& buffers = *new (launch.schedule.scratch + worker * kScratchBytes) Buffers<Tile>;
    TileScheduler scheduler(launch.problem, launch.schedule, worker);
    const auto take = [&](Split& split) {
      while (scheduler.next(launch.problem, launch.schedule, 0, split)) {
        if (split.block.rows > 0) return true;
      }
      return false;
    };
    Split next;
    for (bool has_next = take(next); has_next;) {
      const Split split = next;
      has_next = take(next);
      SplitAttention(launch, simd, products, split, buffers).run(has_next ? &next : nullptr);
    }
  });
}

// Whether the bf16 products, which round the weights, are accurate enough for a call.
bool suits_bf16_products(const Problem& p) {
  return p.format == Format::kBf16 && p.is_all_16_bit() && p.d_v >= kMinAveragingCols;
}

// Uses the bf16 products kPairs if they are given and suit the call, and else the float ones.
template <const Simd& kSimd, const Products<Bf16Tile>&... kPairs>
void attend(const Launch& launch) {
  if constexpr (sizeof...(kPairs) > 0) {
    if (suits_bf16_products(launch.problem)) return attend_with(launch, kSimd, kPairs...);
  }
  attend_with(launch, kSimd, kSimd.products);
}

template <std::string (*kLacks)()>
Kernel cpu_kernel(const char* name, const char* description, void (*run)(const Launch&)) {
  return {.name = name,
          .description = description,
          .platform = Platform::kCpu,
          .load = [](Device&) { return kLacks(); },
          .steps = Steps<Problem>{.supports = kPortableAttention,
                                  .tiling = tiling,
                                  .plan = plan,
                                  .attend = run,
                                  .combine = combine}};
}

std::string lacks_nothing() { return {}; }

}  // namespace

#ifdef __x86_64__
Kernel amx_kernel() {
  return cpu_kernel<lacks_amx>("cpu_amx", "threads and AVX-512; AMX for bf16",
                               attend<kAvx512Simd, kAmxProducts>);
}

Kernel avx512_bf16_kernel() {
  return cpu_kernel<lacks_avx512_bf16>("cpu_avx512_bf16",
                                       "threads and AVX-512, with its bf16 products",
                                       attend<kAvx512Simd, kAvx512Bf16Products>);
}

Kernel avx512_kernel() {
  return cpu_kernel<lacks_avx512>("cpu_avx512", "threads and AVX-512", attend<kAvx512Simd>);
}

Kernel avx2_kernel() {
  return cpu_kernel<lacks_avx2>("cpu_avx2", "threads and AVX2", attend<kAvx2Simd>);
}
#endif

Kernel portable_kernel() {
  return cpu_kernel<lacks_nothing>("cpu_portable", "threads and 128-bit vectors; any processor",
                                   attend<kPortableSimd>);
}

}  // namespace mla::cpu
