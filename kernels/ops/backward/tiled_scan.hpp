// The scan's backward pass for 32 channels of one group and request, by one block of a GPU.
//
// The block first scans forwards, and saves its states before every run of eight steps. It then
// goes backwards through the runs, and recomputes each one's states in registers. A team of 32
// threads has every fourth state of all the channels. So d_b and d_c are sums over a team, which
// shuffles give, and d_u and d_delta are sums over the teams, which pass through smem.
//
// Besides, each thread moves four steps of one row of each array. Smem holds a chunk of 16 steps.
// One barrier follows the writing of its inputs, and the other that of the teams' parts.
#pragma once

#include "kernels/gpu/dependent_launch.hpp"
#include "kernels/gpu/team_sums.hpp"
#include "kernels/ops/backward/scan.hpp"
#include "kernels/ops/scan/quads.hpp"

namespace mla::gpu {

// kIsPlain says that every row is aligned, every request is whole chunks, and every block has all
// the channels and states that it has room for.
template <bool kHasGate, bool kIsPlain = false>
class TiledScanBackward {
  static constexpr int kChannels = kTiledScanChannels;
  static constexpr int kQuads = kScanChunkSteps / kQuadValues;
  static constexpr int kTeams = kQuads;  // so that a thread also moves one quad of a channel
  static constexpr int kOwnStates = kTiledScanStates / kTeams;
  static constexpr int kRunSteps = 8;
  static constexpr int kRuns = kScanChunkSteps / kRunSteps;

  using Run = Vector<float, kRunSteps>;
  using Row = Quad[kQuads + 1];  // the padding keeps neighbouring rows in different banks

  // What the teams sum for each step of a channel: the gradient of dt * u, that of dt through the
  // decay alone, and for d_z, the output before its gate.
  enum Part : int { kInputPart, kTimePart, kOutputPart };
  static constexpr int kParts = kHasGate ? 3 : 2;

  // The arrays of which a thread moves a row. It has one of either b or c. The first kInputs have
  // the call's format, and both sweeps read them.
  enum Moved : int { kU, kDelta, kBOrC, kDOut, kZ, kDU, kDDelta, kDZ, kArrays };
  static constexpr int kInputs = kDOut;

 public:
  static constexpr int kThreads = kTeams * kChannels;
  static constexpr int kChunkSums = 2 * kScanChunkSteps;

  struct SharedStorage {
    Row dt[kChannels];
    Row input[kChannels];  // dt * u
    Row dy[kChannels];
    Row b_and_c[2 * kTiledScanStates];
    Row parts[kParts][kThreads];
    char* rows[kArrays][kChannels];
    float biases[kChannels];
    float skips[kChannels];
    // What a thread would otherwise keep in registers, for itself alone.
    Quad u[kThreads];
    Quad delta[kThreads];
    Quad d_gate[kHasGate ? kThreads : 1];  // the factor from the output before its gate to d_z
    double totals[kOwnStates + 2]
                 [kThreads];  // its part of d_a for each state, d_d and d_delta_bias
    float before[kRuns][kOwnStates][kThreads];  // the states before each run
  };

  // Returns the index of a sum of d_b or of d_c among the kChunkSums that a block leaves for a
  // state and a chunk.
  MLA_INLINE static int place_of(bool is_c, int step) {
    return (step / kRunSteps * 2 + (is_c ? 1 : 0)) * kRunSteps + step % kRunSteps;
  }

  // `block` counts through all the groups. With `aligned`, every row of every array starts on a
  // multiple of four of its values.
  MLA_DEVICE TiledScanBackward(const ScanBackward& b, int request, int block, bool aligned)
      : b_(b),
        s_(b.s),
        own_(b.s.request(request)),
        request_(request),
        group_(block / b.group_blocks()),
        aligned_(kIsPlain || (aligned && own_.first % kQuadValues == 0)) {
    own_.outer = uniform(own_.outer);
    own_.first = uniform(own_.first);
    own_.steps = uniform(own_.steps);
    const int skipped = block % b.group_blocks() * kChannels;
    first_channel_ = group_ * s_.group_channels.value() + skipped;
    channels_ = min(s_.group_channels.value() - skipped, int{kChannels});
    const int64_t slot = b.first_slot(request, own_);
    checkpoints_ = reinterpret_cast<Vector<float, kRuns>*>(b.checkpoints) +
                   (slot * s_.states + state(0)) * s_.channels + channel();
    slot_sums_ = int64_t{b.blocks()} * s_.states * kChunkSums;
    block_sums_ = b.block_sums + slot * slot_sums_ +
                  (int64_t{block} * s_.states + state(0)) * kChunkSums + member();
  }

