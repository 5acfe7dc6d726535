// A consumer warpgroup of the backward pass: the gradients of 64 resident rows, which stay in its
// registers until all their tiles have passed. No other block adds to them, so their bits repeat.
//
// A consumer waits for each of its products in turn. The other one keeps the tensor cores busy
// meanwhile.
#pragma once

#include "kernels/hopper/backward/query_sums.cuh"
#include "kernels/hopper/row_sums.cuh"

namespace mla::gpu::hopper::backward {

using Pairs = Accumulator<kBoxRows>;  // a number for each pair of a resident and a streamed row
inline constexpr int kPairSteps = kBoxRows / kMmaDepth;
using PairOperand = Fragment[kPairSteps];

// The gradient of one part of the resident rows, which is a weighted sum of streamed rows.
template <class T, int kCols>
class Gradient {
 public:
  MLA_DEVICE void clear() {
    MLA_UNROLL
    for (Sums& sums : sums_) sums.clear();
    scales_[0] = scales_[1] = {};
  }

  // Brings a tile's weights into the range of T. No product of this gradient may be under way.
  MLA_DEVICE void fit(Pairs& weights) {
    if constexpr (OperandScale<T>::kIsNeeded) {
      float largest[2];
      MLA_UNROLL
      for (int half = 0; half < 2; ++half)
        largest[half] = max_of<Pairs::kPerRow>([&](int i) { return fabsf(weights.at(half, i)); });
      reduce_rows(largest, [](float a, float b) { return fmaxf(a, b); });
      const float ratios[2] = {scales_[0].fit(largest[0]), scales_[1].fit(largest[1])};
      if (any_lane(ratios[0] != 1 || ratios[1] != 1)) {
        MLA_UNROLL
        for (Sums& sums : sums_) sums.scale_rows(ratios);
      }
      weights.scale_rows({scales_[0].factor(), scales_[1].factor()});
    }
  }

  // The factor that undoes fit().
  MLA_DEVICE float inverse_scale(int half) const { return scales_[half].inverse(); }

  // Issues sums += weights * rows.
  MLA_DEVICE void add(const PairOperand& weights, const RowTile<kCols, kBoxRows>& rows) {
    wgmma_fence();
    MLA_UNROLL
    for (int i = 0; i < kPairSteps * kTiles; ++i)
      mma_add<T, true>(sums_[i % kTiles], weights[i / kTiles],
                       rows.down(i / kTiles, i % kTiles * kTileCols / kAtomCols));
    wgmma_commit();
  }

  MLA_DEVICE void pin() {
    MLA_UNROLL
    for (Sums& sums : sums_) sums.pin();
  }

  // Writes one of the thread's rows, or zeros unless it `is_live`. The last atom has `last_cols`
  // columns, which follow the `cols` of the others. Returns whether the thread's values were
  // finite.
  MLA_DEVICE bool store(int half, float factor, bool is_live, char* row, int cols, int last_cols) {
    constexpr int kAtoms = kCols / kAtomCols;
    constexpr int kAtomValues = 2 * Accumulator<kAtomCols>::kPerRow;
    bool is_finite = true;
    MLA_UNROLL
    for (int atom = 0; atom < kAtoms; ++atom) {
      Accumulator<kAtomCols> own;
      MLA_UNROLL
      for (int i = 0; i < kAtomValues; ++i) {
        const int index = atom * kAtomValues + i;
        own.values[i] =
            is_live ? sums_[index / (2 * Sums::kPerRow)].values[index % (2 * Sums::kPerRow)] : 0;
      }
      is_finite &= own.is_finite(half);
      const int first = atom + 1 < kAtoms ? atom * kAtomCols : cols;
      own.store_row<T>(half, factor * inverse_scale(half), row + first * kValueBytes,
                       atom + 1 < kAtoms ? cols - first : last_cols);
    }
    return is_finite;
  }

 private:
  // The columns of one wgmma. Each starts on an atom.
  static constexpr int kTileCols = kCols % 128 == 0 ? 128 : kAtomCols;
  static constexpr int kTiles = kCols / kTileCols;
  using Sums = Accumulator<kTileCols>;

