// Adding a bias to the scores of a prefill consumer.
//
// A warp copies its 16 rows of a tile's bias to smem, if they are aligned and the tile is full. No
// other warp reads them. Smem holds a tile of 16-bit values, or one box of floats. The warp starts
// each copy once it has used the one before, on the guess that the work item has another tile. Any
// other tile reads each value from global memory when it is added.
#pragma once

#include "kernels/hopper/prefill/pipeline.cuh"

namespace mla::gpu::hopper::prefill {

template <int kTileBoxes>
class TileBias {
 public:
  static constexpr int kTileRows = kTileBoxes * kBoxRows;
  using Scores = Accumulator<kTileRows>;

  MLA_DEVICE TileBias(const Problem& p, BiasTile& smem) : p_(p), smem_(smem) {}

  // Must be called for each tile before its bias is added. `is_first` is true of a work item's
  // first tile.
  MLA_DEVICE void fetch(const WorkItem& item, const Label& label, bool is_first) {
    if (!label.has_bias) {
      col_ = kNoCopy;
      return;
    }
    const int col = first_col(item, label, 0);
    const bool is_whole =
        label.count[kTileBoxes - 1] == kBoxRows && col + kTileRows <= p_.bias.kv_len;
    if (any_lane(!is_first && col == col_ && is_whole)) return;
    const Bias& bias = p_.bias;
    const Tensor& rows = bias.values;
    const auto offsets = reinterpret_cast<uintptr_t>(rows.data) | rows.outer_stride |
                         rows.token_stride | rows.head_stride | col * value_bytes();
    finish();
    const bool can_copy = any_lane(is_whole && offsets % kChunkBytes == 0 &&
                                   locate(item, kConsumers * kMmaRows - 1).token < bias.q_len);
    const int thread = unhoisted_thread_index();
    const int row = own_row(thread, thread % 2);
    if (thread % 4 < 2) smem_.rows[row] = rows.row(locate(item, row));
    __syncwarp();
    start_copy(can_copy ? col : kNoCopy);
  }

  // Waits for any copy that is under way.
  MLA_DEVICE void finish() const {
    cp_async_wait_all();
    __syncwarp();
  }

  MLA_DEVICE bool is_in_smem() const { return col_ != kNoCopy; }

  // Turns scores into logits in base 2, with their bias.
  MLA_DEVICE void add_from_smem(Scores& scores) {
    finish();
    if (p_.bias.code == Code::kFloat) {
      add_floats(scores, 0);
      if constexpr (kTileBoxes > 1) {
        copy_next(kBoxRows);
        finish();
        add_floats(scores, 1);
      }
    } else if (p_.bias.code == Code::kFp16) {
      add_16_bit<Fp16>(scores);
    } else {
      add_16_bit<Bf16>(scores);
    }
  }

  // The same for masked scores whose bias is not in smem. The loop rotates the scores instead of
  // being unrolled, which keeps its code small.
  MLA_DEVICE void add_one_by_one(Scores& scores, const WorkItem& item, const Label& label) const {
    const int thread = unhoisted_thread_index();
    constexpr int kAtOnce = 8;
    MLA_NO_UNROLL
    for (int col = 0; col < kTileRows; col += kMmaDepth) {
      const int first = first_col(item, label, col / kBoxRows) + col % kBoxRows + thread % 4 * 2;
      float logits[kAtOnce];
      MLA_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        logits[i] = scores.values[i];
        if (logits[i] == -kInfinity) continue;
        logits[i] =
            p_.bias.add_to(logits[i] * p_.scale_log2, locate(item, own_row(thread, i / 2 % 2)),
                           first + i / 4 * kChunkValues + i % 2, p_.faults);
      }
      MLA_UNROLL
      for (int i = 0; i < 2 * Scores::kPerRow; ++i) {
        scores.values[i] =
            i + kAtOnce < 2 * Scores::kPerRow ? scores.values[i + kAtOnce] : logits[i % kAtOnce];
      }
    }
  }

  // Starts the copy for the next tile. It must follow the addition, best when registers are free.
  MLA_DEVICE void fetch_ahead() {
    if (col_ != kNoCopy) copy_next(cols_at_once());
  }

 private:
  static constexpr int kNoCopy = INT32_MAX;

  MLA_DEVICE int value_bytes() const { return p_.bias.code == Code::kFloat ? 4 : kValueBytes; }