  MLA_DEVICE void run() {
    MLA_UNROLL
    for (int i = 0; i < kOwnStates; ++i) {
      rates_[i] = has_state(i) ? s_.rate_log2(channel(), state(i)) : 0.0F;
      carried_[i] = has_state(i) ? own_.initial.read(s_.state_index(channel(), state(i))) : 0.0F;
    }
    locate_rows();
    save_states();
    MLA_UNROLL
    for (int i = 0; i < kOwnStates + 2; ++i) total(i) = 0;
    const int64_t first_state = int64_t{request_} * s_.channels * s_.states;
    MLA_UNROLL
    for (int i = 0; i < kOwnStates; ++i) {
      const bool is_given = has_state(i) && b_.d_final_state != nullptr;
      carried_[i] =
          is_given ? b_.d_final_state[first_state + s_.state_index(channel(), state(i))] : 0.0F;
    }
    MLA_NO_UNROLL
    for (int chunk = ScanBackward::chunks(own_.steps) - 1; chunk >= 0; --chunk)
      differentiate(chunk);

    MLA_UNROLL
    for (int i = 0; i < kOwnStates; ++i) {
      if (!has_state(i)) continue;
      sums_of(channel())[state(i)] = static_cast<float>(total(i));
      if (b_.d_initial_state != nullptr)
        b_.d_initial_state[first_state + s_.state_index(channel(), state(i))] =
            own_.initial.data != nullptr ? carried_[i] : 0.0F;
    }
    MLA_UNROLL
    for (int i = 0; i < 2; ++i) {
      const float sum = sum_over_lanes<kQuads>(static_cast<float>(total(kOwnStates + i)));
      if (moved_quad() == 0 && has_moved_row()) sums_of(moved_channel())[s_.states + i] = sum;
    }
  }

 private:
  MLA_DEVICE static SharedStorage& smem() { return smem_as<SharedStorage>(); }
  MLA_DEVICE static double& total(int index) { return smem().totals[index][thread_index()]; }
  MLA_DEVICE static int member() { return thread_index() % kChannels; }
  MLA_DEVICE static int state(int index) { return index * kTeams + thread_index() / kChannels; }
  MLA_DEVICE int states() const { return kIsPlain ? kTiledScanStates : s_.states; }
  MLA_DEVICE int channel() const { return first_channel_ + member(); }
  MLA_DEVICE bool has_state(int index) const {
    return kIsPlain || (member() < channels_ && state(index) < s_.states);
  }

  MLA_DEVICE static int moved_row() { return thread_index() / kQuads; }
  MLA_DEVICE bool has_moved_row() const { return kIsPlain || moved_row() < channels_; }
  MLA_DEVICE static int moved_quad() { return thread_index() % kQuads; }
  MLA_DEVICE int moved_channel() const { return first_channel_ + min(moved_row(), channels_ - 1); }
  MLA_DEVICE static int moved_step(int chunk) {
    return chunk * kScanChunkSteps + moved_quad() * kQuadValues;
  }

  MLA_DEVICE int steps_left(int chunk) const {
    return kIsPlain ? kQuadValues : own_.steps - moved_step(chunk);
  }

  MLA_DEVICE float* sums_of(int channel) const {
    return b_.request_sums + (int64_t{request_} * s_.channels + channel) * (s_.states + 2);
  }

  // A chunk's checkpoints hold the states before each of its two runs, channel by channel.
  MLA_DEVICE Vector<float, kRuns>& checkpoint(int chunk, int index) const {
    static_assert(sizeof(Checkpoint) == kRuns * sizeof(float), "they have the same room");
    return checkpoints_[(int64_t{chunk} * s_.states + index * kTeams) * s_.channels];
  }

