// One validated mla_scan_backward, and the chunks of steps that it recomputes.
//
// With dy the gradient of a step's output before its gate, the gradient g of a state runs
// backwards:
//
//   g[t] = c[t] * dy[t] + exp(dt[t + 1] * a) * g[t + 1]
//
// One sequential pass saves h and g at the borders of chunks of 16 steps. Every chunk can then be
// recomputed by itself. scan_steps.hpp has the steps.
#pragma once

#include "kernels/ops/scan/scan.hpp"

namespace mla {

inline constexpr int kScanChunkSteps = 16;

// A block of the tiled GPU kernel has this many channels of a group, and room for this many states.
inline constexpr int kTiledScanChannels = 32;
inline constexpr int kTiledScanStates = 16;

// A number for each step of a chunk. Steps past a sequence's end have zeros, which change no state.
using ChunkSteps = Vector<float, kScanChunkSteps>;

// The chunk that has a slot of the workspace.
struct ScanChunk {
  ScanSequence sequence;
  int first = 0;  // step of the sequence
  int steps = 0;  // 0 if no chunk has the slot

  MLA_INLINE ChunkSteps read(const ScanArray& array, Code code, int group, int row) const {
    ChunkSteps values;
    MLA_UNROLL
    for (int i = 0; i < kScanChunkSteps; ++i)
      values.at[i] = i < steps ? sequence.read(array, code, group, row, first + i) : 0.0F;
    return values;
  }

  MLA_INLINE void write(const ScanArray& array, Code code, int group, int row,
                        const ChunkSteps& values) const {
    MLA_UNROLL
    for (int i = 0; i < kScanChunkSteps; ++i) {
      if (i < steps)
        write_plain(sequence.at(array, code, group, row, first + i), 0, code, values.at[i]);
    }
  }
};

// What the workspace has for each chunk of each channel.
struct ChannelChunk {
  ChunkSteps dt;  // and in the end, its gradient
  ChunkSteps dy;
  float d_skip;  // the chunk's part of d_d
  float d_bias;  // and in a delta's first channel, of d_delta_bias
};

// And for each of its states.
struct Checkpoint {
  float before;  // h before the chunk; and in the end, the chunk's part of d_a
  float after;   // what later steps add to g at the chunk's last
};

// One state of one channel through a chunk.
struct StateHistory {
  ChunkSteps decayed;  // exp(dt * a) times the h of the step before
  ChunkSteps h;
  ChunkSteps g;

  MLA_INLINE StateHistory(const ChannelChunk& channel, float rate_log2, Checkpoint ends,
                          const ChunkSteps& u, const ChunkSteps& b, const ChunkSteps& c) {
    ChunkSteps decay;
    MLA_UNROLL
    for (int i = 0; i < kScanChunkSteps; ++i) {
      decay.at[i] = fast_exp2(channel.dt.at[i] * rate_log2);
      decayed.at[i] = decay.at[i] * ends.before;
      ends.before = h.at[i] = fmaf(channel.dt.at[i] * u.at[i], b.at[i], decayed.at[i]);
    }
    MLA_UNROLL
    for (int i = kScanChunkSteps - 1; i >= 0; --i) {
      g.at[i] = fmaf(c.at[i], channel.dy.at[i], ends.after);
      ends.after = decay.at[i] * g.at[i];
    }
  }
};

struct ScanBackward {
  Scan s;
  ScanArray d_out;
  ScanArray d_u;
  ScanArray d_delta;
  ScanArray d_b;
  ScanArray d_c;
  float* d_a = nullptr;
  ScanArray d_z;  // every pointer from here to the workspace may be null
  float* d_d = nullptr;
  float* d_delta_bias = nullptr;
  const float* d_final_state = nullptr;
  float* d_initial_state = nullptr;

  int32_t* owners = nullptr;          // [slots], the request whose chunk it is, or -1
  ChannelChunk* channels = nullptr;   // [slots, channels]
  Checkpoint* checkpoints = nullptr;  // [slots, channels, states]

  // The tiled GPU kernel takes these two in place of `channels`: see tiled_scan.hpp.
  float* block_sums = nullptr;    // [slots, blocks, states, 2 * kScanChunkSteps]
  float* request_sums = nullptr;  // [batch, channels, states + 2]

  // Takes the workspace that a platform's kernel needs, by arrays.take(array, rows, cols).
  void place(auto& arrays, Platform platform) {
    arrays.take(owners, slots());
    if (platform != Platform::kCpu && suits_tiles()) {
      arrays.take(block_sums, slots(), int64_t{blocks()} * s.states * 2 * kScanChunkSteps);
      arrays.take(request_sums, int64_t{s.batch} * s.channels, s.states + 2);
    } else {
      arrays.take(channels, slots(), s.channels);
    }
    arrays.take(checkpoints, slots(), s.state_index(s.channels, 0));
  }

  // Whether a call's shape suits the tiled GPU kernel.
  bool suits_tiles() const {
    return s.states <= kTiledScanStates && s.delta_channels.value() == 1 &&
           s.group_channels.value() >= kTiledScanChannels / 2;
  }
  MLA_INLINE int group_blocks() const {
    return ceil_div(s.group_channels.value(), int{kTiledScanChannels});
  }
  MLA_INLINE int blocks() const { return s.groups() * group_blocks(); }

  MLA_INLINE static int chunks(int steps) { return ceil_div(steps, int{kScanChunkSteps}); }

  // A ragged request has at most one more chunk than its share of all the steps.
  MLA_INLINE int64_t slots() const {
    return s.offsets != nullptr ? s.steps / kScanChunkSteps + s.batch
                                : int64_t{s.batch} * chunks(s.steps);
  }
  MLA_INLINE int64_t first_slot(int request, const ScanSequence& own) const {
    return s.offsets != nullptr ? own.first / kScanChunkSteps + request
                                : int64_t{request} * chunks(s.steps);
  }

  MLA_INLINE ScanChunk chunk_in(int64_t slot) const {
    const int request = owners[slot];
    if (request < 0) return {};
    const ScanSequence own = s.request(request);
    const int first = static_cast<int>(slot - first_slot(request, own)) * kScanChunkSteps;
    return {own, first, min(own.steps - first, int{kScanChunkSteps})};
  }

  MLA_INLINE ChannelChunk& channel_chunk(int64_t slot, int channel) const {
    return channels[slot * s.channels + channel];
  }
  MLA_INLINE Checkpoint& checkpoint(int64_t slot, int channel, int state) const {
    return checkpoints[(slot * s.channels + channel) * s.states + state];
  }
};

namespace cpu {
Kernel scan_backward_kernel();
}

namespace gpu {
Kernel scan_backward_kernel();
}

}  // namespace mla