  Sums sums_[kTiles];
  OperandScale<T> scales_[2];
};

template <class T, class Shape>
class Consumer {
 public:
  // `member` is this consumer's index within its pipeline.
  MLA_DEVICE Consumer(const AttentionBackward& b, Shape::Pipeline& pipeline, int member)
      : b_(b), p_(b.p), pipeline_(pipeline), member_(member), query_sums_(b, pipeline) {}

  MLA_DEVICE void mainloop() {
    for (;; parity_ ^= 1) {
      pipeline_.resident.full[member_].wait(parity_);
      if (uniform(item().rows) < 0) break;
      prologue();
      for (bool is_first = true, is_last = false; !is_last; is_first = false) {
        pipeline_.score_ring.full[score_.index].wait(score_.parity);
        const Label& label = pipeline_.labels[score_.index];
        const int kind = uniform(label.kinds[member_]);
        is_last = uniform(label.is_last ? 1 : 0) != 0;
        if (kind == Label::kHidden) {
          await_values();
          release_values();
          release_resident(is_last);
        } else if constexpr (Shape::kByKeys && Shape::kHoldsBoth) {
          overlap_queries(kind == Label::kMasked);
        } else if constexpr (Shape::kByKeys) {
          take_queries(kind == Label::kMasked, is_last);
        } else {
          take_keys(kind == Label::kMasked, is_last);
        }
        pipeline_.score_ring.empty[score_.index].arrive();
        score_.advance();
        value_.advance();
        if constexpr (Shape::kSumsQueries) {
          if (kind != Label::kHidden)
            query_sums_.add(unhoisted_member(), is_first, is_last, scores_);
        }
      }
      if constexpr (Shape::kSumsQueries) release_all_resident();
      epilogue();
    }
    if constexpr (Shape::kSumsQueries) wait_for_bulk_reads();
  }

 private:
  static constexpr int kHeldSteps = Shape::kHoldsResident ? Shape::kSteps : 0;
  static constexpr int kScoreSteps = Shape::kScoreSteps;

  // As member_, but opaque to the compiler, which has no registers for the descriptors that it
  // would hoist.
  MLA_DEVICE int unhoisted_member() const {
    int member = member_;
    materialize(member);
    return uniform(member);
  }

  MLA_DEVICE const WorkItem& item() const { return pipeline_.items[member_][parity_]; }

  // Returns the index of one of a thread's two rows among the work item's, or a negative number if
  // the row is padding.
  MLA_DEVICE int row(int half) const {
    const int thread = unhoisted_thread_in_group();
    return thread / kWarpLanes * kWarpRows + half * kBandRows + thread % kWarpLanes / 4 +
           item().rows - kBoxRows;
  }

  MLA_DEVICE RowIndex locate(int half) const {
    return {item().first.outer, item().first.token + row(half), item().first.head};
  }

  MLA_DEVICE void await_values() { pipeline_.value_ring.full[value_.index].wait(value_.parity); }
  MLA_DEVICE void release_values() { pipeline_.value_ring.empty[value_.index].arrive(); }
  MLA_DEVICE void release_resident([[maybe_unused]] bool is_last) {
    if constexpr (!Shape::kHoldsResident && !Shape::kSumsQueries)
      pipeline_.resident.empty[member_].arrive_if(is_last);
  }

  // For d_q, each consumer reads the keys of all. The producer refills the first stage first, so
  // this order keeps a consumer from arriving twice in one phase.
  MLA_DEVICE void release_all_resident() {
    MLA_UNROLL
    for (int member = Shape::kPipelineConsumers - 1; member >= 0; --member)
      pipeline_.resident.empty[member].arrive();
  }

  MLA_DEVICE void prologue() {
    const int thread = unhoisted_thread_in_group();
    const int lane = thread % kWarpLanes;
    const int own_row = thread / kWarpLanes * kWarpRows + lane % kWarpRows;
    MLA_UNROLL
    for (int step = 0; step < kHeldSteps; ++step) {
      const auto& atom =
          step < kScoreSteps
              ? pipeline_.resident_scores[member_].columns[step / kAtomSteps]
              : pipeline_.resident_values[member_].columns[(step - kScoreSteps) / kAtomSteps];
      held_[step] = load_fragment(fragment_address(atom, own_row, lane, step % kAtomSteps));
    }
    if constexpr (Shape::kHoldsResident) pipeline_.resident.empty[member_].arrive();
    MLA_UNROLL
    for (int half = 0; half < 2; ++half) {
      if constexpr (Shape::kPass == Pass::kStatistics) sums_[half] = {};
      if constexpr (Shape::kPass == Pass::kQueries)
        factors_[half] = row(half) >= 0 ? b_.factors[b_.row_number(locate(half))] : RowFactors{};
    }
    if constexpr (Shape::kSumsScoreParts) d_score_part_.clear();
    if constexpr (Shape::kByKeys) d_value_part_.clear();  // its scale serves P even with no d_v
  }

