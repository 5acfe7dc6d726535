// What one validated mla_vsa does around its top-k and its block-sparse attention, and the
// arithmetic of pooling and combining. A matrix is one head of one request.
#pragma once

#include "kernels/common/kernel.hpp"
#include "kernels/common/numeric/quantized_row.hpp"

namespace mla {

inline constexpr int kMaxVsaWidth = 128;

// Both products of the coarse attention have a depth that is padded to this.
inline constexpr int kVsaDepthStep = 16;

// The blocks of queries, or of keys.
struct VsaBlocks {
  int tokens = 0;
  int count = 0;
  int block_tokens = kBlockTokens;
  const int32_t* sizes = nullptr;  // null if every block is full
  int64_t sizes_stride = 0;

  // room() is the tokens that a block can hold, and size() is how many of them are valid.
  MLA_INLINE int room(int block) const {
    return clamp(tokens - block * block_tokens, 0, block_tokens);
  }

  MLA_INLINE int size(int request, int block, FaultFlags faults) const {
    if (sizes == nullptr || block >= count) return room(block);
    const int given = sizes[request * sizes_stride + block];
    if (given < 0 || given > block_tokens) faults.raise(Fault::kKvLength);
    return clamp(given, 0, room(block));
  }

  // A part is 64 tokens of a block, as attention's block lists name them.
  MLA_INLINE int block_parts() const { return block_tokens / kBlockTokens; }
  MLA_INLINE int parts() const { return ceil_div(tokens, int{kBlockTokens}); }

  MLA_INLINE int part_size(int request, int part, FaultFlags faults) const {
    const int skipped = part % block_parts() * kBlockTokens;
    return clamp(size(request, part / block_parts(), faults) - skipped, 0, int{kBlockTokens});
  }
};

struct Vsa {
  enum Input : int { kQ, kK, kV, kInputs };

  int batch = 0;
  Divisor heads;
  int d = 0;
  Format format = Format::kBf16;
  bool aligned = false;  // as Problem::aligned
  float scale_log2 = 0;
  VsaBlocks queries;
  VsaBlocks keys;
  Tensor inputs[kInputs];
  Tensor gate;  // gate.data is null if the gate is 1
  Tensor out;
  float* coarse = nullptr;  // [all matrices, blocks of queries, width()]
  FaultFlags faults;

  // The coarse attention takes a chunk of matrices at a time. Its arrays are padded with zeros.
  int first_matrix = 0;
  int matrices = 0;
  float* means[kInputs] = {};  // [matrices, blocks, width()], but V's are transposed
  float* logits = nullptr;     // [matrices, blocks of queries, padded_keys()], in base 2

  // Large blocks are expanded into their parts, for attention. `topk` counts blocks.
  int topk = 0;
  const int32_t* lists = nullptr;  // [all matrices, blocks of queries, topk]
  int32_t* part_lists = nullptr;   // [all matrices, parts of queries, topk * block_parts()]
  int32_t* part_sizes = nullptr;   // [batch, parts of keys]

  MLA_INLINE int width() const { return round_up(d, kVsaDepthStep); }
  MLA_INLINE int padded_keys() const { return round_up(keys.count, kVsaDepthStep); }

  // In the functions below, `matrix` counts from the chunk's first.
  MLA_INLINE int size(const VsaBlocks& blocks, int matrix, int block) const {
    return blocks.size(heads.quotient(first_matrix + matrix), block, faults);
  }

  MLA_INLINE float& mean(int input, int matrix, int block, int col) const {
    const int64_t blocks = input == kQ ? queries.count : padded_keys();
    return means[input][matrix * blocks * width() +
                        (input == kV ? col * blocks + block : int64_t{block} * width() + col)];
  }

  MLA_INLINE float* logit_row(int matrix, int block) const {
    return logits + (int64_t{matrix} * queries.count + block) * padded_keys();
  }

  MLA_INLINE float* coarse_row(int matrix, int block) const {
    return coarse + (int64_t{first_matrix + matrix} * queries.count + block) * width();
  }

  // Eight values of a row, or zeros if it is not `wanted`.
  MLA_INLINE Chunk load(const Tensor& tensor, int matrix, int token, int col, bool wanted) const {
    return wanted && col < d ? row(tensor, matrix, token).load(col, d, aligned) : Chunk{};
  }

  MLA_INLINE Values to_floats(const Chunk& codes) const { return decode(codes, code(), {}); }

  // Adds the coarse result to eight values of the sparse one.
  MLA_INLINE void store(int matrix, int token, int col, bool is_valid, const Chunk& sparse,
                        const Chunk& gates, const Values& coarse_values) const {
    Values values = to_floats(sparse);
    const Values factors = to_floats(gates);
    MLA_UNROLL
    for (int i = 0; i < kChunkValues; ++i) {
      const float factor = gate.data != nullptr ? factors.at[i] : 1.0F;
      values.at[i] = is_valid ? fmaf(coarse_values.at[i], factor, values.at[i]) : 0.0F;
    }
    row(out, matrix, token).store(col, d, aligned, encode(values, code(), {}));
  }

  MLA_INLINE Code code() const { return format == Format::kFp16 ? Code::kFp16 : Code::kBf16; }

  MLA_INLINE QuantizedRow row(const Tensor& tensor, int matrix, int token) const {
    const int whole = first_matrix + matrix;
    return QuantizedRow(tensor.row({heads.quotient(whole), token, heads.remainder(whole)}));
  }
};

// Writes part_lists and then part_sizes: a step for ForEachItem.
struct ExpandLists {
  Vsa v;

  MLA_INLINE int list_size() const { return v.topk * v.keys.block_parts(); }
  MLA_INLINE int64_t entries() const {
    return int64_t{v.batch} * v.heads.value() * v.queries.parts() * list_size();
  }
  int64_t count() const { return entries() + int64_t{v.batch} * v.keys.parts(); }

  MLA_INLINE void operator()(int64_t index) const {
    const int each = v.keys.block_parts();
    if (index >= entries()) {
      const auto [request, part] = Cell(index - entries(), v.keys.parts());
      v.part_sizes[index - entries()] = v.keys.part_size(static_cast<int>(request), part, v.faults);
      return;
    }
    const auto [list, entry] = Cell(index, list_size());
    const auto [matrix, part] = Cell(list, v.queries.parts());
    const int block = v.lists[(matrix * v.queries.count + part / each) * v.topk + entry / each];
    v.part_lists[index] = block < 0 ? -1 : block * each + entry % each;
  }
};

inline constexpr Features kPortableVsa =
    k16BitKeys |
    Features{Feature::kUnalignedRows, Feature::kBlockSizes, Feature::kGate, Feature::kLargeBlocks};

namespace cpu {
Kernel vsa_kernel();
}

namespace gpu {
Kernel vsa_kernel();
}

}  // namespace mla
