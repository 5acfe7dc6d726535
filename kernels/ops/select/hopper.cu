// Token selection's scores of e4m3 queries and keys, for sm_90a. The codes are converted to fp16,
// unless the caller allows FP8 products.
//
// A block is one warpgroup. Several share an SM, so that some multiply while the others wait for
// memory. Each warp takes 32 keys at a time as the A operands of two wgmmas, whose columns are the
// heads of one query.
//
// Smem holds the next keys, which each warp copies and reads for itself; the block's runs of rows,
// which the first barrier publishes; and a run's queries and weights, which have a barrier before
// and after they are written.
#include "kernels/gpu/block_scan.hpp"
#include "kernels/gpu/dependent_launch.hpp"
#include "kernels/gpu/kernels.hpp"
#include "kernels/gpu/sm90/wgmma.cuh"
#include "kernels/ops/select/select.hpp"
#include "src/runtime/gpu_launch.hpp"

namespace mla::gpu::hopper {
namespace {

constexpr int kMaxHeads = 64;
// An FP8 product keeps about 14 bits of its terms, so one that nearly cancels is coarse. With at
// least this many heads, that does not show in a score.
constexpr int kMinFp8Heads = 16;
constexpr int kQuadLanes = 4;
constexpr int kRowChunks = kSelectDepth / kChunkBytes;
constexpr int kKeySteps = kSelectDepth / kStepBytes;  // of an FP8 product

// fp16 operands take more registers.
MLA_INLINE constexpr int blocks_per_sm(bool is_fp8) { return is_fp8 ? 4 : 3; }

// The query tokens of a block. Their smem must leave room for that many blocks.
MLA_INLINE constexpr int max_rows(bool is_fp8) { return is_fp8 ? 4 : 3; }

template <int kHeads, bool kIsFp8>
struct Query {
  using Products = Accumulator<kHeads>;

  Part<kIsFp8 ? 1 : 2, kHeads> codes;
  // Each lane's head weights, in the order of its products.
  Vector<float, Products::kPerRow + 4> weights[kQuadLanes];
};

// A lane has four adjacent codes of every 16 of a key. In fp16, wgmma expects two of every 8, so
// the queries' columns are permuted to match.
template <int kHeads, bool kIsFp8>
MLA_DEVICE void load_query(const Select& s, const RowRun& run, int index,
                           Query<kHeads, kIsFp8>& query) {
  constexpr int kTurnHeads = kGroupThreads / kRowChunks;
  const int thread = unhoisted_thread_in_group();
  const int chunk = thread % kRowChunks;
  const char* first = s.q.latent.row(s.locate(run, index, 0));
  Chunk chunks[kHeads / kTurnHeads] = {};
  MLA_UNROLL
  for (int turn = 0; turn < kHeads / kTurnHeads; ++turn) {
    if (const int head = turn * kTurnHeads + thread / kRowChunks; head < s.heads)
      chunks[turn] =
          load_chunk(reinterpret_cast<const Chunk*>(first + head * s.q.latent.head_stride) + chunk,
                     kEvictNormal);
  }
  const float weight = s.weight(s.locate(run, index, thread));
  MLA_UNROLL
  for (int turn = 0; turn < kHeads / kTurnHeads; ++turn) {
    const auto store = [&](int place, const Chunk& words) {
      const uint32_t offset =
          query.codes.chunk_offset(turn * kTurnHeads + thread / kRowChunks, place % kRowChunks);
      reinterpret_cast<Chunk&>(query.codes.bytes[place / kRowChunks * kAtomBytes + offset]) = words;
    };
    if constexpr (kIsFp8) {
      store(chunk, chunks[turn]);
    } else {
      MLA_UNROLL
      for (int half = 0; half < 2; ++half) {
        Chunk pairs;
        MLA_UNROLL
        for (int word = 0; word < 4; ++word)
          pairs.at[word] = e4m3_pair_to_fp16(chunks[turn].at[word], half);
        store(2 * chunk + half, pairs);
      }
    }
  }
  if (const int head = thread; head < kHeads)
    query.weights[head % 8 / 2].at[head / 8 * 2 + head % 2] = weight;
}

// A lane's share of its warp's keys as two FP8 operands, and what it needs of its own key.
struct Codes {
  Fragment fragments[2][kKeySteps];
  uint32_t scale;
  bool is_present;
};

// The keys that are on their way to a block. The four lanes of a quad share four keys: two rows of
// each wgmma. Each lane looks one of them up, and writes its scores.
struct KeyStage {
  Part<1, kGroupThreads> codes;
  Vector<const char*, kRowChunks> rows[kGroupThreads / kRowChunks];
  uint32_t scales[kGroupThreads];
  bool is_present[kGroupThreads];