  // Issues the product of one part of the resident rows with that of the streamed ones. The part's
  // steps count from kFirst among those of both parts.
  template <int kFirst, class Tile>
  MLA_DEVICE void multiply(Pairs& product, const Tile& resident, const Tile& streamed) {
    wgmma_fence();
    MLA_UNROLL
    for (int step = 0; step < Tile::kAtoms * kAtomSteps; ++step) {
      const auto issue = [&](const auto& own) {
        step == 0 ? mma_assign<T>(product, own, streamed.across(step))
                  : mma_add<T>(product, own, streamed.across(step));
      };
      if constexpr (Shape::kHoldsResident) {
        issue(held_[kFirst + step]);
      } else {
        issue(resident.across(step));
      }
    }
    wgmma_commit();
  }

  MLA_DEVICE void issue_scores() {
    multiply<0>(scores_, pipeline_.resident_scores[unhoisted_member()],
                pipeline_.scores[score_.index]);
  }

  MLA_DEVICE void issue_dp(Pairs& dp) {
    multiply<kScoreSteps>(dp, pipeline_.resident_values[unhoisted_member()],
                          pipeline_.values[value_.index]);
  }

  MLA_DEVICE static void round(const Pairs& pairs, PairOperand& operand) {
    MLA_UNROLL
    for (int step = 0; step < kPairSteps; ++step) operand[step] = pairs.fragment<T>(step);
    pin(operand);
  }

  MLA_DEVICE static void pin(PairOperand& operand) {
    MLA_UNROLL
    for (int i = 0; i < 4 * kPairSteps; ++i) materialize(operand[i / 4].words[i % 4]);
  }

  // Returns what round() made of Pairs::values[index].
  MLA_DEVICE static float rounded(const PairOperand& operand, int index) {
    return T::decode(
        static_cast<uint16_t>(operand[index / 8].words[index % 8 / 2] >> index % 2 * 16));
  }

  // ---- Resident queries

  MLA_DEVICE void take_keys(bool is_masked, bool is_last) {
    issue_scores();
    await_values();
    issue_dp(dp_);
    if constexpr (Shape::kPass == Pass::kQueries) {
      wgmma_wait<1>();
      scores_.pin();
      if (is_masked) hide_keys(false);
      MLA_UNROLL
      for (int i = 0; i < 2 * Pairs::kPerRow; ++i)
        scores_.values[i] = factors_[i / 2 % 2].exponent.weight(scores_.values[i], p_.scale_log2);
      scores_.pin();
    }
    wgmma_wait();
    scores_.pin();
    dp_.pin();
    release_values();
    release_resident(is_last);
    if constexpr (Shape::kPass == Pass::kQueries) {
      add_keys();
    } else {
      if (is_masked) hide_keys(true);
      MLA_UNROLL
      for (int half = 0; half < 2; ++half) sums_[half].add(scores_, dp_, half, p_.scale_log2);
    }
  }

  MLA_DEVICE void hide_keys(bool clears_dp) {
    const Span keys = pipeline_.labels[score_.index].rows;
    const int first = keys.end - kBoxRows;
    MLA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int token = item().first.token + max(row(half), 0);
      const int begin = max(item().visibility.begin(p_.mask, token), keys.begin);
      const uint64_t seen =
          low_bits(item().visibility.end(p_.mask, token) - first) & ~low_bits(begin - first);
      scores_.hide(half, 0, seen);
      if (clears_dp) dp_.hide(half, 0, seen, 0);
    }
  }

