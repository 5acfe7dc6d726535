// Token selection's scores of e4m3 queries and keys, for sm_90a. The codes are converted to fp16,
// unless the caller allows FP8 products.
//
// A block is one warpgroup. Several share an SM, so that some multiply while the others wait for
// memory. Each warp loads 32 keys straight into the A operands of two wgmmas, whose columns are the
// heads of one query.
//
// Smem holds the block's queries and weights. The two barriers come before and after they are
// written.
#include "kernels/gpu/dependent_launch.hpp"
#include "kernels/gpu/kernels.hpp"
#include "kernels/gpu/sm90/wgmma.cuh"
#include "kernels/ops/select/select.hpp"
#include "src/runtime/gpu_launch.hpp"

namespace mla::gpu::hopper {
namespace {

constexpr int kMaxRows = 4;
constexpr int kMaxHeads = 64;
// An FP8 product keeps about 14 bits of its terms, so one that nearly cancels is coarse. With at
// least this many heads, that does not show in a score.
constexpr int kMinFp8Heads = 16;
constexpr int kQuadLanes = 4;
constexpr int kRowChunks = kSelectDepth / kChunkBytes;
constexpr int kLaneChunks = kRowChunks / kQuadLanes;

// fp16 operands take more registers.
MLA_INLINE constexpr int blocks_per_sm(bool is_fp8) { return is_fp8 ? 4 : 3; }

template <int kHeads, bool kIsFp8>
struct Query {
  using Codes = Part<kIsFp8 ? 1 : 2, kHeads>;
  using Products = Accumulator<kHeads>;

  Codes codes;
  // Each lane's head weights, in the order of its products.
  Vector<float, Products::kPerRow + 4> weights[kQuadLanes];
};

// A lane reads 16 adjacent codes of a key, where wgmma expects one word of every four. So the
// queries' words are transposed to match.
template <int kHeads, bool kIsFp8>
MLA_DEVICE void load_query(const Select& s, const RowRun& run, int index,
                           Query<kHeads, kIsFp8>& query) {
  const int thread = unhoisted_thread_in_group();
  MLA_UNROLL
  for (int first = 0; first < kHeads; first += kGroupThreads / kRowChunks) {
    const int head = first + thread / kRowChunks;
    const int chunk = thread % kRowChunks;
    const RowIndex at = s.locate(run, index, head);
    const Chunk words =
        head < s.heads ? reinterpret_cast<const Chunk*>(s.q.latent.row(at))[chunk] : Chunk{};
    const auto store = [&](int atom, int place, uint32_t word) {
      char* to = query.codes.bytes + atom * kAtomBytes + query.codes.chunk_offset(head, place);
      reinterpret_cast<uint32_t*>(to)[chunk % 4] = word;
    };
    MLA_UNROLL
    for (int word = 0; word < 4; ++word) {
      if constexpr (kIsFp8) {
        store(0, chunk / 4 * 4 + word, words.at[word]);
      } else {
        store(chunk / 4, 2 * word, e4m3_pair_to_fp16(words.at[word], 0));
        store(chunk / 4, 2 * word + 1, e4m3_pair_to_fp16(words.at[word], 1));
      }
    }
  }
  const int head = thread;
  if (head < kHeads)
    query.weights[head % 8 / 2].at[head / 8 * 2 + head % 2] = s.weight(s.locate(run, index, head));
}

// The four lanes of a quad share four keys: two rows of each wgmma. Each lane looks one of them up,
// and writes its scores.
template <bool kIsFp8>
class QuadKeys {
 public:
  // Returns the index of the lane's own key among the block's keys.
  MLA_DEVICE static int own_key() {
    return warp_in_group() * kWarpLanes + lane_index() % kQuadLanes * kBandRows +
           lane_index() / kQuadLanes;
  }

