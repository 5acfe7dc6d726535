// The steps of the scan's backward pass, for ForEachItem, in their order. Each sum belongs to one
// item, which adds its terms in a fixed order.
#pragma once

#include "kernels/ops/backward/scan.hpp"

namespace mla {

struct ClearOwners {
  ScanBackward b;

  int64_t count() const { return b.slots(); }
  MLA_INLINE void operator()(int64_t slot) const { b.owners[slot] = -1; }
};

struct ClaimSlots {
  ScanBackward b;

  int64_t count() const { return b.s.batch; }

  MLA_INLINE void operator()(int64_t index) const {
    const auto request = static_cast<int>(index);
    const ScanSequence own = b.s.request(request);
    for (int chunk = 0; chunk < ScanBackward::chunks(own.steps); ++chunk)
      b.owners[b.first_slot(request, own) + chunk] = request;
  }
};

// An item is a chunk of a channel.
struct FindTimeSteps {
  ScanBackward b;

  int64_t count() const { return b.slots() * b.s.channels; }

  MLA_INLINE void operator()(int64_t index) const {
    const auto [slot, channel] = Cell(index, b.s.channels);
    const ScanChunk chunk = b.chunk_in(slot);
    ChannelChunk& own = b.channels[index];
    MLA_NO_UNROLL
    for (int i = 0; i < kScanChunkSteps; ++i) {
      own.dt.at[i] = own.dy.at[i] = 0;
      if (i >= chunk.steps) continue;
      const int step = chunk.first + i;
      own.dt.at[i] = b.s.time_step(chunk.sequence, channel, step);
      own.dy.at[i] = chunk.sequence.read(b.d_out, b.s.out_code, 0, channel, step) *
                     b.s.gate(chunk.sequence, channel, step);
    }
  }
};

// An item takes one state of a request's channel forwards through all its steps, and then back.
struct SaveCheckpoints {
  ScanBackward b;

  int64_t count() const { return int64_t{b.s.batch} * b.s.channels * b.s.states; }

  MLA_INLINE void operator()(int64_t index) const {
    const Scan& s = b.s;
    const auto [row, state] = Cell(index, s.states);
    const auto [request, channel] = Cell(row, s.channels);
    const ScanSequence own = s.request(static_cast<int>(request));
    const int64_t first_slot = b.first_slot(static_cast<int>(request), own);
    const int group = s.group_channels.quotient(channel);
    const float rate = s.rate_log2(channel, state);

    float h = own.initial.read(s.state_index(channel, state));
    for (int step = 0; step < own.steps; ++step) {
      const int64_t slot = first_slot + step / kScanChunkSteps;
      if (step % kScanChunkSteps == 0) b.checkpoint(slot, channel, state).before = h;
      const float dt = b.channel_chunk(slot, channel).dt.at[step % kScanChunkSteps];
      h = fmaf(dt * own.read(s.u, s.code, 0, channel, step),
               own.read(s.b, s.code, group, state, step), fast_exp2(dt * rate) * h);
    }
    float carried = b.d_final_state != nullptr ? b.d_final_state[index] : 0.0F;
    for (int step = own.steps - 1; step >= 0; --step) {
      const int64_t slot = first_slot + step / kScanChunkSteps;
      const int i = step % kScanChunkSteps;
      if (i == kScanChunkSteps - 1 || step == own.steps - 1)
        b.checkpoint(slot, channel, state).after = carried;
      const ChannelChunk& chunk = b.channel_chunk(slot, channel);
      carried = fast_exp2(chunk.dt.at[i] * rate) *
                fmaf(own.read(s.c, s.code, group, state, step), chunk.dy.at[i], carried);
    }
    if (b.d_initial_state != nullptr)
      b.d_initial_state[index] = own.initial.data != nullptr ? carried : 0.0F;
  }
};

// d_b and d_c. An item is a chunk of one state, and sums over the channels of its group.
struct SumOverChannels {
  ScanBackward b;

  int64_t count() const { return b.slots() * b.s.groups() * b.s.states; }