  // A row's dS sums to about 0, so what its keys have in common cancels in d_q. The rounding of dS
  // would not, and a second term makes up for that.
  MLA_DEVICE void add_keys() {
    MLA_UNROLL
    for (int i = 0; i < 2 * Pairs::kPerRow; ++i)
      dp_.values[i] = factors_[i / 2 % 2].mean.d_score(scores_.values[i], dp_.values[i]);
    d_score_part_.fit(dp_);
    PairOperand terms[2];
    round(dp_, terms[0]);
    const auto& keys = pipeline_.scores[score_.index];
    if (b_.is_fast) {
      d_score_part_.pin();
      d_score_part_.add(terms[0], keys);
    } else {
      MLA_UNROLL
      for (int i = 0; i < 2 * Pairs::kPerRow; ++i) dp_.values[i] -= rounded(terms[0], i);
      round(dp_, terms[1]);
      d_score_part_.pin();
      d_score_part_.add(terms[0], keys);
      d_score_part_.add(terms[1], keys);
    }
    wgmma_wait();
    d_score_part_.pin();
  }

  // ---- Resident keys

  // S, P, dP and dS take turns in one accumulator and one operand, which leaves the registers for
  // d_k and d_v.
  MLA_DEVICE void take_queries(bool is_masked, bool is_last) {
    const QueryColumns& columns = pipeline_.columns[score_.index];
    issue_scores();
    wgmma_wait();
    scores_.pin();
    if (is_masked) hide_queries(columns);
    for_each_query(columns.exponents, [&](int index, RowFactors::Exponent exponent) {
      if constexpr (Shape::kSumsQueries) exponent.top = 0;
      scores_.values[index] = exponent.weight(scores_.values[index], p_.scale_log2);
    });
    d_value_part_.fit(scores_);
    PairOperand weights;
    round(scores_, weights);

    await_values();
    if constexpr (Shape::kSumsValueParts) {
      d_value_part_.pin();
      d_value_part_.add(weights, pipeline_.values[value_.index]);
    }
    if constexpr (Shape::kNeedsDp) issue_dp(scores_);
    wgmma_wait();
    scores_.pin();
    if constexpr (Shape::kSumsValueParts) d_value_part_.pin();
    release_values();
    release_resident(is_last);
    if constexpr (Shape::kSumsScoreParts) {
      // Otherwise the compiler unpacks the weights early, into registers that there are not.
      pin(weights);
      for_each_query(columns.means, [&](int index, RowFactors::Mean mean) {
        const float weight = rounded(weights, index) * d_value_part_.inverse_scale(index / 2 % 2);
        scores_.values[index] = d_score(mean, weight, scores_.values[index]);
      });
      d_score_part_.fit(scores_);
      round(scores_, weights);
      d_score_part_.pin();
      d_score_part_.add(weights, pipeline_.scores[score_.index]);
      share_d_scores(weights);
      wgmma_wait();
      d_score_part_.pin();
    }
  }

  // As take_queries(), with kHoldsBoth. Each product runs during a step that does not need it.
  MLA_DEVICE void overlap_queries(bool is_masked) {
    const QueryColumns& columns = pipeline_.columns[score_.index];
    issue_scores();
    await_values();
    issue_dp(dp_);
    // Smem reads are slow while wgmmas run, so they come before each wait.
    const auto offsets = of_own_queries(columns.exponents, &RowFactors::Exponent::offset);
    wgmma_wait<1>();
    scores_.pin();
    if (is_masked) hide_queries(columns);
    MLA_UNROLL
    for (int i = 0; i < 2 * Pairs::kPerRow; ++i)
      scores_.values[i] =
          fast_exp2(fmaf(scores_.values[i], p_.scale_log2, offsets.at[query_of(i)]));
    PairOperand weights;
    round(scores_, weights);
    d_value_part_.pin();
    d_value_part_.add(weights, pipeline_.values[value_.index]);

    const auto means = of_own_queries(columns.means, &RowFactors::Mean::dp);
    wgmma_wait<1>();
    dp_.pin();
    MLA_UNROLL
    for (int i = 0; i < 2 * Pairs::kPerRow; ++i)
      dp_.values[i] = scores_.values[i] * (dp_.values[i] - means.at[query_of(i)]);
    PairOperand d_scores;
    round(dp_, d_scores);
    d_score_part_.pin();
    d_score_part_.add(d_scores, pipeline_.scores[score_.index]);
    share_d_scores(d_scores);
    wgmma_wait();
    d_value_part_.pin();
    d_score_part_.pin();
    release_values();
  }

