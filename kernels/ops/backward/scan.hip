// The scan's backward pass on a GPU. A call that suits tiled_scan.hpp takes that kernel, and then
// two steps that add up its blocks' sums. Any other takes the steps of scan_steps.hpp.
#include <array>

#include "kernels/common/numeric/alignment.hpp"
#include "kernels/gpu/item_steps.hpp"
#include "kernels/ops/backward/scan_steps.hpp"
#include "kernels/ops/backward/tiled_scan.hpp"

namespace mla::gpu {
namespace {

// The blocks that an SM should hold, which limits their registers.
template <bool kHasGate>
constexpr int kResidentBlocks = MLA_GPU_CUDA ? 4 - int{kHasGate} : 1;

template <bool kHasGate, bool kIsPlain>
__global__ __launch_bounds__(
    TiledScanBackward<kHasGate>::kThreads,
    kResidentBlocks<kHasGate>) void tiles_kernel(const MLA_GRID_CONSTANT ScanBackward b,
                                                 const bool aligned) {
  wait_for_prior_kernel();
  const int request = spread_index() / b.blocks();
  if (request < b.s.batch)
    TiledScanBackward<kHasGate, kIsPlain>(b, request, spread_index() % b.blocks(), aligned).run();
}

// d_b and d_c. An item is one step of one state, and sums over the blocks of its group.
struct SumOverBlocks {
  static constexpr int kSums = TiledScanBackward<false>::kChunkSums;

  ScanBackward b;

  int64_t count() const { return b.slots() * b.s.groups() * b.s.states * kSums; }

  MLA_DEVICE void operator()(int64_t index) const {
    const Scan& s = b.s;
    const auto [row, state] = Cell(index / kSums, s.states);
    const auto [slot, group] = Cell(row, s.groups());
    const bool is_c = index % kSums >= kScanChunkSteps;
    const auto step = static_cast<int>(index % kScanChunkSteps);
    const ScanChunk chunk = b.chunk_in(slot);
    if (step >= chunk.steps) return;
    const float* terms = b.block_sums + (row * b.group_blocks() * s.states + state) * kSums +
                         TiledScanBackward<false>::place_of(is_c, step);
    float sum = 0;
    for (int block = 0; block < b.group_blocks(); ++block)
      sum += terms[int64_t{block} * s.states * kSums];
    char* to = is_c ? chunk.sequence.at(b.d_c, s.code, group, state, chunk.first + step)
                    : chunk.sequence.at(b.d_b, s.code, group, state, chunk.first + step);
    write_plain(to, 0, s.code, sum);
  }
};

// An item sums one number over the requests. A channel has one for each state's d_a, and then d_d
// and d_delta_bias.
struct SumOverRequests {
  ScanBackward b;

  MLA_INLINE int64_t count() const { return int64_t{b.s.channels} * (b.s.states + 2); }

  MLA_DEVICE void operator()(int64_t index) const {
    const auto [channel, col] = Cell(index, b.s.states + 2);
    double sum = 0;
    for (int request = 0; request < b.s.batch; ++request)
      sum += b.request_sums[request * count() + index];
    float* to = col == b.s.states ? b.d_d : b.d_delta_bias;
    if (col < b.s.states) {
      b.d_a[channel * b.s.states + col] = static_cast<float>(sum);
    } else if (to != nullptr) {
      to[channel] = static_cast<float>(sum);
    }
  }
};

struct Form {
  void (*kernel)(ScanBackward, bool);
  size_t smem_bytes;
};

template <bool kHasGate>
Form form_of(bool is_plain) {
  return {is_plain ? tiles_kernel<kHasGate, true> : tiles_kernel<kHasGate, false>,
          sizeof(typename TiledScanBackward<kHasGate>::SharedStorage)};
}

using AnyShape = ScanBackwardSteps<InOrder>;
using AfterTiles = InOrder<SumOverBlocks, SumOverRequests>;

std::string load(Device& device) {
  std::string reason = AnyShape::load(device);
  if (reason.empty()) reason = AfterTiles::load(device);
  return reason.empty() ? load_all(device, std::array{form_of<false>(false), form_of<false>(true),
                                                      form_of<true>(false), form_of<true>(true)})
                        : reason;
}

bool has_aligned_quads(const ScanBackward& b) {
  const auto is_right = [](const ScanArray& array, Code code) {
    return array.step_stride == 1 && is_aligned(array, kQuadValues * bits_of(code) / 8);
  };
  return b.s.aligned && is_right(b.d_out, b.s.out_code) && is_right(b.d_u, b.s.code) &&
         is_right(b.d_delta, b.s.code) && is_right(b.d_z, b.s.code);
}

void run(const ScanBackward& b, Device& device, void* stream) {
  if (!b.suits_tiles()) return AnyShape::run(b, device, stream);
  InOrder<ClearOwners, ClaimSlots>::run(b, device, stream);
  const bool aligned = has_aligned_quads(b);
  const bool is_plain = aligned && b.s.offsets == nullptr && b.s.steps % kScanChunkSteps == 0 &&
                        b.s.states == kTiledScanStates &&
                        b.s.group_channels.value() % kTiledScanChannels == 0;
  const Form form = b.s.z.data != nullptr ? form_of<true>(is_plain) : form_of<false>(is_plain);
  if (b.s.batch > 0)
    launch(device, stream,
           {spread(b.s.batch * b.blocks()), TiledScanBackward<false>::kThreads, form.smem_bytes},
           form.kernel, b, aligned);
  AfterTiles::run(b, device, stream);
}

}  // namespace

Kernel scan_backward_kernel() {
  return {"hip_scan_backward",
          "the scan's gradients: states in registers, or a thread for each sum", kPlatform, load,
          Steps<ScanBackward>{kPortableScan, run}};
}

}  // namespace mla::gpu