  MLA_DEVICE QuadKeys(const Select& s, KeySlot slot, uint64_t policy) : scale_(s.scale_of(slot)) {
    const auto own = bit_cast<uint64_t>(QuantizedRow(s.keys, Select::place_of(slot)).start());
    const int step =
        s.keys.scheme.is_shuffled ? kShuffledTokens : 1;  // chunks from one of a key to its next
    MLA_UNROLL
    for (int key = 0; key < kQuadLanes; ++key) {
      const auto* row = reinterpret_cast<const Chunk*>(
          bit_cast<const char*>(__shfl_sync(kAllLanes, own, key, kQuadLanes)));
      MLA_UNROLL
      for (int chunk = 0; chunk < kLaneChunks; ++chunk) {
        const Chunk words =
            load_chunk(row + (chunk * kQuadLanes + lane_index() % kQuadLanes) * step, policy);
        MLA_UNROLL
        for (int i = 0; i < kChunkWords; ++i) {
          fragments_[key / 2][(chunk * kChunkWords + i) / 2].words[i % 2 * 2 + key % 2] =
              kIsFp8 ? words.at[i % 4] : e4m3_pair_to_fp16(words.at[i / 2], i % 2);
        }
      }
    }
    negatives_ = __ballot_sync(kAllLanes, scale_ < 0) >> (lane_index() / kQuadLanes * kQuadLanes);
  }

  MLA_DEVICE float scale() const { return scale_; }

  // Returns the weighted sum over the heads for the lane's own key.
  template <int kHeads>
  MLA_DEVICE float sum(const Query<kHeads, kIsFp8>& query) const {
    using Products = Accumulator<kHeads>;
    Products products;
    const auto start = [&](int tile) {
      products.pin();
      wgmma_fence();
      MLA_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const Descriptor heads = operand(query.codes, step);
        if constexpr (kIsFp8) {
          mma_add_e4m3(products, fragments_[tile][step], heads, step > 0);
        } else {
          mma_add<Fp16>(products, fragments_[tile][step], heads, step > 0);
        }
      }
      wgmma_commit();
    };
    start(0);
    // fp16 operands leave no registers to hold the weights in.
    using Weights = std::remove_cvref_t<decltype(query.weights[0])>;
    const std::conditional_t<kIsFp8, Weights, const Weights&> weights =
        query.weights[lane_index() % kQuadLanes];
    float sums[kQuadLanes];
    MLA_UNROLL
    for (int tile = 0; tile < 2; ++tile) {
      // The two wgmma tiles run one after the other, which leaves registers for another block.
      if (tile == 1) start(1);
      wgmma_wait();
      products.pin();
      MLA_UNROLL
      for (int half = 0; half < 2; ++half) {
        const float sign = (negatives_ >> (2 * tile + half) & 1) != 0 ? -1.0F : 1.0F;
        float chains[2] = {};
        MLA_UNROLL
        for (int i = 0; i < Products::kPerRow; ++i) {
          chains[i % 2] =
              fmaf(weights.at[i], doubled_relu(products.at(half, i), sign), chains[i % 2]);
        }
        sums[2 * tile + half] = chains[0] + chains[1];
      }
    }
    return fold(fold(sums[0], sums[1], 1), fold(sums[2], sums[3], 1), 2);
  }

 private:
  static constexpr int kChunkWords = kIsFp8 ? 4 : 8;  // of operands, from a chunk of codes
  static constexpr int kSteps = kLaneChunks * kChunkWords / 2;

  // Reduces over two lanes: one gets the sum of their `first` values, and the other that of their
  // `second`.
  MLA_DEVICE static float fold(float first, float second, int mask) {
    const bool keeps_second = (lane_index() & mask) != 0;
    return (keeps_second ? second : first) + shuffle_xor(keeps_second ? first : second, mask);
  }

