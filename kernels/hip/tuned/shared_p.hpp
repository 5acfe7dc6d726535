// The softmax and output of a block with several wave groups, which share P through smem so that V
// is read once and not by each group.
//
// A group is two waves, whose lanes each have two rows. The two exchange their partial scores, so
// that each does the softmax of one of the rows and writes its weights to a P tile in smem. After a
// block barrier, every wave multiplies the weights of all rows by its own columns of V.
//
// A block may also have waves that belong to no group. Its waves are then specialized: those alone
// load the keys and compute P V, while the groups go on to the next tile.
#pragma once

#include "kernels/hip/wave_group.hpp"

namespace mla::gpu::hip {

template <int kRowCount, int kThreadCount>
struct SharedPShape : BlockShape<kRowCount, kThreadCount> {
  static constexpr int kGroupWaves = 2;
  static constexpr int kGroupRowTiles = kGroupWaves / kLaneLines;
  static constexpr int kQkWaves = kRowCount / kMmaSize * kLaneLines;
  static constexpr int kOtherWaves = kThreadCount / kWaveLanes - kQkWaves;
  static constexpr int kPvWaves = kOtherWaves > 0 ? kOtherWaves : kQkWaves;
  static constexpr bool kExchangesLines = kLaneLines == 2;
};

// One line of a P operand for every lane of a wave, in smem. read() takes an array of any type with
// a member `rounded`, one element for each line.
#if MLA_GPU_CUDA
// This layout is word-major, since mma.sync takes the words of two lines alternately from adjacent
// registers.
struct RoundedLine {
  alignas(Chunk) uint32_t words[4][kWaveLanes];

  MLA_DEVICE void write(const Chunk& line) {
    const int lane = unhoisted_lane_index();
    MLA_UNROLL
    for (int word = 0; word < 4; ++word) words[word][lane] = line.at[word];
  }

  template <class Line>
  MLA_DEVICE static void read(const Line* lines, Operand& operand) {
    const unsigned lane = unhoisted_lane_index();
    MLA_UNROLL
    for (int word = 0; word < 4; word += 2) {
      const Chunk four = ldmatrix(
          smem_address(&lines[lane / 8 % 2].rounded.words[word + lane / 16][lane % 8 * 4]));
      MLA_UNROLL
      for (int i = 0; i < 4; ++i) operand.lines[i % 2][0].at[word + i / 2] = four.at[i];
    }
  }
};
#else
struct RoundedLine {
  Chunk chunks[kWaveLanes];

  MLA_DEVICE void write(const Chunk& line) { store_smem(chunks[lane_index()], line); }

  template <class Line>
  MLA_DEVICE static void read(const Line* lines, Operand& operand) {
    MLA_UNROLL
    for (int line = 0; line < kLaneLines; ++line)
      operand.lines[line][0] = load_smem(lines[line].rounded.chunks[lane_index()]);
  }
};
#endif

template <class T, class Shape, bool kMayHaveResidues>
class SharedPAccumulator {
  static constexpr int kWaves = Shape::kWaves;
  static constexpr int kQkWaves = Shape::kQkWaves;
  static constexpr int kRowTiles = Shape::kRows / kMmaSize;
  static constexpr int kOutTiles = kMaxDv / kOutTileCols / Shape::kPvWaves;
  static_assert(kQkWaves <= kWaves && kLaneChunks == 1, "a QK wave has one chunk of weights");
  static_assert(kOutTiles * kOutTileCols <= kResidueCols, "a wave's columns have one residue");

  // AMD GPUs exchange scores at a barrier of the whole block, which also frees the previous P tile,
  // so one is enough there.
  static constexpr int kPTiles = MLA_NVIDIA_SCHEDULE ? 2 : 1;

  struct PTile {
    union {
      RoundedLine rounded;
      std::conditional_t<kMayHaveResidues, SmemLine, Nothing> exact;
    } weights[kQkWaves];
    alignas(Chunk) float factors[Shape::kRows];  // each row's rescale factor
  };

 public:
  static constexpr bool kSharesP = true;