  MLA_DEVICE void locate_rows() const {
    const int own = moved_channel();
    const int state = min(moved_row() % kTiledScanStates, s_.states - 1);
    const auto put = [&](Moved array, char* row) { smem().rows[array][moved_row()] = row; };
    if (moved_quad() == 0) {
      put(kU, own_.at(s_.u, s_.code, 0, own));
      put(kDelta, own_.at(s_.delta, s_.code, 0, own));
      put(kBOrC, moved_row() < kTiledScanStates ? own_.at(s_.b, s_.code, group_, state)
                                                : own_.at(s_.c, s_.code, group_, state));
      put(kDOut, own_.at(b_.d_out, s_.out_code, 0, own));
      if (kHasGate) put(kZ, own_.at(s_.z, s_.code, 0, own));
      put(kDU, own_.at(b_.d_u, s_.code, 0, own));
      put(kDDelta, own_.at(b_.d_delta, s_.code, 0, own));
      if (b_.d_z.data != nullptr) put(kDZ, own_.at(b_.d_z, s_.code, 0, own));
      smem().biases[moved_row()] = s_.bias(own);
      smem().skips[moved_row()] = s_.skip(own);
    }
    __syncthreads();
  }

  MLA_DEVICE static char* row_of(int array) { return smem().rows[array][moved_row()]; }

  // Starts loading this thread's quads of kCount arrays from the `first`.
  template <int kCount>
  MLA_DEVICE void fetch(int chunk, Moved first, Code code, Chunk (&codes)[kCount]) const {
    const char* rows[kCount];
    MLA_UNROLL
    for (int i = 0; i < kCount; ++i) rows[i] = row_of(first + i);
    load_quads(codes, rows, moved_step(chunk), steps_left(chunk), code, aligned_,
               [&](int i) MLA_INLINE_LAMBDA {
                 const Scan& s = unhoisted_first_parameter(b_).s;
                 if (first + i == kU) return s.u.step_stride;
                 if (first + i == kDelta) return s.delta.step_stride;
                 if (first + i == kBOrC)
                   return moved_row() < kTiledScanStates ? s.b.step_stride : s.c.step_stride;
                 return first == kZ ? s.z.step_stride : b_.d_out.step_stride;
               });
  }

  MLA_DEVICE static Quad decoded(const Chunk (&codes)[1], Code code) {
    Quad values[1];
    decode_quads(values, codes, code);
    return values[0];
  }

  // The backward sweep has no registers to load a chunk ahead into.
  MLA_DEVICE void prefetch(int chunk) const {
    if (chunk < 0 || !aligned_) return;
    const int array = moved_quad();
    prefetch_to_l2(row_of(array) + int64_t{chunk} * kScanChunkSteps *
                                       bits_of(array == kDOut ? s_.out_code : s_.code) / 8);
    MLA_UNROLL
    for (int index = 0; index < kOwnStates; ++index) {
      if (has_state(index)) prefetch_to_l2(&checkpoint(chunk, index));
    }
  }

  MLA_DEVICE void write(Moved array, int chunk, const Quad& values) const {
    if (has_moved_row())
      store_quad(row_of(array), moved_step(chunk), 1, steps_left(chunk), s_.code, aligned_, values);
  }

  // Whether a value that this thread moves is that of a step and a channel. Any other is staged as
  // 0, which changes no state and no sum.
  MLA_DEVICE bool exists(int chunk, int i) const {
    return has_moved_row() && i < steps_left(chunk);
  }

  MLA_DEVICE void stage(int chunk, const Chunk (&codes)[kInputs], Quad (&values)[kInputs]) const {
    decode_quads(values, codes, s_.code);
    Quad dt = s_.time_steps(values[kDelta], smem().biases[moved_row()]);
    Quad input;
    MLA_UNROLL
    for (int i = 0; i < kQuadValues; ++i) {
      dt.at[i] = exists(chunk, i) ? dt.at[i] : 0.0F;
      input.at[i] = exists(chunk, i) ? dt.at[i] * values[kU].at[i] : 0.0F;
      if (moved_row() % kTiledScanStates >= states()) values[kBOrC].at[i] = 0;
    }
    smem().dt[moved_row()][moved_quad()] = dt;
    smem().input[moved_row()][moved_quad()] = input;
    smem().b_and_c[moved_row()][moved_quad()] = values[kBOrC];
  }

  MLA_DEVICE static Run run_of(const Row& row, int run) {
    return reinterpret_cast<const Run*>(row)[run];
  }

