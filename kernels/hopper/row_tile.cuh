// A tile of queries, keys or values that are in no cache: its layout in smem, and loading it by
// TMA.
#pragma once

#include "kernels/gpu/sm90/wgmma.cuh"
#include "kernels/hopper/tensor_map.hpp"

namespace mla::gpu::hopper {

inline constexpr int kBoxBytes = kBoxRows * kAtomRowBytes;

// Up to kBoxRows consecutive tokens of one head. They become the last rows of a box, whose others
// are zeros. An empty box is entirely out of bounds, so its coordinates do not matter.
struct BoxRows {
  int outer;
  int head;
  Span tokens;

  MLA_DEVICE BoxOrigin origin(const RowMap& rows, int col) const {
    return {col, tokens.end - tokens.begin - kBoxRows, tokens.begin, head * rows.head_step,
            outer * rows.request_step};
  }
};

// Calls visit(atom, map, origin) for each of the kAtoms TMA boxes that hold some rows.
template <int kAtoms, class Visit>
MLA_DEVICE void for_each_atom(const RowMap& map, BoxRows rows, Visit visit) {
  MLA_UNROLL
  for (int atom = 0; atom < kAtoms; ++atom)
    visit(atom, map.map, rows.origin(map, atom * kAtomCols));
}

template <int kAtoms, class Visit>
MLA_DEVICE void for_each_atom(const RowMaps& maps, BoxRows rows, Visit visit) {
  for_each_atom<kAtoms - 1>(maps.main, rows, visit);
  visit(kAtoms - 1, maps.last.map, rows.origin(maps.last, maps.last_col));
}

template <int kCols, int kRows>
struct RowTile {
  static constexpr int kAtoms = ceil_div(kCols, kAtomCols);

  Part<1, kRows> columns[kAtoms];

  // across() is the operand from column 16 * step, for K. down() is the operand from row 16 * step
  // and the first column of an atom, for V.
  MLA_DEVICE Descriptor across(int step) const {
    return whole() + (step / kAtomSteps * sizeof(columns[0]) + step % kAtomSteps * kStepBytes);
  }
  MLA_DEVICE Descriptor down(int step, int atom) const {
    return whole() + (atom * sizeof(columns[0]) + step * kMmaDepth * kAtomRowBytes);
  }

  MLA_DEVICE Descriptor whole() const {
    return {smem_address(columns), kAtomBytes, sizeof(columns[0])};
  }

  // Starts loading the tile's box number `box`, whose kAtoms * kBoxBytes `full` must expect. `maps`
  // is a RowMap or RowMaps.
  MLA_DEVICE void load(int box, const auto& maps, BoxRows rows, Barrier& full, uint64_t policy) {
    for_each_atom<kAtoms>(maps, rows, [&](int atom, const CUtensorMap& map, BoxOrigin origin) {
      tma_load(smem_address(&columns[atom]) + box * kBoxBytes, map, origin, full, policy);
    });
  }
};

// The barriers of a ring of stages.
template <int kSlots>
struct StageBarriers {
  Barrier full[kSlots];
  Barrier empty[kSlots];

  // `consumers` is the number of warpgroups that read each stage, and `fillers` that of the threads
  // that fill it.
  MLA_DEVICE void init(int consumers, int fillers = 1) {
    MLA_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      full[slot].init(fillers);
      empty[slot].init(consumers * kGroupThreads);
    }
  }
};

}  // namespace mla::gpu::hopper