  struct SharedStorage {
    PTile p_tiles[kPTiles];
    union {
      SmemLine parts[kQkWaves];
      RowEnd ends[Shape::kRows];
    };
  };

  MLA_DEVICE SharedPAccumulator(SharedStorage& smem, Role<Shape> role) : smem_(smem), role_(role) {}

  // Sums the two waves' partial scores, with a group barrier. A block barrier must separate two
  // calls.
  MLA_DEVICE void exchange_scores(Scores (&scores)[Shape::kGroupRowTiles]) {
    LineWeights other;
    for_each_key<1>([&](int /*line*/, int key) MLA_INLINE_LAMBDA {
      weights_[0][key] = score_at(scores[0], 0, key);
      other[key] = score_at(scores[Shape::kGroupRowTiles - 1], kLaneLines - 1, key);
    });
    smem_.parts[role_.wave ^ 1].write(other);
    role_.sync_group();
    smem_.parts[role_.wave].read(weights_[0], true);
  }

  // As GroupAccumulator::apply_softmax, for the tile at `key`. Writes the weights and rescale
  // factors to the P tile.
  template <class Adjust>
  MLA_DEVICE void apply_softmax(int key, Logits logits, [[maybe_unused]] bool has_residues,
                                Adjust adjust) {
    adjust(role_.row(0, 0), weights_[0]);
    float factor = 1;
    softmax_.apply_softmax(weights_, logits,
                           [&](int /*line*/, float given) MLA_INLINE_LAMBDA { factor = given; });
    PTile& p_tile = p_tile_of(key);
    if (Mma::group() == 0) store_smem(p_tile.factors[role_.row(0, 0)], factor);
    if constexpr (kMayHaveResidues) {
      if (has_residues) {
        softmax_.count_exactly(weights_);
        p_tile.weights[role_.wave].exact.write(weights_[0]);
        return;
      }
    }
    p_tile.weights[role_.wave].rounded.write(softmax_.to_operand(weights_).lines[0][0]);
  }

  // Reads all that accumulate() or accumulate_exactly() needs of a tile.
  template <class Stage>
  MLA_DEVICE void take_values(const Stage& tile) {
    MLA_UNROLL
    for (int out_tile = 0; out_tile < kOutTiles; ++out_tile)
      values_[out_tile] = tile.rows.read_values(first_col() + out_tile * kOutTileCols);
    if constexpr (kMayHaveResidues) read_residues(tile.residues, first_col(), residues_);
  }

  // Rescales the accumulators. A block barrier must come between apply_softmax() and this.
  MLA_DEVICE void rescale(int key) {
    const PTile& p_tile = p_tile_of(key);
    using Factors = Vector<float, Shape::kRows / kWaveLanes>;
    bool any = false;
    MLA_UNROLL
    for (const float factor :
         load_smem(reinterpret_cast<const Factors*>(p_tile.factors)[lane_index()]).at)
      any |= factor != 1.0F;
    if (!any_lane(any)) [[likely]]
      return;
    MLA_UNROLL
    for (int i = 0; i < kQkWaves; ++i) {
      const float factor = p_tile.factors[row_of(i)];
      MLA_UNROLL
      for (OutputTile& out_tile : out_tiles_[i / kLaneLines])
        out_tile.rescale(i % kLaneLines, factor);
    }
  }

  // O += P V, for a tile with no residues. It must follow rescale().
  MLA_DEVICE void accumulate(int key) {
    MLA_UNROLL
    for (int row_tile = 0; row_tile < kRowTiles; ++row_tile) {
      Operand weights;
      RoundedLine::read(&p_tile_of(key).weights[row_tile * kLaneLines], weights);
      multiply(row_tile, weights);
    }
  }

  // The same for a tile with residues.
  MLA_DEVICE void accumulate_exactly(int key) {
    MLA_UNROLL
    for (int row_tile = 0; row_tile < kRowTiles; ++row_tile) {
      Operand terms[2];
      read_terms(key, row_tile, terms);
      multiply(row_tile, terms[1]);
      multiply(row_tile, terms[0]);
    }
  }

