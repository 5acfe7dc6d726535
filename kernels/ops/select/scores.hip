// Token selection's scores on any GPU. Each wave reads as many keys as it has lanes straight into
// bf16 operands, and multiplies them by every head of the block's rows.
//
// Smem holds those rows' queries, as bf16, and their weights. The two barriers come before
// and after they are written.
#include "kernels/gpu/dependent_launch.hpp"
#include "kernels/gpu/dequantize.hpp"
#include "kernels/gpu/smem_tile.hpp"
#include "kernels/ops/select/select.hpp"
#include "src/runtime/gpu_launch.hpp"

namespace mla::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kResidentBlocks = 2;
constexpr int kRowChunks = kSelectDepth / kChunkValues;
constexpr int kSteps = kSelectDepth / kMmaDepth;
constexpr int kKeyOperands = kWaveLanes / kMmaSize;
static_assert(kKeyOperands * kLaneLines == kLaneGroups, "each group writes one of its lanes' keys");

// Each row's heads are padded to whole operands.
struct Heads {
  TileRows<kRowChunks> q[kMaxSelectHeads / kTileRows];
  float weights[kMaxSelectHeads];
};

MLA_INLINE int padded_heads(const Select& s) { return round_up(s.heads, kMmaSize); }

template <int kCount>
MLA_DEVICE void dequantize_e4m3(Chunk (&chunks)[kCount], bool fnuz) {
  const auto dequantize_all = [&](Minifloat format) MLA_INLINE_LAMBDA {
    MLA_UNROLL
    for (Chunk& chunk : chunks) {
      chunk = dequantize<Bf16>(format, chunk, 1.0F);
      keep_order();
    }
  };
  fnuz ? dequantize_all(Minifloat::e4m3(true)) : dequantize_all(Minifloat::e4m3(false));
}

// `scale` is an e8m0 code.
MLA_DEVICE Chunk dequantize_e2m1(const Chunk& codes, uint32_t scale) {
  return dequantize<Bf16>(Minifloat::e2m1(), codes, E8m0::decode(scale));
}

MLA_DEVICE void load_heads(const Select& s, const RowRun& run, Heads& heads) {
  const int padded = padded_heads(s);
  MLA_NO_UNROLL
  for (int i = thread_index(); i < run.count * padded * kRowChunks; i += kThreads) {
    const int line = i / kRowChunks;
    const RowIndex at = s.locate(run, line / padded, line % padded);
    Chunk chunk[1] = {};
    if (at.head < s.heads) {
      const QuantizedRow row(s.q, at);
      const int col = i % kRowChunks * kChunkValues;
      chunk[0] = row.load(col, kSelectDepth, s.aligned);
      if (s.q.format == Format::kFp4Of68) chunk[0] = dequantize_e2m1(chunk[0], row.load_scale(col));
    }
    if (s.q.format == Format::kE4m3) dequantize_e4m3(chunk, s.q.scheme.fnuz);
    heads.q[line / kTileRows].at[line % kTileRows][i % kRowChunks] = chunk[0];
    if (i % kRowChunks == 0) heads.weights[line] = s.weight(at);
  }
}

template <Format kFormat>
class WaveKeys {
 public:
  MLA_DEVICE WaveKeys(const Select& s, const RowRun& run, int first) : s_(s), first_(first) {
    MLA_UNROLL
    for (int i = 0; i < kLaneGroups; ++i) slots_[i] = s.slot_of(run, key(i));
    Chunk chunks[kLaneGroups * kLineChunks];
    s.aligned ? load(chunks, true) : load(chunks, false);
    if constexpr (kBits == 8) dequantize_e4m3(chunks, s.keys.scheme.fnuz);
    MLA_UNROLL
    for (int i = 0; i < kLaneGroups * kLineChunks; ++i) {
      const int line = i / kLineChunks;
      keys_[line / kLaneLines][i / kLaneChunks % kSteps].lines[line % kLaneLines][i % kLaneChunks] =
          chunks[i];
    }
  }