  // Returns the index of the lane's own key among the block's keys.
  MLA_DEVICE static int own_key() {
    const int thread = unhoisted_thread_in_group();
    return (thread & -kWarpLanes) + thread % kQuadLanes * kBandRows +
           thread % kWarpLanes / kQuadLanes;
  }

  // Eight lanes copy each key, since L2 serves whole lines the fastest.
  MLA_DEVICE void fetch(const Select& s, int key, KeySlot slot, uint64_t policy) {
    const int thread = unhoisted_thread_in_group();
    rows[key % kGroupThreads / kRowChunks].at[key % kRowChunks] =
        QuantizedRow(s.keys, Select::place_of(slot)).start();
    is_present[thread] = slot.present();
    cp_async_bytes<sizeof(uint32_t)>(smem_address(&scales[thread]),
                                     s.keys.scales.row(Select::place_of(slot)));
    __syncwarp();
    const auto band = rows[thread / kRowChunks];
    const int offset =
        thread % kRowChunks * (s.keys.scheme.is_shuffled ? kShuffledTokens : 1) * kChunkBytes;
    const uint32_t first =
        smem_address(&codes) + codes.chunk_offset(thread & -kBandRows, thread % kRowChunks);
    MLA_UNROLL
    for (int row = 0; row < kBandRows; ++row)
      cp_async_chunk((first ^ row * kChunkBytes) + row * kAtomRowBytes, band.at[row] + offset, true,
                     policy);
  }

