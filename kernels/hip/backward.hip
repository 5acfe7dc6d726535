// The portable backward pass of attention, which multiplies with float32 FMAs.
// kernels/ops/backward/attention.hpp has its three sweeps, and they take two launches.
//
// A block has 16 query rows, and takes tiles of 16 keys. Its threads form 16 teams of 16. A team
// holds one row of one side in registers, divided by columns, while smem holds all 16 rows of the
// other side. For d_q the team's row is a query with its d_out, and a barrier stands on each side
// of loading a tile of keys. For d_k and d_v it is a key with its value, and smem keeps the block's
// queries. Either way each thread ends up with one pair of a query and a key.
#include "kernels/gpu/item_steps.hpp"
#include "kernels/hip/team_sums.hpp"
#include "kernels/ops/backward/attention_steps.hpp"

namespace mla::gpu::hip {
namespace {

constexpr int kSide = 16;
constexpr int kThreads = kSide * kSide;
constexpr int kStepCols = kSide * kQuadValues;  // a team takes this many columns at once

MLA_DEVICE int team() { return thread_index() / kSide; }
MLA_DEVICE int member() { return thread_index() % kSide; }

// Reduces a value over the lanes whose indices differ in the bits from `low` up to `high`.
template <class Value, class Operation>
MLA_DEVICE Value reduce(Value value, int low, int high, Operation operation) {
  MLA_UNROLL
  for (int mask = low; mask < high; mask *= 2) value = operation(value, shuffle_xor(value, mask));
  return value;
}

MLA_DEVICE double team_sum(double value) {
  using Words = Vector<uint32_t, 2>;
  MLA_UNROLL
  for (int mask = 1; mask < kSide; mask *= 2) {
    const auto own = bit_cast<Words>(value);
    value += bit_cast<double>(Words{{shuffle_xor(own.at[0], mask), shuffle_xor(own.at[1], mask)}});
  }
  return value;
}

MLA_DEVICE uint32_t larger_bits(uint32_t a, uint32_t b) { return max(a, b); }

using QuadCodes = Vector<uint32_t, 2>;

// A 16-bit row in global memory, with any alignment. One that is absent has width 0.
struct GlobalRow {
  RowParts parts;
  int width = 0;

  MLA_DEVICE static GlobalRow of(const Tensor& tensor, RowIndex at, int width) {
    return {{tensor.row(at), nullptr, width}, width};
  }

  // Returns the four values that this thread has in a step. Those past the end are 0.
  MLA_DEVICE QuadCodes load(int step) const {
    QuadCodes codes{};
    MLA_UNROLL
    for (int i = 0; i < kQuadValues; ++i) {
      const int col = step * kStepCols + member() * kQuadValues + i;
      if (col < width)
        codes.at[i / 2] |= uint32_t{*reinterpret_cast<const uint16_t*>(parts.column(col))}
                           << (i % 2 * 16);
    }
    return codes;
  }
};

template <class T>
MLA_DEVICE Quad decode_quad(QuadCodes codes) {
  const auto low = PairsOf<T>::decode_pair(codes.at[0]);
  const auto high = PairsOf<T>::decode_pair(codes.at[1]);
  return {{low.at[0], low.at[1], high.at[0], high.at[1]}};
}

// Sixteen rows in smem.
template <int kCols>
struct Tile {
  static constexpr int kSteps = kCols / kStepCols;

  QuadCodes codes[kSide][kSteps][kSide];

  // Each team loads one row.
  MLA_DEVICE void load(const GlobalRow& row, int width) {
    MLA_NO_UNROLL
    for (int step = 0; step * kStepCols < width; ++step)
      codes[team()][step][member()] = row.load(step);
  }
};

// One row in a team's registers. `width` is that of the call, and the same for every row.
template <class T, int kCols>
struct TeamRow {
  static constexpr int kSteps = Tile<kCols>::kSteps;

  Quad quads[kSteps] = {};

  MLA_DEVICE void load(const GlobalRow& row, int width) {
    MLA_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      if (step * kStepCols < width) quads[step] = decode_quad<T>(row.load(step));
      keep_order();
    }
  }

  MLA_DEVICE float largest() const {
    uint32_t bits = 0;
    MLA_UNROLL
    for (int i = 0; i < kSteps * kQuadValues; ++i)
      bits = max(bits, magnitude_bits(quads[i / kQuadValues].at[i % kQuadValues]));
    return bit_cast<float>(reduce(bits, 1, kSide, larger_bits));
  }

