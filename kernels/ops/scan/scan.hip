// The selective scan on a GPU. A block takes some channels of one group; states.hpp says how its
// threads share them, and tiled.hpp how they go through many steps.
//
// A single step needs no tiles, and so few registers that many blocks can wait for their states at
// once. Its smem holds each lane's part of the output, and its barrier follows their
// writing.
#include <algorithm>
#include <array>

#include "kernels/gpu/item_steps.hpp"
#include "kernels/ops/scan/segments.hpp"
#include "kernels/ops/scan/tiled.hpp"

namespace mla::gpu {
namespace {

template <class States>
class SingleStep {
 public:
  using One = Vector<float, 1>;
  using SharedStorage = One[kScanThreads];

  MLA_DEVICE SingleStep(const Scan& s, ScanShare share) : s_(s), share_(share) {}

  MLA_DEVICE void run() const {
    States states(s_, share_);
    const int channel = share_.channel(States::row());
    const auto load = [&](const ScanArray& array, int group, int row) {
      return share_.sequence.at(array, s_.code, group, row);
    };
    const char* rows[2 + 2 * States::kOwn] = {
        load(s_.u, 0, channel), load(s_.delta, 0, s_.delta_channels.quotient(channel))};
    MLA_UNROLL
    for (int i = 0; i < 2 * States::kOwn; ++i)
      rows[2 + i] =
          load(i % 2 == 0 ? s_.b : s_.c, share_.group, min(States::state(i / 2), s_.states - 1));
    const float bias = s_.bias(channel);
    const float skip = s_.skip(channel);
    const float gate = s_.gate(share_.sequence, channel, 0);
    Chunk codes[2 + 2 * States::kOwn];
    Quad values[2 + 2 * States::kOwn];
    load_quads(codes, rows, 0, 1, s_.code, false, [](int /*row*/) { return 1; });
    decode_quads(values, codes, s_.code);

    const One u{values[0].at[0]};
    const float dt = s_.time_steps(One{values[1].at[0]}, bias).at[0];
    One part{};
    MLA_UNROLL
    for (int i = 0; i < States::kOwn; ++i) {
      const bool exists = States::state(i) < s_.states;
      states.advance(i, dt, u.at[0] * dt, exists ? values[2 + 2 * i].at[0] : 0,
                     exists ? values[3 + 2 * i].at[0] : 0, part.at[0]);
    }
    auto& parts = smem_as<SharedStorage>();
    parts[thread_index()] = part;
    __syncthreads();
    states.store();
    if (States::state(0) != 0 || States::row() >= share_.channels) return;
    const One out = States::output(
        u, skip, [&](int lane) { return parts[States::thread_of(States::row(), lane)]; });
    store_quad(share_.sequence.at(s_.out, s_.out_code, 0, channel), 0, 1, 1, s_.out_code, false,
               {out.at[0] * gate});
  }

 private:
  const Scan& s_;
  ScanShare share_;
};

// How block indices map to a sequence, a group and its channels.
struct BlockMap {
  Divisor group_blocks;
  Divisor groups;
};

// Without this launch bound, NVIDIA's compiler would use all the registers there are.
template <class States>
constexpr int kResidentBlocks = MLA_GPU_CUDA && States::kOwn <= 4 ? 4 : 1;

template <class States, template <class> class Way, bool kIsPlain>
__global__ __launch_bounds__(kScanThreads, kResidentBlocks<States>) void steps_kernel(
    const MLA_GRID_CONSTANT Scan call, const BlockMap map) {
  const Scan s = kIsPlain ? call.as_plain() : call;
  const int of_all = map.group_blocks.quotient(spread_index());
  const int group = map.groups.remainder(of_all);
  const int skipped = map.group_blocks.remainder(spread_index()) * States::kChannels;
  const int sequence = map.groups.quotient(of_all);
  if (sequence >= s.sequences()) return;
  wait_for_prior_kernel();
  const ScanShare share{s.sequence(sequence), group, group * s.group_channels.value() + skipped,
                        min(s.group_channels.value() - skipped, int{States::kChannels})};
  if (share.sequence.exists) Way<States>(s, share).run();
}

struct Form {
  void (*kernel)(Scan, BlockMap);
  size_t smem_bytes;
  int states;
  int channels;
};

template <template <class> class Way, bool kIsPlain, int kOwn, int kLanes>
Form form_of() {
  using States = ScanStates<kOwn, kLanes>;
  return {steps_kernel<States, Way, kIsPlain>, sizeof(typename Way<States>::SharedStorage),
          States::kStates, States::kChannels};
}

// The kernel variants. They round differently, so the choice between them depends only on the
// number of states.
using Forms = std::array<Form, 6>;

template <template <class> class Way, bool kIsPlain>
Forms forms_of() {
  return {form_of<Way, kIsPlain, 1, 4>(),  form_of<Way, kIsPlain, 4, 4>(),
          form_of<Way, kIsPlain, 8, 4>(),  form_of<Way, kIsPlain, 8, 8>(),
          form_of<Way, kIsPlain, 16, 8>(), form_of<Way, kIsPlain, 16, 16>()};
}

Forms forms_for(bool is_single_step, bool is_plain) {
  if (is_single_step)
    return is_plain ? forms_of<SingleStep, true>() : forms_of<SingleStep, false>();
  return is_plain ? forms_of<TiledScan, true>() : forms_of<TiledScan, false>();
}

std::string load(Device& device) {
  std::string reason = load_item_steps<SumTimeSteps, CarryStates>(device);
  for (int kind = 0; kind < 4 && reason.empty(); ++kind)
    reason = gpu::load_all(device, forms_for(kind / 2 == 1, kind % 2 == 1));
  return reason;
}

void scan_sequences(const Scan& s, Device& device, void* stream) {
  const Forms all = forms_for(s.steps == 1 && s.offsets == nullptr, s.needs_only_plain());
  const Form form =
      *std::ranges::find_if(all, [&](const Form& each) { return each.states >= s.states; });
  const BlockMap map{Divisor(ceil_div(s.group_channels.value(), form.channels)),
                     Divisor(s.groups())};
  const int blocks = s.sequences() * map.groups.value() * map.group_blocks.value();
  gpu::launch(device, stream, {gpu::spread(blocks), kScanThreads, form.smem_bytes}, form.kernel, s,
              map);
}

void run(const Scan& call, Device& device, void* stream) {
  scan_in_passes(
      call, [&](const Scan& s) { scan_sequences(s, device, stream); }, ForEachItem{device, stream});
}

}  // namespace

Kernel scan_kernel() {
  return {"hip_scan", "selective scan: states in registers", gpu::kPlatform, load,
          Steps<Scan>{kPortableScan, run}};
}

}  // namespace mla::gpu
