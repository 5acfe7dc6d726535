// An output tile is 16 rows by 64 columns of O, accumulated in a wave's registers. The epilogue
// writes it to memory.
#pragma once

#include "kernels/common/numeric/store.hpp"
#include "kernels/gpu/partials.hpp"
#include "kernels/hip/softmax.hpp"

namespace mla::gpu::hip {

class OutputTile {
 public:
  template <class T>
  MLA_DEVICE void add(const Operand& weights, const ValueTile& values) {
    MLA_UNROLL
    for (int t = 0; t < kOutTileSums; ++t) Mma::add<T>(accumulator_[t], weights, values.operand(t));
  }

  MLA_DEVICE void rescale(int line, float factor) {
    MLA_UNROLL
    for (Sum& sum : accumulator_) sum.rows[line] = scaled(sum.rows[line], factor);
  }

  // A lane's share of one row of the tile, in runs of four adjacent columns.
  struct Row {
    Quad quads[kLaneCols];
    int first_col;
    int group;  // the lane's group: see matrix/operand.hpp

    MLA_DEVICE int col(int index) const {
      if constexpr (MLA_GPU_CUDA)
        return first_col + index * kMmaSize + group % 2 * 8 + group / 2 * kQuadValues;
      return first_col + kQuadValues * Mma::col(index, group);
    }

    template <class T, bool kIsFull>
    MLA_DEVICE void store_whole(RowForm form, float normalizer, char* out) const {
      MLA_UNROLL
      for (int i = 0; i < kLaneCols; ++i) {
        if (kIsFull || col(i) < form.d_v)
          store_output<T>(form, out, col(i), scaled(quads[i], normalizer));
      }
    }

    // Stores the row as a partial result. Every lane of the wave must call it.
    template <bool kIsFull>
    MLA_DEVICE void store_partial(int d_v, RowEnd end, bool wanted, PartialRow& partial) const {
      static_assert(kOutTileCols == PartialRow::kGroupCols, "an output tile has one scale");
      // Columns past d_v hold RoPE sums, which must not set the scale.
      float largest = 0;
      MLA_UNROLL
      for (int i = 0; i < kLaneCols * kQuadValues; ++i) {
        if (kIsFull || col(i / kQuadValues) + i % kQuadValues < d_v)
          largest = fmaxf(largest, fabsf(quads[i / kQuadValues].at[i % kQuadValues]));
      }
      const PartialScale scale(row_max(largest));
      if (!wanted) return;
      if (group == 0)
        partial.weights[first_col / kOutTileCols] = {scale.decode * end.normalizer, end.lse2};
      MLA_UNROLL
      for (int i = 0; i < kLaneCols; ++i) {
        *reinterpret_cast<Vector<uint32_t, 2>*>(&partial.values[col(i)]) =
            rounded<Fp16>(scaled(quads[i], scale.encode));
      }
    }
  };

  // Returns a lane's share of a row. Every lane of the wave must call it. ValueTile describes the
  // order of the columns.
  MLA_DEVICE Row row(int line, int first_col) const {
    Row row{{}, first_col, Mma::group(unhoisted_lane_index())};
    MLA_UNROLL
    for (int i = 0; i < kLaneCols; ++i) {
      if constexpr (MLA_GPU_CUDA) {
        // Neighbouring lanes exchange two columns.
        const bool is_odd = row.group % 2 != 0;
        const auto& own = accumulator_[i].rows[line].at;
        MLA_UNROLL
        for (int j = 0; j < 2; ++j) {
          const float exchanged = shuffle_xor(is_odd ? own[j] : own[2 + j], 1);
          row.quads[i].at[j] = is_odd ? exchanged : own[j];
          row.quads[i].at[2 + j] = is_odd ? own[2 + j] : exchanged;
        }
      } else {
        MLA_UNROLL
        for (int t = 0; t < kOutTileSums; ++t)
          row.quads[i].at[t] = accumulator_[t].rows[line].at[i];
      }
    }
    return row;
  }

 private:
  Sum accumulator_[kOutTileSums] = {};
};

// Writes a split's output tiles, to the output or as a partial result. kIsFull says that d_v
// covers all of them.
template <bool kIsFull>
struct Epilogue {
  const Problem& p;
  const Schedule& s;
  const Destination& to;
  RowForm form;
  float factor;  // a scale that the V tiles lacked

  // Stores one line of a wave's output tiles, which start at column `col` and are `step` columns
  // apart.
  template <class T, int kOutTiles>
  MLA_DEVICE void store(const OutputTile (&out_tiles)[kOutTiles], int line, int row, RowEnd end,
                        int col, int step) const {
    const bool wanted = row < to.block.rows;
    end.normalizer *= factor;
    if (to.is_partial()) {
      const int panels = kIsFull ? value_panels(form.d_v) : 1;
      MLA_UNROLL
      for (int i = 0; i < kOutTiles; ++i) {
        const int panel = panels > 1 ? (col + i * step) / kMaxDv : 0;
        auto* partial = s.partial<PartialRow>(to.partial_row + (wanted ? row : 0), panel, panels);
        keep_order();
        out_tiles[i]
            .row(line, col + i * step - panel * kMaxDv)
            .template store_partial<kIsFull>(form.d_v, end, wanted, *partial);
      }
      return;
    }
    char* out = p.out.row(to.block.locate(p, wanted ? row : 0));
    MLA_UNROLL
    for (int i = 0; i < kOutTiles; ++i) {
      const OutputTile::Row values = out_tiles[i].row(line, col + i * step);
      if (wanted) values.store_whole<T, kIsFull>(form, end.normalizer, out);
    }
  }
};

}  // namespace mla::gpu::hip