  // Returns which of the thread's queries Pairs::values[index] belongs to.
  MLA_DEVICE static constexpr int query_of(int index) { return index / 4 * 2 + index % 2; }

  template <class Item>
  MLA_DEVICE static Vector<float, Pairs::kPerRow> of_own_queries(const Item (&items)[kBoxRows],
                                                                 float Item::* field) {
    Vector<float, Pairs::kPerRow> own;
    for_each_query(items, [&](int index, Item item) { own.at[query_of(index)] = item.*field; });
    return own;
  }

  // The factors of Pass::kAll have no `top` and no `shift`: see RowFactors::folded().
  MLA_DEVICE static float d_score(RowFactors::Mean mean, float weight, float dp) {
    return Shape::kSumsQueries ? weight * (dp - mean.dp) : mean.d_score(weight, dp);
  }

  MLA_DEVICE void share_d_scores([[maybe_unused]] const PairOperand& d_scores) {
    if constexpr (Shape::kSumsQueries)
      query_sums_.put(unhoisted_member(), item().first.outer, uniform(item().rows),
                      pipeline_.labels[score_.index], d_scores);
  }

  // Calls `visit` with each index of Pairs::values, and the item of its query.
  template <class Item>
  MLA_DEVICE static void for_each_query(const Item (&items)[kBoxRows], auto visit) {
    const auto* own = reinterpret_cast<const Vector<Item, 2>*>(items) + unhoisted_lane_index() % 4;
    MLA_UNROLL
    for (int first = 0; first < 2 * Pairs::kPerRow; first += 4) {
      const Vector<Item, 2> two = own[first];
      MLA_UNROLL
      for (int i = 0; i < 4; ++i) visit(first + i, two.at[i % 2]);
    }
  }

  MLA_DEVICE void hide_queries(const QueryColumns& columns) {
    const int first_key = member_ * kBoxRows + row(0);
    for_each_query(columns.spans, [&](int index, Vector<uint8_t, 2> span) {
      const int key = first_key + index / 2 % 2 * kBandRows;
      const Span seen{span.at[0], span.at[1]};
      if (key < seen.begin || key >= seen.end) scores_.values[index] = -kInfinity;
    });
  }

  // ---- The results

  MLA_DEVICE void epilogue() {
    bool is_finite = true;
    MLA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const bool exists = row(half) >= 0;
      const bool is_live = !Shape::kListed || row(half) < item().live;
      if constexpr (Shape::kPass == Pass::kStatistics) sums_[half].finish(b_, locate(half), exists);
      if constexpr (Shape::kSumsScoreParts) {
        const Tensor& to = Shape::kByKeys ? b_.d_keys[KeySums::kKey] : b_.d_q;
        const int width = exists ? p_.d_qk : 0;
        const int cols = min(main_key_cols(p_, Shape::kDqk), width);
        is_finite &= d_score_part_.store(half, p_.scale_log2 * kLn2, is_live, to.row(locate(half)),
                                         cols, width - cols);
      }
      if constexpr (Shape::kSumsValueParts) {
        const int width = exists ? p_.d_v : 0;
        const int cols = min(width, Shape::kDv - kAtomCols);
        is_finite &= d_value_part_.store(
            half, 1, is_live, b_.d_keys[KeySums::kValue].row(locate(half)), cols, width - cols);
      }
    }
    if (!is_finite) reinterpret_cast<Counters*>(b_.scratch)->has_nan = 1;
  }

  const AttentionBackward& b_;
  const Problem& p_;
  Shape::Pipeline& pipeline_;
  int member_;
  QuerySums<Shape> query_sums_;
  int parity_ = 0;  // of the resident stage
  RingCursor<Shape::kScoreSlots> score_;
  RingCursor<Shape::kValueSlots> value_;
  Fragment held_[max(kHeldSteps, 1)];
  Pairs scores_;
  // Each pass uses only some of the rest, and the others take no registers.
  Pairs dp_;
  RowSums sums_[2];
  RowFactors factors_[2];
  Gradient<T, Shape::kDqk> d_score_part_;
  Gradient<T, Shape::kDv> d_value_part_;
};

}  // namespace mla::gpu::hopper::backward
