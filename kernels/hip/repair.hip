// Recomputing the rows that a NaN or an infinity has reached through a mask.
//
// A matrix instruction multiplies all of a tile's rows by all of its values, and a hidden key's
// weight of 0 times NaN is NaN. Checking for that would slow every mainloop, so this kernel follows
// the attention kernel instead. It reads a few witness rows of the output, and ends if they are
// finite. Otherwise it looks for keys that are not finite, and gives the float form, which skips
// hidden keys, the rows that those may have spoilt.
//
// A block has 16 teams of 16 threads, and each team reads one row or key at a time.
#include "kernels/gpu/dependent_launch.hpp"
#include "kernels/hip/float_attention.hpp"
#include "kernels/hip/repair.hpp"
#include "src/runtime/gpu_launch.hpp"

namespace mla::gpu::hip {
namespace floats {
namespace {

// A tile has at least kSide rows, and a bad value spoils them all. So a stretch of this many rows
// has a witness in each of its tiles, if those are its every kSide-th row and its last.
constexpr int kStretchRows = (kSide - 1) * kSide;

// Whether a request's last query sees every key that any of its queries does. That query is then
// the only witness that the request needs.
MLA_INLINE bool has_one_witness(const Problem& p) {
  return p.mask.before == kMaxKeys && p.mask.tree == nullptr && !p.bias.exists() &&
         p.queries.listing == Listing::kNone;
}

MLA_DEVICE int team() { return thread_index() / kSide; }

MLA_DEVICE bool is_finite(const Values& values) {
  float zero = 0;
  MLA_UNROLL
  for (const float value : values.at) zero = fmaf(value, 0.0F, zero);
  return zero == 0;
}

// The queries of one request and KV head.
struct Matrix {
  // `at` has the request as its row, and the KV head as its column.
  MLA_DEVICE Matrix(const Problem& p, Cell at)
      : queries(p.queries.of(static_cast<int>(at.row), p.faults)),
        all{static_cast<int>(at.row), queries.first_token, at.col, 0,
            queries.count * p.queries.heads_per_kv.value()} {}

  MLA_DEVICE RowBlock part(int first_row, int rows) const {
    return {all.request, all.first_token, all.kv_head, first_row, min(rows, all.rows - first_row)};
  }

  QueryRange queries;
  RowBlock all;
};

template <int kPanels>
class Repair {
 public:
  MLA_DEVICE Repair(const Call& call, SharedStorage& smem) : call_(call), smem_(smem) {}

  // Returns a bit for each team whose row of the output is not finite. A team gives a negative row
  // if it has none.
  MLA_DEVICE uint32_t find_bad_rows(const RowBlock& block, int row) const {
    const Problem& p = call_.p;
    bool is_bad = false;
    if (row >= 0) {
      const QuantizedRow out(p.out.row(block.locate(p, row)));
      MLA_NO_UNROLL
      for (int col = first_col(); col < p.d_v; col += kSide * kChunkValues) {
        const Chunk codes = out.load(col, p.d_v, p.aligned);
        is_bad |= !is_finite(p.format == Format::kFp16 ? decode(codes, Code::kFp16, {})
                                                       : decode(codes, Code::kBf16, {}));
      }
    }
    return teams_where(is_bad);
  }

  // Recomputes those groups of kSide rows of `stretch` that are not finite, unless they must be so.
  MLA_DEVICE void run(const Matrix& matrix, const RowBlock& stretch) const {
    const Problem& p = call_.p;
    const KeyRange keys = p.keys_of(stretch.request);
    const Visibility visibility =
        Visibility::of(p.mask, p.queries, stretch.request, matrix.queries, keys, p.faults);
    const Span bad = find_bad_keys(keys, p.kv_repeats.quotient(stretch.kv_head));
    const bool sees_whole_spans = !p.bias.exists() && p.queries.listing == Listing::kNone;
    MLA_NO_UNROLL
    for (int row = 0; row < stretch.rows && !bad.empty(); row += kSide) {
      const RowBlock group = matrix.part(stretch.first_row + row, kSide);
      const Span common{visibility.begin(p.mask, group.token(p, group.rows)),
                        visibility.unbroken_end(p.mask, group.token(p, 0))};
      const auto is_common = [&](int key) { return key >= common.begin && key < common.end; };
      if (sees_whole_spans && (is_common(bad.begin) || is_common(bad.end - 1))) continue;
      if (find_bad_rows(group, team() < group.rows ? team() : -1) != 0) recompute(matrix, group);
    }
  }

 private:
  MLA_DEVICE static int first_col() { return thread_index() % kSide * kChunkValues; }

  // Returns a bit for each team of which any thread has the condition.
  MLA_DEVICE uint32_t teams_where(bool condition) const {
    const LaneBits lanes = lanes_where(condition);
    uint32_t teams = 0;
    MLA_UNROLL
    for (int lane = 0; lane < kWaveLanes; lane += kSide)
      teams |= static_cast<uint16_t>(lanes >> lane) != 0 ? 1U << lane / kSide : 0U;
    teams = smem_.or_over_waves(teams << wave_index() * (kWaveLanes / kSide));
    __syncthreads();
    return static_cast<uint32_t>(uniform(static_cast<int>(teams)));
  }

