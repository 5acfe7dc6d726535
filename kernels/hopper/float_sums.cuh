// A gradient that the blocks of a fast backward pass add to with float atomics.
//
// It is stored an atom of 64 columns at a time, so that the atoms of consecutive rows are one run
// of memory. Within an atom the columns are in the order of a wgmma accumulator, so a thread adds
// four of them at once. Odd rows swap their groups of 16 columns in pairs, which avoids bank
// conflicts when rows pass through smem.
#pragma once

#include "kernels/common/numeric/quantized_row.hpp"
#include "kernels/gpu/sm90/wgmma.cuh"

namespace mla::gpu::hopper {

struct FloatSums {
  static constexpr int kAtomQuads = kAtomCols / kQuadValues;

  Quad* quads;
  int64_t rows;
  int atoms;

  // Returns where the quad `quarter` of the `step`th 16 columns lies in an atom of a row.
  MLA_DEVICE static int place(int64_t row, int step, int quarter) {
    return (step ^ static_cast<int>(row & 1)) * 4 + quarter;
  }

  // Returns a thread's quad of those columns, in one of its two rows.
  MLA_DEVICE static Quad own_quad(Accumulator<kAtomCols>& terms, int half, int step) {
    return {terms.at(half, 4 * step), terms.at(half, 4 * step + 1), terms.at(half, 4 * step + 2),
            terms.at(half, 4 * step + 3)};
  }

  MLA_DEVICE Quad* atom_of(int64_t row, int atom) const {
    return quads + (atom * rows + row) * kAtomQuads;
  }

  // Adds one of a thread's two rows of an accumulator.
  MLA_DEVICE void add(int64_t row, int atom, Accumulator<kAtomCols>& terms, int half) const {
    MLA_UNROLL
    for (int step = 0; step < kAtomSteps; ++step)
      add_atomically(atom_of(row, atom) + place(row, step, unhoisted_lane_index() % 4),
                     own_quad(terms, half, step));
  }

  // Rounds the `step`th 16 columns of an atom, times `factor`, into the bf16 values from `to` on.
  // At most `cols` are written, in whole chunks. Returns whether those are finite.
  MLA_DEVICE bool store(int64_t row, int atom, int step, float factor, char* to, int cols) const {
    Values chunks[2];
    MLA_UNROLL
    for (int quarter = 0; quarter < 4; ++quarter) {
      const Quad own = atom_of(row, atom)[place(row, step, quarter)];
      MLA_UNROLL
      for (int i = 0; i < kQuadValues; ++i)
        chunks[i / 2].at[2 * quarter + i % 2] = own.at[i] * factor;
    }
    float zero = 0;
    MLA_UNROLL
    for (int chunk = 0; chunk < 2; ++chunk) {
      if (chunk * kChunkValues >= cols) continue;
      reinterpret_cast<Chunk*>(to)[chunk] = rounded<Bf16>(chunks[chunk]);
      MLA_UNROLL
      for (const float value : chunks[chunk].at) zero = fmaf(value, 0.0F, zero);
    }
    return zero == 0;
  }
};

// A step for ForEachItem.
struct ClearFloatSums {
  static constexpr int kOwnQuads = 4;

  FloatSums sums;

  MLA_INLINE int64_t count() const {
    return sums.rows * sums.atoms * (FloatSums::kAtomQuads / kOwnQuads);
  }

  MLA_DEVICE void operator()(int64_t index) const {
    MLA_UNROLL
    for (int i = 0; i < kOwnQuads; ++i) sums.quads[index + i * count()] = {};
  }
};

}  // namespace mla::gpu::hopper