  // Returns the product of this row with row member() of a tile. The terms are added in an order
  // that depends only on their columns, so every sweep gets the same bits for a pair.
  MLA_DEVICE float dot(const Tile<kCols>& tile, int width) const {
    float sums[kSide] = {};
    MLA_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      if (step * kStepCols >= width) break;
      MLA_UNROLL
      for (int row = 0; row < kSide; ++row) {
        const Quad other = decode_quad<T>(tile.codes[row][step][member()]);
        MLA_UNROLL
        for (int i = 0; i < kQuadValues; ++i)
          sums[row] = fmaf(quads[step].at[i], other.at[i], sums[row]);
      }
      keep_order();
    }
    return sum_transposed(sums);
  }

  // Adds each of a tile's rows times the factor that the member of that index gives. A row whose
  // factor is 0 is left out, since it may hold NaN.
  MLA_DEVICE void add(const Tile<kCols>& tile, int width, float own_factor) {
    MLA_NO_UNROLL
    for (int row = 0; row < kSide; ++row) {
      const float factor = shuffle_xor(own_factor, row ^ member());
      MLA_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        if (factor == 0 || step * kStepCols >= width) break;
        const Quad other = decode_quad<T>(tile.codes[row][step][member()]);
        MLA_UNROLL
        for (int i = 0; i < kQuadValues; ++i)
          quads[step].at[i] = fmaf(factor, other.at[i], quads[step].at[i]);
      }
    }
  }

  // Calls use(column, value) for this thread's columns.
  template <class Use>
  MLA_DEVICE void for_each(int width, Use use) const {
    MLA_UNROLL
    for (int i = 0; i < kSteps * kQuadValues; ++i) {
      const int col = i / kQuadValues * kStepCols + member() * kQuadValues + i % kQuadValues;
      if (col < width) use(col, quads[i / kQuadValues].at[i % kQuadValues]);
    }
  }
};

struct SharedStorage {
  Tile<kMaxDqk> keys;   // or queries
  Tile<kMaxDv> values;  // or their d_out
};

// What both launches do with the rows of a block. A thread's pairs all have query row `row`.
template <class T>
class BlockRows {
 protected:
  using KeyRow = TeamRow<T, kMaxDqk>;
  using ValueRow = TeamRow<T, kMaxDv>;

  MLA_DEVICE BlockRows(const AttentionBackward& b, const Split& split, int row)
      : b_(b), p_(b.p), split_(split), row_(row), view_(split.view(b.p, row)) {}

  MLA_DEVICE static SharedStorage& smem() { return smem_as<SharedStorage>(); }
  MLA_DEVICE bool has_row(int row) const { return row < split_.block.rows; }
  MLA_DEVICE RowIndex locate(int row) const {
    return split_.block.locate(p_, min(row, split_.block.rows - 1));
  }
  MLA_DEVICE int kv_head() const { return p_.kv_repeats.quotient(split_.block.kv_head); }

  MLA_DEVICE GlobalRow query(int row) const {
    return {p_.q.row(locate(row)), has_row(row) ? p_.d_qk : 0};
  }
  MLA_DEVICE GlobalRow d_out(int row) const {
    return GlobalRow::of(b_.d_out, locate(row), has_row(row) ? p_.d_v : 0);
  }
  MLA_DEVICE GlobalRow key(KeySlot slot, KeySums::Part part) const {
    const RowIndex at{max(slot.page, 0), slot.token, kv_head()};
    const int width = !slot.present() ? 0 : part == KeySums::kKey ? p_.d_qk : p_.d_v;
    if (part == KeySums::kValue && !p_.has_cache()) return GlobalRow::of(p_.values, at, width);
    return {p_.sources[0].rows.row(at), width};
  }

  template <class Body>
  MLA_DEVICE void for_each_tile(Body body) const {
    MLA_NO_UNROLL
    for (int first = split_.runs[0].begin; first < split_.runs[0].end; first += kSide) {
      const KeyRun tile = split_.from(p_, split_.runs[0], first);
      if (!tile.empty()) body(tile);
    }
  }

  MLA_DEVICE KeySlot slot_of(const KeyRun& tile, int key) const {
    return p_.sources[0].locate(tile, tile.begin + key, p_.faults);
  }

