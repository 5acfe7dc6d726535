// Recomputing the gradients that a NaN or an infinity has reached through a mask.
//
// A hidden pair's dS of 0 times NaN is NaN in a matrix product. The passes only note that some
// gradient is not finite. A warp then takes each row that has a NaN, and unless the row is paired
// with a query whose statistics are spoilt, sums it again over its visible pairs alone. A lane has
// eight columns.
#pragma once

#include "kernels/gpu/team_sums.hpp"
#include "kernels/hopper/backward/steps.cuh"

namespace mla::gpu::hopper::backward {

class RowRepair {
 public:
  MLA_DEVICE RowRepair(const AttentionBackward& b, int request)
      : b_(b),
        p_(b.p),
        request_(request),
        queries_(p_.queries.of(request, p_.faults)),
        visibility_(Visibility::of(p_.mask, p_.queries, request, queries_,
                                   p_.sources[0].pages.of(request, p_.faults), p_.faults)) {}

  MLA_DEVICE void repair_query(RowIndex at) {
    if (!has_nan(b_.d_q, at, p_.d_qk) || !b_.factors[b_.row_number(at)].is_finite()) return;
    const Span keys{visibility_.begin(p_.mask, at.token), visibility_.end(p_.mask, at.token)};
    for (int position = keys.begin; position < keys.end; ++position) {
      if (const int times = times_listed(at, position); times > 0)
        add_pair(at, position, times, false);
    }
    store(b_.d_q, at, p_.d_qk, scaled(sums_[0], p_.scale_log2 * kLn2));
  }

  MLA_DEVICE void repair_key(const KeyRow& key) {
    const Tensor& d_k = b_.d_keys[KeySums::kKey];
    const Tensor& d_v = b_.d_keys[KeySums::kValue];
    if (!has_nan(d_k, key.at, p_.d_qk) && !has_nan(d_v, key.at, p_.d_v)) return;
    // The first round only looks for a spoilt query, which is far quicker than the sums.
    for (int round = 0; round < 2; ++round) {
      const bool adds = round == 1;
      for (int index = 0; index < group() * queries_.count; ++index) {
        const RowIndex at{request_, queries_.first_token + index / group(),
                          key.at.head * group() + index % group()};
        if (key.position < visibility_.begin(p_.mask, at.token) ||
            key.position >= visibility_.end(p_.mask, at.token) ||
            (!adds && b_.factors[b_.row_number(at)].is_finite()))
          continue;
        const int times = times_listed(at, key.position);
        if (times > 0 && !adds) return;
        if (times > 0) add_pair(at, key.position, times, true);
      }
    }
    store(d_k, key.at, p_.d_qk, scaled(sums_[0], p_.scale_log2 * kLn2));
    store(d_v, key.at, p_.d_v, sums_[1]);
  }

 private:
  MLA_DEVICE int group() const { return p_.heads() / b_.kv_heads(); }
  MLA_DEVICE static int col() { return lane_index() * kChunkValues; }

  MLA_DEVICE Values read(const RowParts& row, int width) const {
    return col() < width ? b_.read(row.column(col())) : Values{};
  }
  MLA_DEVICE Values read(const Tensor& tensor, RowIndex at, int width) const {
    return read({tensor.row(at), tensor.row(at), width}, width);
  }

  MLA_DEVICE void store(const Tensor& tensor, RowIndex at, int width, const Values& values) const {
    if (col() < width)
      reinterpret_cast<Chunk*>(tensor.row(at))[lane_index()] = encode(values, b_.code(), {});
  }

  MLA_DEVICE bool has_nan(const Tensor& tensor, RowIndex at, int width) const {
    bool found = false;
    MLA_UNROLL
    for (const float value : read(tensor, at, width).at) found |= value != value;
    return any_lane(found);
  }

  MLA_DEVICE static float dot(const Values& a, const Values& b) {
    float sum = 0;
    MLA_UNROLL
    for (int i = 0; i < kChunkValues; ++i) sum = fmaf(a.at[i], b.at[i], sum);
    return sum_over_lanes<kWarpLanes>(sum);
  }

  // Returns how often a query's block list names a key, or 1 if the call has no lists.
  MLA_DEVICE int times_listed(RowIndex query, int position) const {
    if (p_.queries.listing != Listing::kBlocks) return 1;
    const int block = (position - visibility_.keys.begin) / kBlockTokens;
    if (position >=
        p_.blocks.positions(request_, block, visibility_.keys.begin, visibility_.keys, p_.faults)
            .end)
      return 0;
    const auto [entries, count] = p_.blocks.list(
        request_, query.head, (query.token - queries_.first_token) / kBlockTokens, p_.faults);
    int own = 0;
    for (int index = lane_index(); index < count; index += kWarpLanes)
      own += entries[index] == block ? 1 : 0;
    return __reduce_add_sync(kAllLanes, own);
  }

  MLA_DEVICE void add_pair(RowIndex query, int position, int times, bool is_for_key) {
    const Divisor& rows = p_.sources[0].pages.page_size;
    const RowIndex key{rows.quotient(position), rows.remainder(position), query.head / group()};
    const Values q = read(p_.q.row(query), p_.d_qk);
    const Values k = read(p_.sources[0].rows.row(key), p_.d_qk);
    const Values d_out = read(b_.d_out, query, p_.d_v);
    const RowFactors factors = b_.factors[b_.row_number(query)];
    // A key's terms are rounded as in its pass, so that its result is the one without the NaN.
    const auto rounded = [&](float value) {
      return is_for_key && p_.format == Format::kBf16 ? Bf16::decode(Bf16::encode(value)) : value;
    };
    const float once = rounded(factors.exponent.weight(dot(q, k), p_.scale_log2));
    const float dp = dot(d_out, read(p_.values, key, p_.d_v));
    const float weight = once * static_cast<float>(times);
    const float d_score = rounded(factors.mean.d_score(once, dp)) * static_cast<float>(times);
    MLA_UNROLL
    for (int i = 0; i < kChunkValues; ++i) {
      sums_[0].at[i] = fmaf(d_score, is_for_key ? q.at[i] : k.at[i], sums_[0].at[i]);
      sums_[1].at[i] = fmaf(weight, d_out.at[i], sums_[1].at[i]);
    }
  }

  const AttentionBackward& b_;
  const Problem& p_;
  int request_;
  QueryRange queries_;
  Visibility visibility_;
  Values sums_[2] = {};  // d_q or d_k, and d_v
};

}  // namespace mla::gpu::hopper::backward