  MLA_DEVICE int cols_at_once() const {
    return p_.bias.code == Code::kFloat ? kBoxRows : kTileRows;
  }

  MLA_DEVICE void copy_next(int step) {
    __syncwarp();
    start_copy(col_ + step);
  }

  // Four lanes share a row, and take its chunks in turn.
  MLA_DEVICE void start_copy(int col) {
    col_ = col <= p_.bias.kv_len - cols_at_once() ? col : kNoCopy;
    if (col_ == kNoCopy) return;
    const int thread = unhoisted_thread_index();
    MLA_NO_UNROLL
    for (int half = 0; half < 2; ++half) {
      const char* source = smem_.rows[own_row(thread, half)] + int64_t{col} * value_bytes();
      MLA_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int byte = (i * 4 + thread % 4) * kChunkBytes;
        // In a tile of 64 keys, a lane copies two chunks of 16-bit values, or four of floats.
        if (kTileBoxes == 1 && i >= value_bytes()) break;
        cp_async_chunk(smem_address(smem_.bytes) + offset_of(own_row(thread, half), byte),
                       source + byte, true);
      }
    }
  }

  // Returns one of a consumer thread's two rows of the Q tile.
  MLA_DEVICE static int own_row(int thread, int half) {
    return thread / kWarpLanes * kWarpRows + half * kBandRows + thread % kWarpLanes / 4;
  }

  // Returns where a byte of a row lies in smem.
  MLA_DEVICE static uint32_t offset_of(int row, int byte) {
    return BiasTile::chunk_offset(row, byte % kAtomRowBytes / kChunkBytes) +
           byte / kAtomRowBytes * kAtomBytes + byte % kChunkBytes;
  }

  // Returns the row of the bias for a row of the Q tile. Padding gets the first query's.
  MLA_DEVICE static RowIndex locate(const WorkItem& item, int row) {
    const int query = max(row + item.rows - kConsumers * kMmaRows, 0);
    return {item.first.outer, item.first.token + query - item.visibility.first_token, item.head};
  }

  MLA_DEVICE static int first_col(const WorkItem& item, const Label& label, int box) {
    return label.end[box] - kBoxRows - item.visibility.keys.begin;
  }

  // Where the bias is -infinity the logit is too, whatever the score is. Only a kWide type has
  // values whose sum can overflow.
  template <bool kWide>
  MLA_DEVICE void add(float& score, float bias) const {
    const float logit = score * p_.scale_log2;
    const float sum = kWide ? Bias::add_finite(logit, bias) : fmaf(bias, kLog2e, logit);
    score = bias == -kInfinity ? bias : sum;
  }

  MLA_DEVICE void add_floats(Scores& scores, int box) const {
    const int thread = unhoisted_thread_index();
    constexpr int kBoxValues = Accumulator<kBoxRows>::kPerRow * 2;
    MLA_UNROLL
    for (int i = 0; i < kBoxValues; i += 2) {
      const int col = i / 4 * kChunkValues + thread % 4 * 2;
      const float2 pair = *reinterpret_cast<const float2*>(
          smem_.bytes + offset_of(own_row(thread, i / 2 % 2), col * int{sizeof(float)}));
      add<true>(scores.values[box * kBoxValues + i], pair.x);
      add<true>(scores.values[box * kBoxValues + i + 1], pair.y);
    }
  }

  template <class T>
  MLA_DEVICE void add_16_bit(Scores& scores) const {
    const int thread = unhoisted_thread_index();
    const int lane = thread % kWarpLanes;
    MLA_UNROLL
    for (int step = 0; step < kTileRows / kMmaDepth; ++step) {
      const Fragment pairs = load_fragment(
          fragment_address(smem_, thread / kWarpLanes * kWarpRows + lane % kWarpRows, lane, step));
      MLA_UNROLL
      for (int i = 0; i < 8; ++i) {
        add<std::is_same_v<T, Bf16>>(
            scores.values[step * 8 + i],
            T::decode(static_cast<uint16_t>(pairs.words[i / 2] >> i % 2 * 16)));
      }
    }
  }

  const Problem& p_;
  BiasTile& smem_;
  int col_ = kNoCopy;  // the first column of what is in smem, or on its way there
};

struct NoBias {
  MLA_DEVICE NoBias(const Problem& /*p*/, const auto& /*smem*/) {}
};

}  // namespace mla::gpu::hopper::prefill