  MLA_DEVICE void save_states() {
    Chunk codes[kInputs];
    const int chunks = ScanBackward::chunks(own_.steps);
    if (chunks == 0) return;
    fetch(0, kU, s_.code, codes);
    MLA_NO_UNROLL
    for (int chunk = 0; chunk < chunks; ++chunk) {
      Quad values[kInputs];
      stage(chunk, codes, values);
      __syncthreads();
      fetch(min(chunk + 1, chunks - 1), kU, s_.code, codes);
      const Run dt[kRuns] = {run_of(smem().dt[member()], 0), run_of(smem().dt[member()], 1)};
      const Run input[kRuns] = {run_of(smem().input[member()], 0),
                                run_of(smem().input[member()], 1)};
      MLA_UNROLL
      for (int index = 0; index < kOwnStates; ++index) {
        if (index * kTeams >= states()) break;
        Vector<float, kRuns> before;
        MLA_UNROLL
        for (int run = 0; run < kRuns; ++run) {
          const Run b = run_of(smem().b_and_c[state(index)], run);
          before.at[run] = carried_[index];
          MLA_UNROLL
          for (int i = 0; i < kRunSteps; ++i)
            carried_[index] = fmaf(fast_exp2(dt[run].at[i] * rates_[index]), carried_[index],
                                   input[run].at[i] * b.at[i]);
        }
        if (has_state(index)) checkpoint(chunk, index) = before;
      }
      __syncthreads();
    }
  }

  MLA_DEVICE void differentiate(int chunk) {
    Chunk codes[kInputs];
    Chunk d_out[1];
    Chunk gates[1];
    fetch(chunk, kU, s_.code, codes);
    fetch(chunk, kDOut, s_.out_code, d_out);
    if constexpr (kHasGate) fetch(chunk, kZ, s_.code, gates);
    prefetch(chunk - 1);
    MLA_UNROLL
    for (int index = 0; index < kOwnStates; ++index) {
      const auto before = has_state(index) ? checkpoint(chunk, index) : Vector<float, kRuns>{};
      MLA_UNROLL
      for (int run = 0; run < kRuns; ++run)
        smem().before[run][index][thread_index()] = before.at[run];
    }
    Quad dy = decoded(d_out, s_.out_code);
    if constexpr (kHasGate) {
      const Quad z = decoded(gates, s_.code);
      Quad d_gate;
      MLA_UNROLL
      for (int i = 0; i < kQuadValues; ++i) {
        d_gate.at[i] = dy.at[i] * sigmoid(z.at[i]) * fmaf(z.at[i], sigmoid(-z.at[i]), 1.0F);
        dy.at[i] *= z.at[i] * sigmoid(z.at[i]);
      }
      smem().d_gate[thread_index()] = d_gate;
    }
    Quad values[kInputs];
    stage(chunk, codes, values);
    MLA_UNROLL
    for (int i = 0; i < kQuadValues; ++i) dy.at[i] = exists(chunk, i) ? dy.at[i] : 0.0F;
    smem().dy[moved_row()][moved_quad()] = dy;
    smem().u[thread_index()] = values[kU];
    smem().delta[thread_index()] = values[kDelta];
    __syncthreads();
    float d_a[kOwnStates] = {};
    MLA_NO_UNROLL
    for (int run = kRuns - 1; run >= 0; --run) differentiate_run(chunk, run, d_a);
    MLA_UNROLL
    for (int index = 0; index < kOwnStates; ++index) total(index) += d_a[index];
    __syncthreads();
    store_channels(chunk);
  }