  // Returns the bias of this thread's row and a key of the tile, or -infinity if the key is hidden.
  MLA_DEVICE float bias_of(const KeyRun& tile, int key, KeySlot slot) const {
    if (!has_row(row_) || !slot.present() || (view_.seen(tile.begin) >> key & 1U) == 0)
      return -kInfinity;
    return p_.bias.exists() ? split_.add_bias(p_, 0, row_, tile.begin + key) : 0;
  }

  MLA_DEVICE static float weight_of(float logit2, float max2) {
    return logit2 == -kInfinity ? 0.0F : fast_exp2(logit2 - max2);
  }

  const AttentionBackward& b_;
  const Problem& p_;
  const Split& split_;
  int row_;
  RowView view_;
};

// The first two sweeps.
template <class T>
class QueryGradients : BlockRows<T> {
  using Base = BlockRows<T>;
  using Base::b_;
  using Base::p_;
  using Base::smem;

 public:
  MLA_DEVICE QueryGradients(const AttentionBackward& b, const Split& split)
      : Base(b, split, team()) {
    q_.load(Base::query(team()), p_.d_qk);
    d_out_.load(Base::d_out(team()), p_.d_v);
  }

  MLA_DEVICE void run() {
    const RowIndex at = Base::locate(team());
    const float largest_q = q_.largest();
    const float largest_d_out = d_out_.largest();
    Softmax softmax;
    double weights = 0;  // this and the next are sums over this thread's keys
    double weighted_dp = 0;
    RowGradient row{};
    typename Base::KeyRow d_q;
    MLA_NO_UNROLL
    for (int sweep = 0; sweep < 2; ++sweep) {
      if (sweep == 1)
        row = b_.finish_row(at, softmax.max, team_sum(weights), team_sum(weighted_dp));
      Base::for_each_tile([&](const KeyRun& tile) MLA_INLINE_LAMBDA {
        load_keys(Base::slot_of(tile, team()));
        const KeySlot slot = Base::slot_of(tile, member());
        const float bias2 = Base::bias_of(tile, member(), slot);
        if (!any_lane(bias2 != -kInfinity)) return;
        const Logit logit(p_, q_.dot(smem().keys, p_.d_qk));
        const float logit2 = logit.with_bias(bias2);
        const float dp = d_out_.dot(smem().values, p_.d_v);
        const float factor = softmax.raise_max(
            reduce(logit2, 1, kSide, [](float x, float y) { return fmaxf(x, y); }));
        const float weight = Base::weight_of(logit2, softmax.max);
        if (sweep == 0) {
          weights = weights * factor + weight;
          weighted_dp = weighted_dp * factor + double{weight} * (weight == 0 ? 0.0F : dp);
          return;
        }
        const float d_score = row.d_score(weight, dp, logit.slope());
        d_q.add(smem().keys, p_.d_qk, d_score);
        raise_bound(slot, KeySums::kKey, d_score, largest_q);
        raise_bound(slot, KeySums::kValue, row.output_weight(weight), largest_d_out);
      });
    }
    if (!Base::has_row(team())) return;
    if (member() == 0) b_.row(at) = row;
    auto* to = reinterpret_cast<uint16_t*>(b_.d_q.row(at));
    d_q.for_each(p_.d_qk,
                 [&](int col, float value) MLA_INLINE_LAMBDA { to[col] = T::encode(value); });
  }

 private:
  MLA_DEVICE void load_keys(KeySlot slot) const {
    __syncthreads();
    smem().keys.load(Base::key(slot, KeySums::kKey), p_.d_qk);
    smem().values.load(Base::key(slot, KeySums::kValue), p_.d_v);
    __syncthreads();
  }

  // This thread's key will get `factor` times a row whose largest magnitude is `largest`.
  MLA_DEVICE void raise_bound(KeySlot slot, KeySums::Part part, float factor, float largest) const {
    const uint32_t own = factor == 0 ? 0 : magnitude_bits(factor * largest);
    const uint32_t bound = reduce(own, kSide, kWaveLanes, larger_bits);
    if (lane_index() < kSide && bound != 0)
      atomicMax(b_.sums.bound(b_.sums.row_of(slot, Base::kv_head()), part), bound);
  }

  typename Base::KeyRow q_;
  typename Base::ValueRow d_out_;
};

// The third sweep.
template <class T>
class KeyGradients : BlockRows<T> {
  using Base = BlockRows<T>;
  using Base::b_;
  using Base::p_;
  using Base::smem;

 public:
  MLA_DEVICE KeyGradients(const AttentionBackward& b, const Split& split)
      : Base(b, split, member()) {}