  float scale_;
  uint32_t negatives_;  // a bit for each of the quad's keys whose scale is negative
  Fragment fragments_[2][kSteps];
};

template <int kHeads, bool kIsFp8>
MLA_DEVICE void score_run(const Select& s, const RowRun& run, int first_key, int key_step,
                          uint64_t policy) {
  extern __shared__ __align__(kAtomBytes) char smem_base[];
  auto* queries = reinterpret_cast<Query<kHeads, kIsFp8>*>(smem_base);
  const auto entry_of = [&](int key) { return s.pages.entry(run.pages, key, key < run.keys); };
  const auto slot_of = [&](int entry, int key) {
    const KeySlot slot = s.pages.resolve(entry, key, key < run.keys, s.faults);
    if (slot.present()) prefetch_to_l2(s.keys.latent.row(Select::place_of(slot)));
    return slot;
  };
  int key = first_key + QuadKeys<kIsFp8>::own_key();
  int entry = entry_of(key + key_step);
  KeySlot slot = slot_of(entry_of(key), key);
  __syncthreads();
  MLA_NO_UNROLL
  for (int i = 0; i < run.count; ++i) load_query(s, run, i, queries[i]);
  fence_async_proxy();
  __syncthreads();

  // A span's pages are looked up two iterations ahead, and its keys are prefetched one iteration
  // ahead.
  for (int first = first_key; first < run.keys; first += key_step, key += key_step) {
    const KeySlot next = slot_of(entry, key + key_step);
    entry = entry_of(key + 2 * key_step);
    const QuadKeys<kIsFp8> keys(s, slot, policy);
    MLA_NO_UNROLL
    for (int i = 0; i < run.count; ++i)
      s.store(run.first + i, key, slot, keys.scale(), keys.sum(queries[i]));
    slot = next;
  }
}

template <int kHeads, bool kIsFp8>
__global__ __launch_bounds__(kGroupThreads, blocks_per_sm(kIsFp8)) void score_kernel(
    const __grid_constant__ Select s, const SelectGrid grid, const uint64_t policy) {
  wait_for_prior_kernel();
  allow_next_kernel();
  const int first_row = static_cast<int>(blockIdx.x) / grid.shares * grid.rows;
  const int first_key = static_cast<int>(blockIdx.x) % grid.shares * kGroupThreads;
  s.for_each_run(first_row, min(first_row + grid.rows, s.rows), first_key,
                 [&](const RowRun& run) MLA_INLINE_LAMBDA {
                   score_run<kHeads, kIsFp8>(s, run, first_key, grid.shares * kGroupThreads,
                                             policy);
                 });
}

struct Form {
  void (*kernel)(Select, SelectGrid, uint64_t);
  size_t row_bytes;
};

template <bool kIsFp8>
Form form_for(int heads) {
  constexpr int kFew = kMaxHeads / 2;
  return heads <= kFew ? Form{score_kernel<kFew, kIsFp8>, sizeof(Query<kFew, kIsFp8>)}
                       : Form{score_kernel<kMaxHeads, kIsFp8>, sizeof(Query<kMaxHeads, kIsFp8>)};
}

std::string load(Device& device) {
  std::string reason = load_sm90(device);
  if (reason.empty()) reason = load_select_rows(device);
  for (const int heads : {1, kMaxHeads}) {
    for (const Form form : {form_for<false>(heads), form_for<true>(heads)}) {
      if (reason.empty()) reason = gpu::load(device, form.kernel, kMaxRows * form.row_bytes);
    }
  }
  return reason;
}

const char* limits(const Select& s) {
  return s.heads > kMaxHeads ? "there are more than 64 heads" : nullptr;
}

void run(const Select& s, Device& device, void* stream) {
  describe_rows(s, device, stream);
  const bool is_fp8 = s.allows_fp8_products && s.heads >= kMinFp8Heads;
  const auto grid = SelectGrid::of(s, kMaxRows, kGroupThreads,
                                   blocks_per_sm(is_fp8) * device.properties().compute_units);
  // Keys that are read once should leave L2 to the scores.
  const uint64_t policy = s.queries.tokens <= s.batch * grid.rows ? kEvictFirst : kEvictNormal;
  const Form form = is_fp8 ? form_for<true>(s.heads) : form_for<false>(s.heads);
  gpu::launch(device, stream, {dim3(grid.blocks), kGroupThreads, grid.rows * form.row_bytes},
              form.kernel, s, grid, policy);
}

}  // namespace

Kernel select_kernel() {
  return {
      "hopper_select", "token selection: wgmma on sm_90; e4m3 queries and keys; up to 64 heads",
      Platform::kCuda, load,
      Steps<Select>{.supports = kBasicSelect, .run = run, .finish = run_stage, .limits = limits}};
}

}  // namespace mla::gpu::hopper
