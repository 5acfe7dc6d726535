// The portable backward pass of attention, which multiplies with float32 FMAs.
// kernels/ops/backward/attention.hpp has its three sweeps, and they take two launches.
//
// A block has 16 query rows, and takes tiles of 16 keys. Its threads form 16 teams of 16. A team
// has one row of one side, divided by columns, while smem holds all 16 rows of the other side. For
// d_q the team's row is a query with its d_out, and a barrier stands on each side of loading a tile
// of keys. For d_k and d_v it is a key with its value, and smem keeps the block's queries. Either
// way each thread ends up with one pair of a query and a key.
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

// This thread's first column in a step.
MLA_DEVICE int first_col(int step) { return step * kStepCols + member() * kQuadValues; }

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
  MLA_DEVICE GlobalRow(RowParts parts, int its_width)
      : start(parts.latent),
        rope_shift(parts.rope - parts.latent - parts.rope_col * kValueBytes),
        rope_col(parts.rope_col),
        width(its_width) {}

  MLA_DEVICE static GlobalRow of(const Tensor& tensor, RowIndex at, int width) {
    return {{tensor.row(at), tensor.row(at), width}, width};
  }

  const char* start;
  int64_t rope_shift;  // in bytes, from where the columns from rope_col on would follow to where
                       // they are
  int rope_col;
  int width;

  // Returns the four values that this thread has in a step. Those past the end are 0.
  MLA_DEVICE QuadCodes load(int step) const {
    QuadCodes codes{};
    const int first = first_col(step);
    MLA_UNROLL
    for (int i = 0; i < kQuadValues; ++i) {
      const int col = first + i;
      if (col < width)
        codes.at[i / 2] |= uint32_t{*reinterpret_cast<const uint16_t*>(
                               start + (col * kValueBytes + (col < rope_col ? 0 : rope_shift)))}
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

// Returns the largest magnitude in a team's row.
template <class T>
MLA_DEVICE float largest_in(const GlobalRow& row, int width) {
  uint32_t bits = 0;
  MLA_NO_UNROLL
  for (int step = 0; step * kStepCols < width; ++step) {
    const Quad values = decode_quad<T>(row.load(step));
    MLA_UNROLL
    for (const float value : values.at) bits = max(bits, magnitude_bits(value));
  }
  return bit_cast<float>(reduce(bits, 1, kSide, larger_bits));
}

// Sixteen rows in smem. `width` is that of the call, and the same for every row.
template <int kCols>
struct Tile {
  QuadCodes codes[kCols / kStepCols][kSide][kSide];

  // Each team loads one row.
  MLA_DEVICE void load(const GlobalRow& row, int width) {
    MLA_NO_UNROLL
    for (int step = 0; step * kStepCols < width; ++step)
      codes[step][team()][member()] = row.load(step);
  }

  // Returns the product of the team's row with row member() of the tile. The terms are added in an
  // order that depends only on their columns, so every sweep gets the same bits for a pair.
  template <class T>
  MLA_DEVICE float dot(const GlobalRow& team_row, int width) const {
    float sums[kSide] = {};
    MLA_NO_UNROLL
    for (int step = 0; step * kStepCols < width; ++step) {
      const Quad own = decode_quad<T>(team_row.load(step));
      MLA_UNROLL
      for (int row = 0; row < kSide; ++row) {
        const Quad other = decode_quad<T>(codes[step][row][member()]);
        MLA_UNROLL
        for (int i = 0; i < kQuadValues; ++i) sums[row] = fmaf(own.at[i], other.at[i], sums[row]);
      }
    }
    return sum_transposed(sums);
  }

  // Adds this thread's columns of a row, times `factor`. With 0 the row is left out, since it may
  // hold NaN.
  template <class T>
  MLA_DEVICE void add_to(Quad& sum, int step, int row, float factor) const {
    if (factor == 0) return;
    const Quad values = decode_quad<T>(codes[step][row][member()]);
    MLA_UNROLL
    for (int i = 0; i < kQuadValues; ++i) sum.at[i] = fmaf(factor, values.at[i], sum.at[i]);
  }
};

// Returns the value that a member of this thread's team gives.
MLA_DEVICE float of_member(int index, float own) { return shuffle_xor(own, index ^ member()); }

struct SharedStorage {
  Tile<kMaxDqk> keys;   // or queries
  Tile<kMaxDv> values;  // or their d_out
};

// What both launches do with the rows of a block. A thread's pairs all have query row `row`.
template <class T>
class BlockRows {
 protected:
  MLA_DEVICE BlockRows(const AttentionBackward& b, const Split& split, int row)
      : call_(b), split_(split), row_(row), view_(split.view(p(), row)) {}

  MLA_DEVICE const AttentionBackward& call() const { return unhoisted_first_parameter(call_); }
  MLA_DEVICE const Problem& p() const { return call().p; }
  MLA_DEVICE static SharedStorage& smem() { return smem_as<SharedStorage>(); }
  MLA_DEVICE bool has_row(int row) const { return row < split_.block.rows; }
  MLA_DEVICE RowIndex locate(int row) const {
    return split_.block.locate(p(), min(row, split_.block.rows - 1));
  }
  MLA_DEVICE int kv_head() const { return p().kv_repeats.quotient(split_.block.kv_head); }

  MLA_DEVICE GlobalRow query(int row) const {
    return {p().q.row(locate(row)), has_row(row) ? p().d_qk : 0};
  }
  MLA_DEVICE GlobalRow d_out(int row) const {
    return GlobalRow::of(call().d_out, locate(row), has_row(row) ? p().d_v : 0);
  }
  MLA_DEVICE GlobalRow key(KeySlot slot, KeySums::Part part) const {
    const RowIndex at{max(slot.page, 0), slot.token, kv_head()};
    const int width = !slot.present() ? 0 : part == KeySums::kKey ? p().d_qk : p().d_v;
    if (part == KeySums::kValue && !p().has_cache()) return GlobalRow::of(p().values, at, width);
    return {p().sources[0].rows.row(at), width};
  }

  template <class Body>
  MLA_DEVICE void for_each_tile(Body body) const {
    MLA_NO_UNROLL
    for (int first = split_.runs[0].begin; first < split_.runs[0].end; first += kSide) {
      const KeyRun tile = split_.from(p(), split_.runs[0], first);
      if (!tile.empty()) body(tile);
    }
  }

  MLA_DEVICE KeySlot slot_of(const KeyRun& tile, int key) const {
    return p().sources[0].locate(tile, tile.begin + key, p().faults);
  }

  // Returns the bias of this thread's row and a key of the tile, or -infinity if the key is hidden.
  MLA_DEVICE float bias_of(const KeyRun& tile, int key, KeySlot slot) const {
    if (!has_row(row_) || !slot.present() || (view_.seen(tile.begin) >> key & 1U) == 0)
      return -kInfinity;
    return p().bias.exists() ? split_.add_bias(p(), 0, row_, tile.begin + key) : 0;
  }

  MLA_DEVICE static float weight_of(float logit2, float max2) {
    return logit2 == -kInfinity ? 0.0F : fast_exp2(logit2 - max2);
  }

  const AttentionBackward& call_;
  const Split& split_;
  int row_;
  RowView view_;
};

// The first two sweeps.
template <class T>
class QueryGradients : BlockRows<T> {
  using Base = BlockRows<T>;
  using Base::call;
  using Base::p;
  using Base::smem;

 public:
  MLA_DEVICE QueryGradients(const AttentionBackward& b, const Split& split)
      : Base(b, split, team()) {}

  MLA_DEVICE void run() {
    const RowIndex at = Base::locate(team());
    const GlobalRow q = Base::query(team());
    const GlobalRow d_out = Base::d_out(team());
    const float largest_q = largest_in<T>(q, p().d_qk);
    const float largest_d_out = largest_in<T>(d_out, p().d_v);
    Softmax softmax;
    double weights = 0;  // this and the next are sums over this thread's keys
    double weighted_dp = 0;
    RowGradient row{};
    MLA_NO_UNROLL
    for (int sweep = 0; sweep < 2; ++sweep) {
      if (sweep == 1)
        row = call().finish_row(at, softmax.max, team_sum(weights), team_sum(weighted_dp));
      Base::for_each_tile([&](const KeyRun& tile) MLA_INLINE_LAMBDA {
        load_keys(Base::slot_of(tile, team()));
        const KeySlot slot = Base::slot_of(tile, member());
        const float bias2 = Base::bias_of(tile, member(), slot);
        if (!any_lane(bias2 != -kInfinity)) return;
        const Logit logit(p(), smem().keys.template dot<T>(q, p().d_qk));
        const float logit2 = logit.with_bias(bias2);
        const float dp = smem().values.template dot<T>(d_out, p().d_v);
        const float factor = softmax.raise_max(
            reduce(logit2, 1, kSide, [](float x, float y) { return fmaxf(x, y); }));
        const float weight = Base::weight_of(logit2, softmax.max);
        if (sweep == 0) {
          weights = weights * factor + weight;
          weighted_dp = weighted_dp * factor + double{weight} * (weight == 0 ? 0.0F : dp);
          return;
        }
        const float d_score = row.d_score(weight, dp, logit.slope());
        add_keys(d_score);
        raise_bound(slot, KeySums::kKey, d_score, largest_q);
        raise_bound(slot, KeySums::kValue, row.output_weight(weight), largest_d_out);
      });
    }
    if (!Base::has_row(team())) return;
    if (member() == 0) call().row(at) = row;
    auto* to = reinterpret_cast<uint16_t*>(call().d_q.row(at));
    MLA_UNROLL
    for (int i = 0; i < kSteps * kQuadValues; ++i) {
      // Hoisted, these comparisons would fill an AMD GPU's scalar registers.
      const int col = i / kQuadValues * kStepCols + unhoisted_thread_index() % kSide * kQuadValues +
                      i % kQuadValues;
      if (col < p().d_qk) to[col] = T::encode(d_q_[i / kQuadValues].at[i % kQuadValues]);
    }
  }

 private:
  static constexpr int kSteps = kMaxDqk / kStepCols;

  MLA_DEVICE void add_keys(float own_d_score) {
    MLA_NO_UNROLL
    for (int key = 0; key < kSide; ++key) {
      const float d_score = of_member(key, own_d_score);
      MLA_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        if (step * kStepCols < p().d_qk)
          smem().keys.template add_to<T>(d_q_[step], step, key, d_score);
      }
    }
  }

  MLA_DEVICE void load_keys(KeySlot slot) const {
    __syncthreads();
    smem().keys.load(Base::key(slot, KeySums::kKey), p().d_qk);
    smem().values.load(Base::key(slot, KeySums::kValue), p().d_v);
    __syncthreads();
  }

  // This thread's key will get `factor` times a row whose largest magnitude is `largest`.
  MLA_DEVICE void raise_bound(KeySlot slot, KeySums::Part part, float factor, float largest) const {
    const uint32_t own = factor == 0 ? 0 : magnitude_bits(factor * largest);
    const uint32_t bound = reduce(own, kSide, kWaveLanes, larger_bits);
    if (lane_index() < kSide && bound != 0)
      atomicMax(call().sums.bound(call().sums.row_of(slot, Base::kv_head()), part), bound);
  }

  Quad d_q_[kSteps] = {};
};

// The third sweep.
template <class T>
class KeyGradients : BlockRows<T> {
  using Base = BlockRows<T>;
  using Base::call;
  using Base::p;
  using Base::smem;

 public:
  MLA_DEVICE KeyGradients(const AttentionBackward& b, const Split& split)
      : Base(b, split, member()) {}

  MLA_DEVICE void run() const {
    __syncthreads();
    smem().keys.load(Base::query(team()), p().d_qk);
    smem().values.load(Base::d_out(team()), p().d_v);
    __syncthreads();
    const RowGradient row = call().row(Base::locate(member()));
    Base::for_each_tile([&](const KeyRun& tile) MLA_INLINE_LAMBDA {
      const KeySlot slot = Base::slot_of(tile, team());
      const float bias2 = row.sees_keys() ? Base::bias_of(tile, team(), slot) : -kInfinity;
      if (!any_lane(bias2 != -kInfinity)) return;
      const Logit logit(p(), smem().keys.template dot<T>(Base::key(slot, KeySums::kKey), p().d_qk));
      const float dp = smem().values.template dot<T>(Base::key(slot, KeySums::kValue), p().d_v);
      const float weight = Base::weight_of(logit.with_bias(bias2), row.max2);
      add(slot, KeySums::kKey, smem().keys, p().d_qk, row.d_score(weight, dp, logit.slope()));
      add(slot, KeySums::kValue, smem().values, p().d_v, row.output_weight(weight));
    });
  }

 private:
  // Adds the block's rows, each times its factor, to the sums of this team's key.
  template <int kCols>
  MLA_DEVICE void add(KeySlot slot, KeySums::Part part, const Tile<kCols>& tile, int width,
                      float factor) const {
    const int64_t row = call().sums.row_of({max(slot.page, 0), slot.token}, Base::kv_head());
    const FixedPoint fixed(slot.present() ? *call().sums.bound(row, part) : 0);
    // NOLINTNEXTLINE(google-runtime-int): the type that the runtimes' atomics take
    auto* sums = reinterpret_cast<unsigned long long*>(call().sums.sums(row, part));
    float factors[kSide];
    MLA_UNROLL
    for (int query = 0; query < kSide; ++query) factors[query] = of_member(query, factor);
    MLA_NO_UNROLL
    for (int step = 0; step * kStepCols < width && fixed.is_finite(); ++step) {
      Quad terms{};
      MLA_UNROLL
      for (int query = 0; query < kSide; ++query)
        tile.template add_to<T>(terms, step, query, factors[query]);
      MLA_UNROLL
      for (int i = 0; i < kQuadValues; ++i) {
        const int col = first_col(step) + i;
        if (terms.at[i] != 0 && col < width) atomicAdd(sums + col, fixed.encode(terms.at[i]));
      }
    }
  }
};

template <class Sweeps>
__global__ __launch_bounds__(kThreads) void gradients_kernel(
    const MLA_GRID_CONSTANT AttentionBackward b, const int tasks) {
  wait_for_prior_kernel();
  if (spread_index() >= tasks) return;
  MLA_NO_UNROLL
  for (auto task = b.task(spread_index(), kSide); !task.rows.empty();) {
    Split split;
    if (unhoisted_first_parameter(b).take_block(task, kSide, split)) Sweeps(b, split).run();
  }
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