  // Waits for the keys. The stage may then be filled again.
  MLA_DEVICE Codes take() const {
    cp_async_wait_all();
    __syncwarp();
    const int thread = unhoisted_thread_in_group();
    Codes own{{}, scales[thread], is_present[thread]};
    materialize(own.scale);
    MLA_UNROLL
    for (int i = 0; i < 2 * kKeySteps; ++i) {
      const int row = (thread & -kWarpLanes) + i / kKeySteps * kWarpRows + thread % kWarpRows;
      own.fragments[i / kKeySteps][i % kKeySteps] =
          load_fragment(fragment_address(codes, row, thread % kWarpLanes, i % kKeySteps));
    }
    return own;
  }
};

template <bool kIsFp8>
class QuadKeys {
 public:
  MLA_DEVICE QuadKeys(const Select& s, const Codes& codes) : scale_(s.decode_scale(codes.scale)) {
    MLA_UNROLL
    for (int i = 0; i < 2 * kSteps * 4; ++i) {
      const int step = i / 4 % kSteps;
      const Fragment* own = codes.fragments[i / 4 / kSteps];
      fragments_[i / 4 / kSteps][step].words[i % 4] =
          kIsFp8 ? own[step % kKeySteps].words[i % 4]
                 : e4m3_pair_to_fp16(own[step / 2].words[step % 2 * 2 + i % 2], i % 4 / 2);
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
  static constexpr int kSteps = kIsFp8 ? kKeySteps : 2 * kKeySteps;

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

// The queries follow it.
struct alignas(kAtomBytes) SharedStorage {
  KeyStage stage;
  // A row's entry is the run that it ends, or else has a count of 0. Its `keys` is always its own.
  RowRun runs[max_rows(true)];
  int first_key;
};

MLA_DEVICE SharedStorage& smem() {
  // NOLINTNEXTLINE(bugprone-dynamic-static-initializers): it has none
  extern __shared__ __align__(kAtomBytes) char smem_base[];
  return *reinterpret_cast<SharedStorage*>(smem_base);
}

template <int kHeads, bool kIsFp8>
MLA_DEVICE void score_run(const Select& s, const RowRun& run, int key_step, uint64_t policy) {
  KeyStage& stage = smem().stage;
  auto* queries = reinterpret_cast<Query<kHeads, kIsFp8>*>(&smem() + 1);
  const auto entry_of = [&](int key) { return s.pages.entry(run.pages, key, key < run.keys); };
  const auto slot_of = [&](int entry, int key) {
    return s.pages.resolve(entry, key, key < run.keys, s.faults);
  };
  int key = smem().first_key + KeyStage::own_key();
  int entry = entry_of(key + key_step);
  stage.fetch(s, key, slot_of(entry_of(key), key), policy);
  // A short call has two spans for each block, and cannot wait for one after the other.
  if (const KeySlot second = slot_of(entry, key + key_step); second.present()) {
    prefetch_to_l2(s.keys.latent.row(Select::place_of(second)));
    prefetch_to_l2(s.keys.scales.row(Select::place_of(second)));
  }
  __syncthreads();
  MLA_NO_UNROLL
  for (int i = 0; i < run.count; ++i) load_query(s, run, i, queries[i]);
  fence_async_proxy();
  __syncthreads();

  // A span's pages are looked up two iterations ahead, and its keys are copied one iteration ahead.
  const auto has_span = [&](int key) { return (key & -kGroupThreads) < uniform(run.keys); };
  for (; has_span(key); key += key_step) {
    const KeySlot next = slot_of(entry, key + key_step);
    entry = entry_of(key + 2 * key_step);
    const Codes codes = stage.take();
    if (has_span(key + key_step)) stage.fetch(s, key, next, policy);
    const QuadKeys<kIsFp8> keys(s, codes);
    const int rows = uniform(run.count);
    float* score = s.scores + run.first * s.scores_stride + key;
    MLA_NO_UNROLL
    for (int i = 0; i < rows; ++i, score += s.scores_stride) {
      const float own = Select::score(codes.is_present, keys.scale(), keys.sum(queries[i]));
      if (key < (&run)[i + 1 - rows].keys) *score = own;
    }
  }
}

// Fills SharedStorage::runs. One whole warp must call it.
MLA_DEVICE void find_runs(const Select& s, const SelectGrid& grid) {
  const int first_key = static_cast<int>(blockIdx.x) % grid.shares * kGroupThreads;
  const int row = static_cast<int>(blockIdx.x) / grid.shares * grid.rows + lane_index();
  RowRun own{row, 1, -1, 0, nullptr};
  wait_for_prior_kernel();
  if (lane_index() < grid.rows && row < s.rows)
    own = grid.describes_rows ? s.describe_row(row) : s.described(row);
  const uint32_t same = __match_any_sync(kAllLanes, own.request);
  own.count = highest_lane(same) == lane_index() && own.keys > first_key ? count_bits(same) : 0;
  own.first = row + 1 - own.count;
  if (lane_index() < grid.rows) smem().runs[lane_index()] = own;
  if (lane_index() == 0) smem().first_key = first_key;
}

template <int kHeads, bool kIsFp8>
__global__ __launch_bounds__(kGroupThreads, blocks_per_sm(kIsFp8)) void score_kernel(
    const __grid_constant__ Select s, const SelectGrid grid, const uint64_t policy) {
  prefetch_parameter(s);
  if (thread_index() < kWarpLanes) find_runs(s, grid);
  wait_for_prior_kernel();
  allow_next_kernel();
  __syncthreads();
  MLA_NO_UNROLL
  for (int i = 0; i < grid.rows; ++i) {
    if (uniform(smem().runs[i].count) > 0)
      score_run<kHeads, kIsFp8>(s, smem().runs[i], grid.shares * kGroupThreads, policy);
  }
}

struct Form {
  void (*kernel)(Select, SelectGrid, uint64_t);
  size_t row_bytes;

  // Blocks that overlap the kernel before them would crowd onto the first SMs to have room. So they
  // ask for too much smem for any more than `resident` to share one.
  size_t smem_bytes(int rows, int resident) const {
    return max(sizeof(SharedStorage) + rows * row_bytes,
               kMaxSmemBytes / (resident + 1) + kAtomBytes);
  }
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
      if (reason.empty())
        reason =
            gpu::load(device, form.kernel, form.smem_bytes(max_rows(true), blocks_per_sm(false)));
    }
  }
  return reason;
}

const char* limits(const Select& s) {
  return s.heads > kMaxHeads ? "there are more than 64 heads" : nullptr;
}

void run(const Select& s, Device& device, void* stream) {
  const bool is_fp8 = s.allows_fp8_products && s.heads >= kMinFp8Heads;
  const int resident = blocks_per_sm(is_fp8) * device.properties().compute_units;
  auto grid = SelectGrid::of(s, max_rows(is_fp8), kGroupThreads, resident);
  // Finding the request of a ragged row takes too long for every block to do it.
  grid.describes_rows = grid.blocks <= resident && s.queries.offsets == nullptr;
  if (!grid.describes_rows) describe_rows(s, device, stream);
  // Keys that are read once should leave L2 to the scores.
  const uint64_t policy = s.queries.tokens <= s.batch * grid.rows ? kEvictFirst : kEvictNormal;
  const Form form = is_fp8 ? form_for<true>(s.heads) : form_for<false>(s.heads);
  gpu::launch(device, stream,
              {dim3(grid.blocks), kGroupThreads, form.smem_bytes(grid.rows, blocks_per_sm(is_fp8))},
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
