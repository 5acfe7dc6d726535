// The matrix instruction, as one operation on a wave: sum[r][c] += x[r][:] . y[c][:], for 16 rows,
// 16 columns and a depth of 32.
//
// The wave is two or four groups of lanes. A lane's "lines" are the rows of x and the columns of y
// that it holds part of. For each line it holds its group's share of the depth; any share will do
// if x and y agree. Of the sum it holds its group's share of the columns in each of its rows. Two
// sums therefore already have the layout of an x, so P can feed P V without leaving its registers.
//
// Each file beside this one defines the struct Mma for one kind of GPU.
#pragma once

#include <type_traits>

#include "kernels/common/numeric/tensors.hpp"
#include "kernels/gpu/wave.hpp"

namespace mla::gpu {

inline constexpr int kMmaSize = 16;
inline constexpr int kMmaDepth = 32;
inline constexpr int kStepChunks = kMmaDepth / kChunkValues;
inline constexpr int kLaneGroups = MLA_GPU_CUDA ? 4 : kWaveLanes / kMmaSize;
inline constexpr int kLaneLines = kMmaSize * kLaneGroups / kWaveLanes;
inline constexpr int kLaneCols = kMmaSize / kLaneGroups;
inline constexpr int kLaneChunks = kStepChunks / kLaneGroups;

struct Operand {
  Chunk lines[kLaneLines][kLaneChunks];
};

struct Sum {
  Vector<float, kLaneCols> rows[kLaneLines];
};

// The layout of AMD GPUs. Their instructions compute the transpose, with y as A, so that a lane's
// results are in one row.
struct GroupsOfSixteen {
  static constexpr int kGroupStride = kMmaSize;

  MLA_DEVICE static int line(int /*index*/) { return lane_index() % kMmaSize; }
  MLA_DEVICE static int group(int lane = lane_index()) { return lane / kMmaSize; }
  MLA_DEVICE static int col(int index, int of_group = group()) {
    return kLaneCols * of_group + index;
  }

  // Returns which chunk of a row is a lane's chunk `index` in one step of the depth.
  MLA_DEVICE static int chunk(int step, int index) {
    return step * kStepChunks + index * kLaneGroups + group();
  }
};

}  // namespace mla::gpu