  MLA_INLINE void operator()(int64_t index) const {
    const Scan& s = b.s;
    const auto [row, state] = Cell(index, s.states);
    const auto [slot, group] = Cell(row, s.groups());
    const ScanChunk chunk = b.chunk_in(slot);
    if (chunk.steps == 0) return;
    const ChunkSteps own_b = chunk.read(s.b, s.code, group, state);
    const ChunkSteps own_c = chunk.read(s.c, s.code, group, state);
    ChunkSteps d_b{};
    ChunkSteps d_c{};
    const int first = group * s.group_channels.value();
    MLA_NO_UNROLL
    for (int channel = first; channel < first + s.group_channels.value(); ++channel) {
      const ChannelChunk& own = b.channel_chunk(slot, channel);
      const ChunkSteps u = chunk.read(s.u, s.code, 0, channel);
      const StateHistory history(own, s.rate_log2(channel, state),
                                 b.checkpoint(slot, channel, state), u, own_b, own_c);
      MLA_UNROLL
      for (int i = 0; i < kScanChunkSteps; ++i) {
        d_b.at[i] = fmaf(history.g.at[i], own.dt.at[i] * u.at[i], d_b.at[i]);
        d_c.at[i] = fmaf(history.h.at[i], own.dy.at[i], d_c.at[i]);
      }
    }
    chunk.write(b.d_b, s.code, group, state, d_b);
    chunk.write(b.d_c, s.code, group, state, d_c);
  }
};

// d_z, from the output before its gate. An item is a chunk of one channel.
struct DifferentiateGate {
  ScanBackward b;

  int64_t count() const { return b.d_z.data != nullptr ? b.slots() * b.s.channels : 0; }

  MLA_INLINE void operator()(int64_t index) const {
    const Scan& s = b.s;
    const auto [slot, channel] = Cell(index, s.channels);
    const ScanChunk chunk = b.chunk_in(slot);
    const int group = s.group_channels.quotient(channel);
    const ChunkSteps u = chunk.read(s.u, s.code, 0, channel);
    ChunkSteps y{};
    MLA_NO_UNROLL
    for (int state = 0; state < s.states && chunk.steps > 0; ++state) {
      const ChunkSteps c = chunk.read(s.c, s.code, group, state);
      const StateHistory history(b.channels[index], s.rate_log2(channel, state),
                                 b.checkpoint(slot, channel, state), u,
                                 chunk.read(s.b, s.code, group, state), c);
      MLA_UNROLL
      for (int i = 0; i < kScanChunkSteps; ++i) y.at[i] = fmaf(history.h.at[i], c.at[i], y.at[i]);
    }
    const ChunkSteps z = chunk.read(s.z, s.code, 0, channel);
    const ChunkSteps d_out = chunk.read(b.d_out, s.out_code, 0, channel);
    MLA_UNROLL
    for (int i = 0; i < kScanChunkSteps; ++i) {
      const float slope = sigmoid(z.at[i]) * fmaf(z.at[i], sigmoid(-z.at[i]), 1.0F);
      y.at[i] = fmaf(s.skip(channel), u.at[i], y.at[i]) * d_out.at[i] * slope;
    }
    chunk.write(b.d_z, s.code, 0, channel, y);
  }
};

// d_u, and the parts of d_delta, d_a and d_d. An item is a chunk of one channel, and sums over
// its states.
struct SumOverStates {
  ScanBackward b;

  int64_t count() const { return b.slots() * b.s.channels; }

