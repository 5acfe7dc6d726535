// mla_merge on the CPU. Each thread takes an even share of the rows.
#include "kernels/ops/merge/merge.hpp"
#include "src/runtime/cpu_device.hpp"

namespace mla::cpu {

void merge_states(const StateMerge& m, Device& device, void* /*stream*/) {
  constexpr int kThreadRows = 16;  // Fewer rows are not worth waking a thread for.
  share_out(device, m.rows.count, kThreadRows, [&](int begin, int end) {
    for (int index = begin; index < end; ++index) {
      MergedRow row(m, index);
      if (!row.exists()) continue;
      for (int col = 0; col < m.d_v; col += kChunkValues) row.merge(col);
      row.store_statistics();
    }
  });
}

}  // namespace mla::cpu