  MLA_DEVICE void differentiate_run(int chunk, int run, float (&d_a)[kOwnStates]) {
    const Run dt = run_of(smem().dt[member()], run);
    const Run input = run_of(smem().input[member()], run);
    const Run dy = run_of(smem().dy[member()], run);
    float* block_sums = block_sums_ + chunk * slot_sums_ + place_of(false, run * kRunSteps);
    Run parts[kParts] = {};
    MLA_UNROLL
    for (int index = 0; index < kOwnStates; ++index) {
      if (index * kTeams >= states()) break;
      const Run b = run_of(smem().b_and_c[state(index)], run);
      const Run c = run_of(smem().b_and_c[kTiledScanStates + state(index)], run);
      Run decay;
      Run decayed;                // the decay times the state of the step before
      float sums[2 * kRunSteps];  // this channel's terms of d_b, and then of d_c
      float h = smem().before[run][index][thread_index()];
      MLA_UNROLL
      for (int i = 0; i < kRunSteps; ++i) {
        decay.at[i] = fast_exp2(dt.at[i] * rates_[index]);
        decayed.at[i] = decay.at[i] * h;
        h = fmaf(input.at[i], b.at[i], decayed.at[i]);
        sums[kRunSteps + i] = h * dy.at[i];
        if constexpr (kHasGate)
          parts[kOutputPart].at[i] = fmaf(h, c.at[i], parts[kOutputPart].at[i]);
      }
      MLA_UNROLL
      for (int i = kRunSteps - 1; i >= 0; --i) {
        const float g = fmaf(c.at[i], dy.at[i], carried_[index]);
        const float d_exponent = g * decayed.at[i];
        carried_[index] = decay.at[i] * g;
        sums[i] = g * input.at[i];
        parts[kInputPart].at[i] = fmaf(g, b.at[i], parts[kInputPart].at[i]);
        parts[kTimePart].at[i] = fmaf(d_exponent, rates_[index], parts[kTimePart].at[i]);
        d_a[index] = fmaf(d_exponent, dt.at[i], d_a[index]);
      }
      float sum = sum_transposed(sums);
      sum += shuffle_xor(sum, 2 * kRunSteps);
      if (member() < 2 * kRunSteps && (kIsPlain || state(index) < s_.states))
        block_sums[index * kTeams * kChunkSums] = sum;
      keep_order();
    }
    MLA_UNROLL
    for (int part = 0; part < kParts; ++part)
      reinterpret_cast<Run*>(smem().parts[part][thread_index()])[run] = parts[part];
  }

  MLA_DEVICE void store_channels(int chunk) {
    const Quad u = smem().u[thread_index()];
    const Quad delta = smem().delta[thread_index()];
    Quad d_z = kHasGate ? smem().d_gate[thread_index()] : Quad{};
    Quad parts[kParts] = {};
    MLA_UNROLL
    for (int i = 0; i < kParts * kTeams; ++i) {
      const Quad part =
          smem().parts[i / kTeams][i % kTeams * kChannels + moved_row()][moved_quad()];
      MLA_UNROLL
      for (int j = 0; j < kQuadValues; ++j) parts[i / kTeams].at[j] += part.at[j];
    }
    const Quad dt = smem().dt[moved_row()][moved_quad()];
    const Quad dy = smem().dy[moved_row()][moved_quad()];
    const float skip = smem().skips[moved_row()];
    const float bias = smem().biases[moved_row()];
    Quad d_u;
    Quad d_delta;
    float d_skip = 0;
    float d_bias = 0;
    MLA_UNROLL
    for (int i = 0; i < kQuadValues; ++i) {
      d_u.at[i] = fmaf(parts[kInputPart].at[i], dt.at[i], skip * dy.at[i]);
      d_delta.at[i] = fmaf(parts[kInputPart].at[i], u.at[i], parts[kTimePart].at[i] * kLn2);
      if (s_.has_softplus) d_delta.at[i] *= sigmoid(delta.at[i] + bias);
      d_skip = fmaf(dy.at[i], u.at[i], d_skip);
      d_bias += exists(chunk, i) ? d_delta.at[i] : 0.0F;
      if constexpr (kHasGate) d_z.at[i] *= fmaf(skip, u.at[i], parts[kOutputPart].at[i]);
    }
    total(kOwnStates) += d_skip;
    total(kOwnStates + 1) += d_bias;
    write(kDU, chunk, d_u);
    write(kDDelta, chunk, d_delta);
    if (kHasGate && b_.d_z.data != nullptr) write(kDZ, chunk, d_z);
  }

  const ScanBackward& b_;
  const Scan& s_;
  ScanSequence own_;
  int request_;
  int group_;
  bool aligned_;
  int first_channel_;
  int channels_;
  // These two are this thread's places for its first state, in the request's first chunk.
  Vector<float, kRuns>* checkpoints_;
  float* block_sums_;
  int64_t slot_sums_;  // the block sums of a chunk
  float rates_[kOwnStates];
  float carried_[kOwnStates];  // a state on the way forwards, and its gradient on the way back
};

}  // namespace mla::gpu
