// A PV product of hopper_wgmma whose epilogue applies the call's OutputCast. The call is sparse, so
// a block's rows are heads of one token, and no work item is split.
//
// The epilogue must not wait for memory. So the token's position is loaded before the first tile,
// and its angles after that tile, one cosine and one sine to a lane.
#pragma once

#include "kernels/common/numeric/quantize.hpp"
#include "kernels/hopper/wgmma/pv_product.cuh"

namespace mla::gpu::hopper {

template <class T, class W>
class CastProduct : PvProduct<T, W> {
  using Base = PvProduct<T, W>;
  using Base::index_, Base::p_, Base::side_, Base::smem_;

 public:
  MLA_DEVICE CastProduct(const Problem& p, const Schedule& s, SharedStorage& smem, int side,
                         int index)
      : Base(p, s, smem, side, index), position_(p.cast.positions[token()]) {}

  MLA_DEVICE void add(Cursor at) {
    Base::add(at);
    if (has_angles_) return;
    has_angles_ = true;
    if (side_ != kRight || !has_position()) return;
    const float* angles = p_.cast.cos_sin + position_ * kCastRopeCols;
    cosine_ = load_global(angles + unhoisted_lane_index());
    sine_ = load_global(angles + kAngles + unhoisted_lane_index());
  }

  // A token with a bad position gets zeros, as in mla_prepare.
  MLA_DEVICE void epilogue() {
    const OpenSplit& open = smem_.splits[index_];
    const bool is_zeroed = !has_position();
    if (is_zeroed) p_.faults.raise(Fault::kPosition);
    MLA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = own_row(half);
      const bool wanted = row < open.split.block.rows;
      if (!any_lane(wanted)) return;
      MLA_UNROLL
      for (int tile = 0; tile < Base::kOutTiles; ++tile) {
        Chunk chunks[kChunks];
        this->out_tiles_[tile].template to_chunks<T>(half, open.normalizers[row], this->staging(),
                                                     chunks);
        Values values[kChunks];
        MLA_UNROLL
        for (int i = 0; i < kChunks; ++i)
          values[i] = decode(is_zeroed ? Chunk{} : chunks[i], Code::kBf16, {});
        if (tile == Base::kOutTiles - 1 && side_ == kRight) apply_rope(values);
        const RowIndex at{0, token(), open.split.block.locate(p_, row).head};
        store(values, at, this->out_tile_offset(tile) / kValueBytes, wanted);
      }
    }
  }

 private:
  static constexpr int kRowLanes = 4;
  static constexpr int kStepCols = kRowLanes * kChunkValues;  // a chunk in each lane of a row
  static constexpr int kChunks = Base::kOutTileCols / kStepCols;
  static constexpr int kAngles = kCastRopeCols / 2;
  static_assert(kAngles == kWarpLanes && kStepCols == 1 << kMinCastGroupLog2 && kChunks == 4 &&
                    std::is_same_v<T, Bf16>,
                "a lane holds one angle, and a group is one, two or all steps of a bf16 tile");

  // Among those of the whole batch.
  MLA_DEVICE int token() const {
    const RowBlock& block = smem_.splits[index_].split.block;
    return block.request * p_.queries.q_len + block.first_token;
  }

  MLA_DEVICE bool has_position() const {
    return position_ >= 0 && position_ < p_.cast.max_positions;
  }

  MLA_DEVICE void apply_rope(Values (&values)[kChunks]) const {
    constexpr int kRopeChunks = kCastRopeCols / kStepCols;
    const int first_angle = unhoisted_lane_index() % kRowLanes * (kChunkValues / 2);
    MLA_UNROLL
    for (int i = 0; i < kRopeChunks * kChunkValues; i += 2) {
      const int chunk = i / kChunkValues;
      const int angle = first_angle + (chunk * kStepCols + i % kChunkValues) / 2;
      const float cosine = __shfl_sync(kAllLanes, cosine_, angle);
      const float sine = __shfl_sync(kAllLanes, sine_ * p_.cast.sine_sign, angle);
      float* pair = values[kChunks - kRopeChunks + chunk].at + i % kChunkValues;
      const float even = pair[0];
      pair[0] = fmaf(even, cosine, -pair[1] * sine);
      pair[1] = fmaf(pair[1], cosine, even * sine);
    }
  }

  // Quantizes and writes a row's output tile, which starts at column `first_col`.
  MLA_DEVICE void store(const Values (&values)[kChunks], RowIndex at, int first_col,
                        bool wanted) const {
    constexpr Packing kPacking{{Code::kE4m3, Code::kE4m3, Code::kFloat}, kMaxDv};
    const OutputCast& cast = p_.cast;
    const int group_chunks = 1 << (cast.group_log2 - kMinCastGroupLog2);
    uint32_t largest[kChunks];
    MLA_UNROLL
    for (int i = 0; i < kChunks; ++i) largest[i] = largest_magnitude(values[i]);
    MLA_UNROLL
    for (int apart = 1; apart < kChunks; apart *= 2) {
      MLA_UNROLL
      for (int i = 0; i < kChunks; ++i) {
        if (apart < group_chunks) largest[i] = max(largest[i], largest[i ^ apart]);
      }
    }
    const int lane = unhoisted_lane_index() % kRowLanes;
    char* codes = cast.codes.row(at) + first_col + lane * kChunkValues;
    float own_scale = 0;  // lane i of a row writes the scale of chunk i
    MLA_UNROLL
    for (int i = 0; i < kChunks; ++i) {
      const uint32_t top =
          over_lanes<kRowLanes>(largest[i], [](uint32_t a, uint32_t b) { return max(a, b); });
      const auto scale = bit_cast<float>(choose_scale(kPacking.scheme, top, cast.min_scale_log2));
      const Chunk words = quantize(kPacking, values[i], scale);
      if (wanted)
        store_global(reinterpret_cast<uint2*>(codes + i * kStepCols), {words.at[0], words.at[1]});
      if (lane == i) own_scale = scale;
    }
    if (!wanted || (lane & (group_chunks - 1)) != 0) return;
    const int group = (first_col + lane * kStepCols) >> cast.group_log2;
    char* place =
        cast.scales.row(at) + scale_offset(group, cast.scale_word_stride, cast.has_byte_scales);
    if (cast.has_byte_scales) {
      store_global(place, static_cast<char>(E8m0::encode(own_scale)));
    } else {
      store_global(reinterpret_cast<float*>(place), own_scale);
    }
  }

  int64_t position_;
  bool has_angles_ = false;
  float cosine_ = 0;  // a split with no tile needs no angles, since its output is zeros
  float sine_ = 0;
};

}  // namespace mla::gpu::hopper