  // As take_values() and accumulate_exactly(), in fewer registers: V is read for each row tile.
  MLA_DEVICE void accumulate_exactly(int key, const ScaledTile& tile) {
    MLA_UNROLL
    for (int row_tile = 0; row_tile < kRowTiles; ++row_tile) {
      Operand terms[2];
      read_residues(tile.residues, first_col(), residues_);
      read_terms(key, row_tile, terms);
      MLA_UNROLL
      for (int out_tile = 0; out_tile < kOutTiles; ++out_tile) {
        const ValueTile values = tile.rows.read_values(first_col() + out_tile * kOutTileCols);
        out_tiles_[row_tile][out_tile].template add<T>(terms[1], values);
        out_tiles_[row_tile][out_tile].template add<T>(terms[0], values);
      }
    }
  }

  // As rescale() and then accumulate(), but waits for smem only once.
  MLA_DEVICE void rescale_and_accumulate(int key) {
    Operand weights[kRowTiles];
    MLA_UNROLL
    for (int row_tile = 0; row_tile < kRowTiles; ++row_tile)
      RoundedLine::read(&p_tile_of(key).weights[row_tile * kLaneLines], weights[row_tile]);
    rescale(key);
    MLA_UNROLL
    for (Operand& operand : weights) move_to_second_file(operand);
    MLA_UNROLL
    for (int out_tile = 0; out_tile < kOutTiles; ++out_tile) {
      MLA_UNROLL
      for (int row_tile = 0; row_tile < kRowTiles; ++row_tile)
        out_tiles_[row_tile][out_tile].template add<T>(weights[row_tile], values_[out_tile]);
    }
  }

  // Tells the compiler that a wave which does not compute P V needs no registers for O.
  MLA_DEVICE void drop_output() {
    MLA_UNROLL
    for (int i = 0; i < kRowTiles * kOutTiles; ++i) out_tiles_[i / kOutTiles][i % kOutTiles] = {};
  }

  MLA_DEVICE void epilogue(const Epilogue<true>& output) {
    if (role_.computes_qk()) {
      const int own_row = role_.row(0, 0);
      const RowEnd own = softmax_.finish(output.p, output.s, output.to, 0, own_row, true);
      if (Mma::group() == 0) smem_.ends[own_row] = own;
    }
    __syncthreads();
    if (!role_.computes_pv()) return;
    MLA_UNROLL
    for (int i = 0; i < kQkWaves; ++i) {
      const int row = row_of(i);
      output.store<T>(out_tiles_[i / kLaneLines], i % kLaneLines, row, smem_.ends[row], first_col(),
                      kOutTileCols);
    }
  }

 private:
  MLA_DEVICE PTile& p_tile_of(unsigned key) const {
    return smem_.p_tiles[key / kTileRows % kPTiles];
  }

  // Returns this lane's row among those whose softmax wave `qk_wave` computes.
  MLA_DEVICE static int row_of(int qk_wave) {
    return qk_wave / kLaneLines * kMmaSize + Mma::line(qk_wave % kLaneLines);
  }
  MLA_DEVICE int first_col() const {
    return (role_.wave - (kWaves - Shape::kPvWaves)) * kOutTiles * kOutTileCols;
  }

  MLA_DEVICE void read_terms(int key, int row_tile, Operand (&terms)[2]) const {
    LineWeights weights[kLaneLines];
    MLA_UNROLL
    for (int line = 0; line < kLaneLines; ++line)
      p_tile_of(key).weights[row_tile * kLaneLines + line].exact.read(weights[line], false);
    two_term_weights<T>(weights, residues_, terms);
  }

  MLA_DEVICE void multiply(int row_tile, const Operand& weights) {
    MLA_UNROLL
    for (int out_tile = 0; out_tile < kOutTiles; ++out_tile)
      out_tiles_[row_tile][out_tile].template add<T>(weights, values_[out_tile]);
  }

  SharedStorage& smem_;
  Role<Shape> role_;
  LineWeights weights_[1];
  LineWeights residues_;
  ValueTile values_[kOutTiles];
  LaneSoftmax<T, 1> softmax_;
  OutputTile out_tiles_[kRowTiles][kOutTiles];
};

}  // namespace mla::gpu::hip