  MLA_DEVICE void run() const {
    __syncthreads();
    smem().keys.load(Base::query(team()), p_.d_qk);
    smem().values.load(Base::d_out(team()), p_.d_v);
    __syncthreads();
    const RowGradient row = b_.row(Base::locate(member()));
    Base::for_each_tile([&](const KeyRun& tile) MLA_INLINE_LAMBDA {
      const KeySlot slot = Base::slot_of(tile, team());
      const float bias2 = row.sees_keys() ? Base::bias_of(tile, team(), slot) : -kInfinity;
      if (!any_lane(bias2 != -kInfinity)) return;
      const Logit logit(p_, dot(smem().keys, Base::key(slot, KeySums::kKey), p_.d_qk));
      const float dp = dot(smem().values, Base::key(slot, KeySums::kValue), p_.d_v);
      const float weight = Base::weight_of(logit.with_bias(bias2), row.max2);
      add(slot, KeySums::kKey, smem().keys, p_.d_qk, row.d_score(weight, dp, logit.slope()));
      add(slot, KeySums::kValue, smem().values, p_.d_v, row.output_weight(weight));
    });
  }

 private:
  template <int kCols>
  MLA_DEVICE static float dot(const Tile<kCols>& tile, const GlobalRow& key, int width) {
    TeamRow<T, kCols> own;
    own.load(key, width);
    return own.dot(tile, width);
  }

  // Adds the block's rows, each times its factor, to the sums of this team's key.
  template <int kCols>
  MLA_DEVICE void add(KeySlot slot, KeySums::Part part, const Tile<kCols>& tile, int width,
                      float factor) const {
    TeamRow<T, kCols> gradient;
    gradient.add(tile, width, factor);
    if (!slot.present()) return;
    const int64_t row = b_.sums.row_of(slot, Base::kv_head());
    const FixedPoint fixed(*b_.sums.bound(row, part));
    // NOLINTNEXTLINE(google-runtime-int): the type that the runtimes' atomics take
    auto* sums = reinterpret_cast<unsigned long long*>(b_.sums.sums(row, part));
    gradient.for_each(fixed.is_finite() ? width : 0, [&](int col, float term) MLA_INLINE_LAMBDA {
      if (term != 0) atomicAdd(sums + col, fixed.encode(term));
    });
  }
};

template <class Sweeps>
__global__ __launch_bounds__(kThreads) void gradients_kernel(
    const MLA_GRID_CONSTANT AttentionBackward b, const int tasks) {
  wait_for_prior_kernel();
  if (spread_index() >= tasks) return;
  b.for_each_block(spread_index(), kSide, [&](const Split& split) MLA_INLINE_LAMBDA {
    Sweeps(unhoisted_first_parameter(b), split).run();
  });
}

struct Launches {
  void (*queries)(AttentionBackward, int);
  void (*keys)(AttentionBackward, int);
};

Launches launches_for([[maybe_unused]] Format format) {
#if MLA_FP16
  if (format == Format::kFp16)
    return {gradients_kernel<QueryGradients<Fp16>>, gradients_kernel<KeyGradients<Fp16>>};
#endif
  return {gradients_kernel<QueryGradients<Bf16>>, gradients_kernel<KeyGradients<Bf16>>};
}

std::string load_backward(Device& device) {
  std::string reason =
      load_item_steps<ClearRows, ClearSums, StoreKeyGradients, SumSinkGradients>(device);
  for (const Format format : {Format::kBf16, Format::kFp16}) {
    for (const auto kernel : {launches_for(format).queries, launches_for(format).keys}) {
      if (reason.empty()) reason = gpu::load(device, kernel, sizeof(SharedStorage));
    }
  }
  return reason;
}

void run_backward(const AttentionBackward& call, Device& device, void* stream) {
  const Launches own = launches_for(call.p.format);
  const auto sweep = [&](const AttentionBackward& b) {
    const int tasks = b.tasks(kSide);
    for (const auto kernel : {own.queries, own.keys})
      gpu::launch(device, stream, {gpu::spread(tasks), kThreads, sizeof(SharedStorage)}, kernel, b,
                  tasks);
  };
  differentiate_attention(call, sweep, ForEachItem{device, stream});
}

}  // namespace

Kernel backward_kernel() {
  return {"hip_backward", "attention's gradients: float32 FMAs", gpu::kPlatform, load_backward,
          Steps<AttentionBackward>{kPortableBackward, run_backward}};
}

}  // namespace mla::gpu::hip