  // Returns the span from the first to the last key that has a value which is not finite.
  MLA_DEVICE Span find_bad_keys(const KeyRange& keys, int kv_head) const {
    const Problem& p = call_.p;
    QuantizedTensor values = p.sources[0].rows;
    if (!p.has_cache()) static_cast<TensorParts&>(values) = {p.values, {}, p.d_v};
    Span bad{INT32_MAX, 0};
    MLA_NO_UNROLL
    for (int first = keys.first; first < keys.end; first += kSide) {
      const int key = first + team();
      // This raises no flag, since a bad page id is no fault if a mask hides its page.
      const PagedKeys& pages = p.sources[0].pages;
      const KeySlot slot =
          pages.resolve(pages.entry(keys.pages, key, key < keys.end), key, false, p.faults);
      bool is_bad = false;
      MLA_NO_UNROLL
      for (int col = first_col(); slot.present() && col < p.d_v; col += kSide * kChunkValues)
        is_bad |= !is_finite(read_values(values, {slot.page, slot.token, kv_head}, col, p.d_v));
      for (uint32_t teams = teams_where(is_bad); teams != 0; teams &= teams - 1) {
        const int position = first + lowest_lane(teams);
        bad = {min(bad.begin, position), position + 1};
      }
    }
    return bad;
  }

  MLA_DEVICE void recompute(const Matrix& matrix, RowBlock group) const {
    const Problem& p = call_.p;
    if (p.queries.listing == Listing::kBlocks) {
      // Each block of queries is a matrix of its own to the tile scheduler.
      group.first_token += group.first_row / kBlockTokens * kBlockTokens;
      group.first_row %= kBlockTokens;
    }
    if (thread_index() == 0) {
      Split& split = smem_.scheduler.split;
      split = TileScheduler::whole(p, matrix.queries, group);
      // Nothing reads this. If it is only ever copied, AMD's compiler keeps it in scratch memory.
      split.breaks = {};
    }
    __syncthreads();
    const Call& fresh = unhoisted_first_parameter(call_);
    FloatAttention<kPanels>(fresh.p, smem_).run(fresh.s);
    __syncthreads();
  }

  const Call& call_;
  SharedStorage& smem_;
};

MLA_INLINE int64_t count_matrices(const Problem& p) {
  return int64_t{p.batch} * p.kv_heads.value();
}

// Checks kSide matrices from the `first` if each has one witness. Otherwise it checks that one
// matrix, whose stretches the rows of the grid share out.
template <int kPanels>
MLA_DEVICE void check_matrices(const Call& call, int64_t first, bool has_one) {
  const Problem& p = call.p;
  const Repair<kPanels> repair(call, smem_as<SharedStorage>());
  const int64_t own = first + (has_one ? team() : 0);
  const bool exists = own < count_matrices(p);
  MLA_NO_UNROLL
  for (int row = static_cast<int>(blockIdx.y) * kStretchRows;;
       row += static_cast<int>(gridDim.y) * kStretchRows) {
    const RowBlock all = Matrix(p, {exists ? own : first, p.kv_heads.value()}).all;
    if (!has_one && row >= all.rows) return;
    const int witness = has_one ? all.rows - p.queries.heads_per_kv.value()
                                : min(row + min(team() * kSide, kStretchRows - 1), all.rows - 1);
    uint32_t bad = repair.find_bad_rows(all, exists ? witness : -1);
    MLA_NO_UNROLL
    for (bad = has_one ? bad : min(bad, 1U); bad != 0; bad &= bad - 1) {
      const Matrix matrix(p, {first + lowest_lane(bad), p.kv_heads.value()});
      repair.run(matrix, has_one ? matrix.all : matrix.part(row, kStretchRows));
    }
    if (has_one) return;
  }
}

template <int kPanels>
__global__ __launch_bounds__(kThreads) void repair_kernel(const MLA_GRID_CONSTANT Call call) {
  // The next kernel still waits for this one to end, and so for the attention kernel.
  allow_next_kernel();
  prefetch_parameter(call);
  wait_for_prior_kernel();
  const bool has_one = has_one_witness(call.p);
  const int64_t step = has_one ? kSide : 1;
  MLA_NO_UNROLL
  for (int64_t first = blockIdx.x * step; first < count_matrices(call.p); first += gridDim.x * step)
    check_matrices<kPanels>(unhoisted_first_parameter(call), first, has_one);
}

// Only NVIDIA's schedules multiply wide keys with a matrix instruction.
constexpr int kMostPanels = MLA_NVIDIA_SCHEDULE ? kWidePanels : 1;

}  // namespace
}  // namespace floats

std::string load_repair(Device& device) {
  using namespace floats;
  const std::string reason = gpu::load(device, repair_kernel<1>, sizeof(SharedStorage));
  return reason.empty() ? gpu::load(device, repair_kernel<kMostPanels>, sizeof(SharedStorage))
                        : reason;
}

void repair(const Problem& p, Device& device, void* stream) {
  using namespace floats;
  constexpr int kMaxAlongAxis = 4096;
  const bool has_one = has_one_witness(p);
  const int rows = ceil_div(p.queries.tokens, p.batch) * p.queries.heads_per_kv.value();
  const dim3 blocks(
      min<int64_t>(ceil_div<int64_t>(count_matrices(p), has_one ? kSide : 1), kMaxAlongAxis),
      has_one ? 1 : min(ceil_div(rows, kStretchRows), kMaxAlongAxis));
  Call call{p, {}, {}};
  call.p.invariant = false;  // which only tells the tile scheduler to use fixed-size splits
  auto* kernel = repair_kernel<1>;
  if (p.is_wide()) kernel = repair_kernel<kMostPanels>;
  gpu::launch(device, stream, {blocks, kThreads, sizeof(SharedStorage)}, kernel, call);
}

}  // namespace mla::gpu::hip