  MLA_DEVICE void score(const Heads& heads, int first_line, int row) const {
    float totals[kLaneGroups] = {};
    MLA_NO_UNROLL
    for (int line = first_line; line < first_line + padded_heads(s_); line += kMmaSize) {
      Sum sums[kKeyOperands] = {};
      MLA_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const Operand q = heads.q[line / kTileRows].read_keys(line % kTileRows, 0, step);
        MLA_UNROLL
        for (int i = 0; i < kKeyOperands; ++i) Mma::add<Bf16>(sums[i], keys_[i][step], q);
      }
      MLA_UNROLL
      for (int col = 0; col < kLaneCols; ++col) {
        const float weight = heads.weights[line + Mma::col(col)];
        MLA_UNROLL
        for (int i = 0; i < kLaneGroups; ++i) {
          const float product = sums[i / kLaneLines].rows[i % kLaneLines].at[col];
          totals[i] = fmaf(weight, doubled_relu(product, copysignf(1, scales_[i])), totals[i]);
        }
      }
    }
    MLA_UNROLL
    for (int i = 0; i < kLaneGroups; ++i) {
      const float total = row_sum(totals[i]);
      if (i == Mma::group()) s_.store(row, key(i), slots_[i], scales_[i], total);
    }
  }

 private:
  static constexpr int kLineChunks = kSteps * kLaneChunks;

  // Returns the key of the lane's line `index`, which counts through all its operands.
  MLA_DEVICE int key(int index) const {
    return first_ + index / kLaneLines * kMmaSize + Mma::line(index % kLaneLines);
  }

  MLA_DEVICE void load(Chunk (&chunks)[kLaneGroups * kLineChunks], bool aligned) {
    MLA_UNROLL
    for (int line = 0; line < kLaneGroups; ++line) {
      QuantScheme scheme = packing_of(kFormat).scheme;
      scheme.is_shuffled = kBits == 8 && s_.keys.scheme.is_shuffled;
      const QuantizedRow row(s_.keys, Select::place_of(slots_[line]), scheme);
      scales_[line] = kBits == 4 ? 1 : s_.scale_of(slots_[line]);
      MLA_UNROLL
      for (int i = 0; i < kLineChunks; ++i) {
        const int chunk = Mma::chunk(i / kLaneChunks, i % kLaneChunks);
        const char* codes =
            scheme.is_shuffled ? row.column(chunk * kChunkValues) : row.column(0) + chunk * kBits;
        Chunk& own = chunks[line * kLineChunks + i];
        own = aligned ? load_codes(codes, kBits) : load_units(codes);
        if constexpr (kBits == 4) own = dequantize_e2m1(own, row.load_scale(chunk * kChunkValues));
      }
    }
  }

  // Loads a chunk that is not 16-byte aligned. Quantized rows are aligned to 4 bytes, like
  // their scales.
  MLA_DEVICE static Chunk load_units(const char* codes) {
    using Unit = std::conditional_t<kBits == 16, uint16_t, uint32_t>;
    constexpr int kWordUnits = kBits == 16 ? 2 : 1;
    Chunk chunk{};
    MLA_UNROLL
    for (int i = 0; i < kBits / 4 * kWordUnits; ++i)
      chunk.at[i / kWordUnits] |= uint32_t{reinterpret_cast<const Unit*>(codes)[i]}
                                  << (i % kWordUnits * 16);
    return chunk;
  }

  // The bits of one value, which is also the bytes of eight.
  static constexpr int kBits = bits_of(packing_of(kFormat).scheme.latent);

  const Select& s_;
  int first_;
  KeySlot slots_[kLaneGroups];
  float scales_[kLaneGroups];
  Operand keys_[kKeyOperands][kSteps];
};

template <Format kFormat>
__global__ __launch_bounds__(kThreads) void score_kernel(const MLA_GRID_CONSTANT Select s,
                                                         const SelectGrid grid) {
  auto& heads = smem_as<Heads>();
  wait_for_prior_kernel();
  allow_next_kernel();
  const int first_row = spread_index() / grid.shares * grid.rows;
  const int first_key = spread_index() % grid.shares * kThreads;
  s.for_each_run(first_row, min(first_row + grid.rows, s.rows), first_key,
                 [&](const RowRun& run) MLA_INLINE_LAMBDA {
                   __syncthreads();
                   load_heads(s, run, heads);
                   __syncthreads();
                   for (int key = first_key + wave_index() * kWaveLanes; key < run.keys;
                        key += grid.shares * kThreads) {
                     const WaveKeys<kFormat> keys(s, run, key);
                     for (int i = 0; i < run.count; ++i)
                       keys.score(heads, i * padded_heads(s), run.first + i);
                   }
                 });
}

auto kernel_for(Format format) {
  if (format == Format::kFp4Of68) return score_kernel<Format::kFp4Of68>;
  return format == Format::kBf16 ? score_kernel<Format::kBf16> : score_kernel<Format::kFp8Of132>;
}

std::string load(Device& device) {
  std::string reason = load_select_rows(device);
  for (const Format format : {Format::kBf16, Format::kFp8Of132, Format::kFp4Of68}) {
    if (reason.empty()) reason = gpu::load(device, kernel_for(format), sizeof(Heads));
  }
  return reason;
}

void run(const Select& s, Device& device, void* stream) {
  describe_rows(s, device, stream);
  const auto grid = SelectGrid::of(s, kMaxSelectHeads / padded_heads(s), kThreads,
                                   kResidentBlocks * device.properties().compute_units);
  gpu::launch(device, stream, {gpu::spread(grid.blocks), kThreads, sizeof(Heads)},
              kernel_for(s.keys.format), s, grid);
}

}  // namespace

Kernel select_kernel() {
  return {"hip_select", "token selection: bf16 matrix instructions; any heads, layout and format",
          gpu::kPlatform, load, Steps<Select>{kPortableSelect, run, run_stage}};
}

}  // namespace mla::gpu
