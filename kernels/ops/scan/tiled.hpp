// A block's scan of some channels of one group through all their steps, a tile at a time. Besides
// keeping their states, the threads move the tiles, four steps of a row each, and fetch one ahead.
//
// Smem holds a tile's dt, dt * u, b and c, and each lane's part of the output. One barrier
// follows the writing of the first four, and the other that of the parts.
#pragma once

#include "kernels/ops/scan/quads.hpp"
#include "kernels/ops/scan/states.hpp"

namespace mla::gpu {

template <class States>
class TiledScan {
 public:
  // The quads of steps in a row of a tile. Variants with more states have fewer, so that the
  // prefetched tile fits the registers.
  static constexpr int kQuads = States::kStates <= 32 ? 8 : States::kStates <= 128 ? 4 : 2;
  static constexpr int kTileSteps = kQuads * kQuadValues;

  // The padding keeps neighbouring rows in different banks.
  using Row = Quad[kQuads + 1];

  struct SharedStorage {
    Row dt[States::kChannels];
    Row input[States::kChannels];
    Row b[States::kStates];
    Row c[States::kStates];
    Row parts[kScanThreads];
  };

  MLA_DEVICE TiledScan(const Scan& s, ScanShare share) : s_(s), share_(share), states_(s, share) {
    MLA_UNROLL
    for (int i = 0; i < kChannelMoves; ++i) {
      const int channel = share.channel(moved_row(i));
      biases_[i] = s.bias(channel);
      skips_[i] = s.skip(channel);
      rows_[kU + i] = own().at(s.u, s.code, 0, channel);
      rows_[kDelta + i] = own().at(s.delta, s.code, 0, s.delta_channels.quotient(channel));
    }
    MLA_UNROLL
    for (int i = 0; i < kStateMoves; ++i) {
      const int state = min(moved_row(i), s.states - 1);
      rows_[kB + i] = own().at(s.b, s.code, share.group, state);
      rows_[kC + i] = own().at(s.c, s.code, share.group, state);
      if (moved_row(i) < States::kStates)
        smem().b[moved_row(i)][moved_quad()] = smem().c[moved_row(i)][moved_quad()] = Quad{};
    }
  }

  MLA_DEVICE void run() {
    fetch(0);
    MLA_NO_UNROLL
    for (int first = 0; first < own().steps; first += kTileSteps) {
      Quad u[kChannelMoves];
      stage(u);
      __syncthreads();
      const int count = min(own().steps - first, int{kTileSteps});
      if (count < own().steps - first) fetch(first + kTileSteps);
      if (count == kTileSteps) {
        MLA_UNROLL_TWICE
        for (int quad = 0; quad < kQuads; ++quad) advance(quad, kQuadValues);
      } else {
        MLA_NO_UNROLL
        for (int step = 0; step < count; step += kQuadValues)
          advance(step / kQuadValues, count - step);
      }
      __syncthreads();
      if (s_.writes_out()) store(first, u);
    }
    states_.store();
  }

 private:
  static constexpr int kRowsAtOnce = kScanThreads / kQuads;
  static constexpr int kChannelMoves = ceil_div(States::kChannels, kRowsAtOnce);
  static constexpr int kStateMoves = ceil_div(States::kStates, kRowsAtOnce);

  // The index of each input's first row among the rows that a thread loads.
  static constexpr int kU = 0;
  static constexpr int kDelta = kU + kChannelMoves;
  static constexpr int kB = kDelta + kChannelMoves;
  static constexpr int kC = kB + kStateMoves;
  static constexpr int kMoves = kC + kStateMoves;

  MLA_DEVICE static SharedStorage& smem() { return smem_as<SharedStorage>(); }
  MLA_DEVICE static int moved_row(int index) {
    return index * kRowsAtOnce + thread_index() / kQuads;
  }
  MLA_DEVICE static int moved_quad() { return thread_index() % kQuads; }

  MLA_DEVICE const ScanSequence& own() const { return share_.sequence; }
  MLA_DEVICE bool is_aligned() const { return s_.aligned && own().first % kQuadValues == 0; }

  MLA_DEVICE void fetch(int first) {
    const int step = first + moved_quad() * kQuadValues;
    load_quads(codes_, rows_, step, own().steps - step, s_.code, is_aligned(),
               [&](int row) MLA_INLINE_LAMBDA {
                 if (row < kB) return row < kDelta ? s_.u.step_stride : s_.delta.step_stride;
                 return row < kC ? s_.b.step_stride : s_.c.step_stride;
               });
  }

  MLA_DEVICE void stage(Quad (&u)[kChannelMoves]) const {
    Quad values[kMoves];
    decode_quads(values, codes_, s_.code);
    MLA_UNROLL
    for (int i = 0; i < kChannelMoves; ++i) {
      if (moved_row(i) >= States::kChannels) continue;
      const Quad dt = s_.time_steps(values[kDelta + i], biases_[i]);
      Quad input = u[i] = values[kU + i];
      MLA_UNROLL
      for (int j = 0; j < kQuadValues; ++j) input.at[j] *= dt.at[j];
      smem().dt[moved_row(i)][moved_quad()] = dt;
      smem().input[moved_row(i)][moved_quad()] = input;
    }
    MLA_UNROLL
    for (int i = 0; i < kStateMoves; ++i) {
      if (moved_row(i) >= s_.states) continue;
      smem().b[moved_row(i)][moved_quad()] = values[kB + i];
      smem().c[moved_row(i)][moved_quad()] = values[kC + i];
    }
  }

  // Advances the states by the first `count` steps of a quad.
  MLA_DEVICE void advance(int quad, int count) {
    const Quad dt = smem().dt[States::row()][quad];
    const Quad input = smem().input[States::row()][quad];
    Quad part{};
    MLA_UNROLL
    for (int i = 0; i < States::kOwn; ++i) {
      const Quad b = smem().b[States::state(i)][quad];
      const Quad c = smem().c[States::state(i)][quad];
      MLA_UNROLL
      for (int j = 0; j < kQuadValues; ++j) {
        if (j < count) states_.advance(i, dt.at[j], input.at[j], b.at[j], c.at[j], part.at[j]);
      }
      if (States::kOwn > 8 && i % 4 == 3) keep_order();
    }
    smem().parts[thread_index()][quad] = part;
  }

  MLA_DEVICE void store(int first, const Quad (&u)[kChannelMoves]) const {
    const int step = first + moved_quad() * kQuadValues;
    MLA_UNROLL
    for (int i = 0; i < kChannelMoves; ++i) {
      if (moved_row(i) >= share_.channels) continue;
      Quad out = States::output(u[i], skips_[i], [&](int lane) {
        return smem().parts[States::thread_of(moved_row(i), lane)][moved_quad()];
      });
      const int channel = share_.channel(moved_row(i));
      MLA_UNROLL
      for (int j = 0; j < kQuadValues; ++j) {
        if (s_.z.data != nullptr && step + j < own().steps)
          out.at[j] *= s_.gate(own(), channel, step + j);
      }
      store_quad(own().at(s_.out, s_.out_code, 0, channel), step, s_.out.step_stride,
                 own().steps - step, s_.out_code, is_aligned(), out);
    }
  }

  const Scan& s_;
  ScanShare share_;
  States states_;
  float biases_[kChannelMoves];
  float skips_[kChannelMoves];
  const char* rows_[kMoves];
  Chunk codes_[kMoves];
};

}  // namespace mla::gpu