  MLA_INLINE void operator()(int64_t index) const {
    const Scan& s = b.s;
    const auto [slot, channel] = Cell(index, s.channels);
    const ScanChunk chunk = b.chunk_in(slot);
    if (chunk.steps == 0) return;
    const int group = s.group_channels.quotient(channel);
    ChannelChunk& own = b.channels[index];
    const ChunkSteps u = chunk.read(s.u, s.code, 0, channel);
    ChunkSteps d_input{};  // the gradient of dt * u
    ChunkSteps d_dt{};     // through the decay alone
    MLA_NO_UNROLL
    for (int state = 0; state < s.states; ++state) {
      const ChunkSteps own_b = chunk.read(s.b, s.code, group, state);
      const ChunkSteps own_c = chunk.read(s.c, s.code, group, state);
      Checkpoint& ends = b.checkpoint(slot, channel, state);
      const StateHistory history(own, s.rate_log2(channel, state), ends, u, own_b, own_c);
      const float a = s.a[s.state_index(channel, state)];
      float d_a = 0;
      MLA_UNROLL
      for (int i = 0; i < kScanChunkSteps; ++i) {
        const float d_exponent = history.g.at[i] * history.decayed.at[i];
        d_input.at[i] = fmaf(history.g.at[i], own_b.at[i], d_input.at[i]);
        d_dt.at[i] = fmaf(d_exponent, a, d_dt.at[i]);
        d_a = fmaf(d_exponent, own.dt.at[i], d_a);
      }
      ends.before = d_a;
    }

    ChunkSteps d_u;
    float d_skip = 0;
    MLA_UNROLL
    for (int i = 0; i < kScanChunkSteps; ++i) {
      d_u.at[i] = fmaf(d_input.at[i], own.dt.at[i], s.skip(channel) * own.dy.at[i]);
      d_skip = fmaf(own.dy.at[i], u.at[i], d_skip);
      own.dt.at[i] = i < chunk.steps ? fmaf(d_input.at[i], u.at[i], d_dt.at[i]) : 0.0F;
    }
    own.d_skip = d_skip;
    chunk.write(b.d_u, s.code, 0, channel, d_u);
  }
};

// d_delta. An item is a chunk of one of its rows, and sums over the channels that share that.
struct SumDeltas {
  ScanBackward b;

  MLA_INLINE int rows() const { return b.s.delta_channels.quotient(b.s.channels); }
  int64_t count() const { return b.slots() * rows(); }

  MLA_INLINE void operator()(int64_t index) const {
    const Scan& s = b.s;
    const auto [slot, row] = Cell(index, rows());
    const ScanChunk chunk = b.chunk_in(slot);
    if (chunk.steps == 0) return;
    const int first = row * s.delta_channels.value();
    const ChunkSteps delta = chunk.read(s.delta, s.code, 0, row);
    ChunkSteps sums{};
    for (int channel = first; channel < first + s.delta_channels.value(); ++channel) {
      MLA_UNROLL
      for (int i = 0; i < kScanChunkSteps; ++i)
        sums.at[i] += b.channel_chunk(slot, channel).dt.at[i];
    }
    float d_bias = 0;
    MLA_UNROLL
    for (int i = 0; i < kScanChunkSteps; ++i) {
      if (s.has_softplus) sums.at[i] *= sigmoid(delta.at[i] + s.bias(first));
      d_bias += sums.at[i];
    }
    b.channel_chunk(slot, first).d_bias = d_bias;
    chunk.write(b.d_delta, s.code, 0, row, sums);
  }
};

// An item sums one number over all chunks. A channel has one for each state's d_a, and then d_d and
// d_delta_bias.
struct SumOverChunks {
  ScanBackward b;

  int64_t count() const { return int64_t{b.s.channels} * (b.s.states + 2); }

  MLA_INLINE void operator()(int64_t index) const {
    const Scan& s = b.s;
    const Cell at(index, s.states + 2);
    const auto channel = static_cast<int>(at.row);
    if (at.col < s.states) {
      b.d_a[s.state_index(channel, at.col)] =
          sum([&](int64_t slot) { return b.checkpoint(slot, channel, at.col).before; });
    } else if (at.col == s.states) {
      if (b.d_d != nullptr)
        b.d_d[channel] = sum([&](int64_t slot) { return b.channel_chunk(slot, channel).d_skip; });
    } else if (b.d_delta_bias != nullptr && s.delta_channels.remainder(channel) == 0) {
      b.d_delta_bias[s.delta_channels.quotient(channel)] =
          sum([&](int64_t slot) { return b.channel_chunk(slot, channel).d_bias; });
    }
  }

 private:
  template <class Term>
  MLA_INLINE float sum(Term term) const {
    double total = 0;
    for (int64_t slot = 0; slot < b.slots(); ++slot) {
      if (b.owners[slot] >= 0) total += term(slot);
    }
    return static_cast<float>(total);
  }
};

template <template <class...> class List>
using ScanBackwardSteps =
    List<ClearOwners, ClaimSlots, FindTimeSteps, SaveCheckpoints, SumOverChannels,
         DifferentiateGate, SumOverStates, SumDeltas, SumOverChunks>;

}  // namespace mla
