// How consumers of resident keys also give d_q, in Pass::kAll.
//
// Each consumer leaves its dS of a tile in smem. An atom of that tile's terms of d_q is then one
// product over the keys of both consumers, who take the atoms in turn. That happens a tile later,
// so that neither waits for the other. A slot of dS goes
//   both consumers --term_ring.full--> both consumers --term_ring.empty--> both consumers
// Each warp then stages its rows of the terms in smem, from where TMA adds them to the sums.
#pragma once

#include "kernels/hopper/backward/pipeline.cuh"

namespace mla::gpu::hopper::backward {

template <class Shape>
class QuerySums {
 public:
  MLA_DEVICE QuerySums(const AttentionBackward& b, Shape::Pipeline& pipeline)
      : b_(b), pipeline_(pipeline) {}

  // Takes this consumer's dS of a tile. Its `keys` keys are the last of their tile.
  MLA_DEVICE void put(int member, int request, int keys, const Label& label,
                      const Fragment (&d_scores)[kAtomSteps]) {
    const int slot = static_cast<int>(written_ % kSlots);
    pipeline_.term_ring.empty[slot].wait(static_cast<int>(written_ / kSlots % 2) ^ 1);
    const int thread = unhoisted_thread_in_group();
    const int lane = thread % kWarpLanes;
    auto& tile = pipeline_.d_scores[slot][member].columns[0];
    const int first_row = thread / kWarpLanes * kWarpRows;
    MLA_UNROLL
    for (int step = 0; step < kAtomSteps; ++step)
      store_fragment(fragment_address(tile, first_row + lane % kWarpRows, lane, step),
                     d_scores[step]);
    // The dS of padding may be infinite, which its keys of 0 would not cancel.
    if (keys < kBoxRows) [[unlikely]] {
      __syncwarp();
      MLA_NO_UNROLL
      for (int row = first_row; row < min(first_row + kWarpRows, kBoxRows - keys); ++row)
        reinterpret_cast<uint32_t*>(tile.bytes + row * kAtomRowBytes)[lane] = 0;
    }
    if (member == 0 && thread == 0) {
      const int first = query_sums_row(b_.p, request * b_.p.queries.q_len, label.head);
      pipeline_.term_rows[slot] = {first + label.rows.begin, first + label.rows.end};
    }
    fence_async_proxy();
    pipeline_.term_ring.full[slot].arrive();
    ++written_;
  }

  // Adds this consumer's atoms of the tiles that are due, which after a work item's last tile are
  // all. `terms` is only room for them.
  MLA_DEVICE void add(int member, bool is_first, bool is_last, Accumulator<kAtomCols>& terms) {
    MLA_NO_UNROLL
    for (int behind = is_first ? 1 : kSlots; behind >= (is_last ? 1 : kSlots); --behind)
      add_tile(member, written_ - behind, terms);
  }

 private:
  static constexpr int kSlots = Shape::kTermSlots;

  MLA_DEVICE void add_tile(int member, unsigned tile, Accumulator<kAtomCols>& terms) {
    const int slot = uniform(static_cast<int>(tile % kSlots));
    pipeline_.term_ring.full[slot].wait(static_cast<int>(tile / kSlots % 2));
    MLA_NO_UNROLL
    for (int atom = (member + slot) % kConsumers; atom < Shape::ScoreTile::kAtoms;
         atom += kConsumers) {
      terms.pin();
      wgmma_fence();
      MLA_UNROLL
      for (int i = 0; i < kConsumers * kAtomSteps; ++i)
        mma_add_down<Bf16>(terms, pipeline_.d_scores[slot][i / kAtomSteps].down(i % kAtomSteps, 0),
                           pipeline_.resident_scores[i / kAtomSteps].down(i % kAtomSteps, atom),
                           i > 0);
      wgmma_commit();
      wait_for_bulk_reads();
      wgmma_wait();
      terms.pin();
      add_atom(member, pipeline_.term_rows[slot], atom, terms);
    }
    pipeline_.term_ring.empty[slot].arrive();
  }

  // The queries are the last of the tile's rows.
  MLA_DEVICE void add_atom(int member, Span rows, int atom, Accumulator<kAtomCols>& terms) const {
    const FloatSums sums = query_sums(b_, Shape::kDqk);
    const int thread = unhoisted_thread_in_group();
    const int origin = rows.end - kBoxRows;
    const int first = thread / kWarpLanes * kWarpRows;
    const int own = first + thread % kWarpLanes / 4;
    auto& staged = pipeline_.staged_terms[member];
    __syncwarp();
    MLA_UNROLL
    for (int i = 0; i < 2 * kAtomSteps; ++i)
      staged[own + i % 2 * kBandRows][FloatSums::place(origin + own, i / 2, thread % 4)] =
          FloatSums::own_quad(terms, i % 2, i / 2);
    fence_async_proxy();
    __syncwarp();
    const int begin = uniform(max(first, rows.begin - origin));
    const int count = uniform(first + kWarpRows) - begin;
    const int row = uniform(origin) + begin;
    if (count > 0 && elect_one())
      bulk_add(sums.atom_of(row, atom), smem_address(staged[begin]), count * int{sizeof staged[0]});
  }

  const AttentionBackward& b_;
  Shape::Pipeline& pipeline_;
  unsigned written_ = 0;  // the tiles whose dS this consumer has put
};

}  // namespace mla::gpu::hopper::backward
