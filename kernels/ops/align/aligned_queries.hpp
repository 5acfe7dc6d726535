// A 16-byte-aligned copy of a call's queries in the workspace, for GPU kernels. The tuned kernels
// decline a call with any unaligned row, and the copy costs far less than the general kernel does.
#pragma once

#include "kernels/common/attention/problem.hpp"
#include "kernels/common/numeric/quantized_row.hpp"
#include "src/runtime/device.hpp"

namespace mla {

// A step for ForEachItem. An item is eight values of a row.
struct AlignedQueries {
  QuantizedTensor from;
  Tensor to;
  RowOrder rows;
  int d_qk = 0;

  int64_t count() const { return int64_t{rows.count} * (d_qk / kChunkValues); }

  MLA_INLINE void operator()(int64_t index) const {
    const auto [row, chunk] = Cell(index, d_qk / kChunkValues);
    const RowIndex at = rows.locate(static_cast<int>(row));
    const Chunk codes = QuantizedRow(from, at).load(chunk * kChunkValues, d_qk, false);
    char* place = to.row(at) + chunk * bits_of(from.scheme.latent);
    if (bits_of(from.scheme.latent) == 16) {
      *reinterpret_cast<Chunk*>(place) = codes;
    } else {
      *reinterpret_cast<Vector<uint32_t, 2>*>(place) = {codes.at[0], codes.at[1]};
    }
  }
};

namespace gpu {
// Returns why the device cannot run align_queries(), or "".
std::string load_aligned_queries(Device& device);
void align_queries(const AlignedQueries& copy, Device& device, void* stream);
}  // namespace gpu

}  // namespace mla
