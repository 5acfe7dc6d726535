// A kernel table that computes nothing. Each kernel checks what real ones take on trust, and works
// out the furthest addresses, so that UBSan sees any overflow.
#include <array>

#include "kernels/ops/backward/attention.hpp"
#include "kernels/ops/backward/scan.hpp"
#include "kernels/ops/backward/vsa.hpp"
#include "kernels/ops/cache/cache.hpp"
#include "kernels/ops/merge/merge.hpp"
#include "kernels/ops/prepare/prepare.hpp"
#include "kernels/ops/select/select.hpp"
#include "kernels/ops/topk/topk.hpp"
#include "kernels/ops/window/window.hpp"
#include "src/api/checks.hpp"
#include "src/core/kernel_table.hpp"
#include "tests/fuzz/fuzz.hpp"

namespace mla {
namespace {

using fuzz::require;

// A huge call that is valid may take a billion.
void count_launch() {
  if (++fuzz::watch.launches > 20) throw Error(MLA_ERROR_DEVICE, "enough launches");
}

void require_in_workspace(const void* start, int64_t bytes) {
  const uint64_t offset = reinterpret_cast<uintptr_t>(start) - fuzz::watch.workspace;
  require(bytes >= 0 && offset + bytes <= fuzz::watch.workspace_bytes, "it is in the workspace");
}

void require_numbers(std::initializer_list<const void*> arrays, bool are_needed = true) {
  for (const void* array : arrays) {
    require(array != nullptr || !are_needed, "an array is there");
    require(reinterpret_cast<uintptr_t>(array) % sizeof(int32_t) == 0, "an array is aligned");
  }
}

void require_rows(const Tensor& tensor, RowIndex sizes, int alignment) {
  require(tensor.data != nullptr, "a tensor is there");
  const char* last = tensor.row({sizes.outer - 1, sizes.token - 1, sizes.head - 1});
  require((tensor.outer_stride | tensor.token_stride | tensor.head_stride) >= 0, "strides rise");
  const uintptr_t ends =
      reinterpret_cast<uintptr_t>(last) | reinterpret_cast<uintptr_t>(tensor.data);
  require((ends & (alignment - 1)) == 0, "rows are aligned");
}

void require_cache(const QuantizedTensor& rows, const PagedKeys& pages, int heads, bool aligned) {
  require(pages.num_pages > 0 && pages.page_size.value() > 0, "a cache has room");
  require_rows(rows.latent, {pages.num_pages, pages.page_size.value(), heads},
               aligned ? kChunkBytes : max(bits_of(rows.scheme.latent) / 8, 1));
}

RowIndex sizes_of(const Queries& queries, int batch, int heads) {
  require(int64_t{queries.tokens} * heads <= api::kMaxRows, "rows fit an int");
  require_numbers({queries.offsets}, false);
  return queries.offsets != nullptr ? RowIndex{1, queries.tokens, heads}
                                    : RowIndex{batch, queries.q_len, heads};
}

void plan_dry(const Launch& launch) {
  count_launch();
  const Schedule& s = launch.schedule;
  require(s.workers > 0 && s.workers * s.blocks_per_worker <= kPlanBoundaries &&
              s.boundaries != nullptr,
          "a plan fits");
  require(s.groups(launch.problem, {0, launch.problem.queries.tokens}) > 0, "groups fit an int");
}

void attend_dry(const Launch& launch) {
  plan_dry(launch);
  const Problem& p = launch.problem;
  require_in_workspace(launch.schedule.partials,
                       launch.schedule.scratch - launch.schedule.partials);
  require(p.d_qk > 0 && p.d_qk <= kWideDqk && p.d_v > 0 && p.d_v <= kWideDv, "widths have room");
  require(p.scale_log2 > 0 && p.scale_log2 < kInfinity, "the scale is positive");
  if (p.prefix.pass != Pass::kPrefixes) {
    const RowIndex sizes = sizes_of(p.queries, p.batch, p.heads());
    require_rows(p.q.latent, sizes, p.aligned ? kChunkBytes : 1);
    require_rows(p.out, sizes, p.aligned ? kChunkBytes : kValueBytes);
    if (p.lse.data != nullptr) require_rows(p.lse, sizes, sizeof(float));
  }
  if (p.prefix.pass != Pass::kOnly) require_numbers({p.prefix.offsets, p.prefix.lengths});
  if (p.queries.listing == Listing::kBlocks) require_numbers({p.blocks.indices});
  require_numbers({p.sinks, p.blocks.counts, p.blocks.sizes, p.mask.partition.total_lens}, false);
  for (const KeySource& source : std::span(p.sources).first(p.source_count)) {
    const PagedKeys& pages = source.pages;
    if (!p.queries.sparse() || source.selection.holds_positions) {
      require_numbers({pages.lengths, pages.table}, pages.has_table);
      require_numbers({pages.offsets, pages.starts}, false);
    }
    if (p.queries.sparse() && source.selection.topk == 0) continue;
    if (p.queries.sparse()) require_numbers({source.selection.indices.data});
    require_cache(source.rows, pages, p.kv_repeats.quotient(p.kv_heads.value()), p.aligned);
  }
}

void run_dry(const Select& s, Device& /*device*/, void* /*stream*/) {
  count_launch();
  require_rows(s.q.latent, sizes_of(s.queries, s.batch, s.heads), s.aligned ? kChunkBytes : 1);
  require_cache(s.keys, s.pages, 1, s.aligned);
  require_numbers({s.weights.data, s.pages.lengths, s.pages.table, s.scores});
  require(s.max_keys > 0 && s.scores_stride >= s.max_keys, "a row has room");
  require_in_workspace(s.lengths, int64_t{sizeof(int32_t)} * s.rows);
}

void run_dry(const Topk& t, Device& /*device*/, void* /*stream*/) {
  count_launch();
  require_numbers({t.scores, t.indices});
  require(t.rows > 0 && t.k > 0 && t.rows * t.indices_stride >= t.k && t.scores_stride >= t.len,
          "rows have room");
}

void run_dry(const Vsa& v, Device& /*device*/, void* /*stream*/) {
  count_launch();
  const int alignment = v.aligned ? kChunkBytes : kValueBytes;
  require_rows(v.out, {v.batch, v.queries.tokens, v.heads.value()}, alignment);
  require_rows(v.inputs[Vsa::kV], {v.batch, v.keys.tokens, v.heads.value()}, alignment);
  require(v.matrices * (v.queries.count + 2 * v.padded_keys()) > 0, "a grid fits an int");
  require_in_workspace(v.logit_row(0, v.queries.count - 1), v.padded_keys() * int64_t{4});
}

void run_dry(const Scan& s, Device& /*device*/, void* /*stream*/) {
  count_launch();
  require(s.states <= kMaxScanStates && s.batch * s.channels > 0, "the shape fits");
  require_numbers({s.a});
  const int alignment = (s.aligned ? 4 : 1) * bits_of(s.code) / 8;
  require_rows(s.u, {s.batch, 1, s.channels}, alignment);
  require_rows(s.c, {s.batch, s.group_channels.quotient(s.channels), s.states}, alignment);
  require(s.u.step_stride * s.steps > 0 && s.state_stride * s.state_slots > 0,
          "steps and slots follow each other");
  if (s.segments.value() > 1)
    require_in_workspace(s.carries,
                         int64_t{s.batch * s.segments.value() * s.channels} * s.states * 4);
}

void run_dry(const AttentionBackward& b, Device& /*device*/, void* /*stream*/) {
  count_launch();
  const Problem& p = b.p;
  require(b.tasks(1) >= 0, "tasks fit an int");
  require_in_workspace(b.sums.words, b.sums.rows() * b.sums.row_words() * 8);
  if (b.sums.slots > 0)
    require_rows(b.d_keys[KeySums::kKey],
                 {p.sources[0].pages.num_pages, b.sums.page_size, b.kv_heads()}, kValueBytes);
  if (p.queries.tokens == 0) return;
  require_in_workspace(b.rows, int64_t{sizeof(RowGradient)} * p.queries.tokens * p.heads());
  require_rows(b.d_q, sizes_of(p.queries, p.batch, p.heads()), kValueBytes);
}

void run_dry(const VsaBackward& b, Device& /*device*/, void* /*stream*/) {
  count_launch();
  require_rows(b.d_inputs[Vsa::kK], {b.v.batch, b.v.keys.tokens, b.v.heads.value()}, kValueBytes);
  require_in_workspace(b.d_scores, b.query_blocks() * b.v.keys.count * 4);
}

void run_dry(const ScanBackward& b, Device& /*device*/, void* /*stream*/) {
  count_launch();
  require_numbers({b.d_a});
  require_in_workspace(b.checkpoints,
                       b.slots() * b.s.channels * b.s.states * int64_t{sizeof(Checkpoint)});
}

void run_dry(const Append& a, Device& /*device*/, void* /*stream*/) {
  count_launch();
  require(a.slots.exists(), "there are slots");
  require_numbers(
      {a.slots.narrow, a.slots.wide, a.rotation.positions.narrow, a.rotation.positions.wide},
      false);
  require(a.rotation.pairs == 0 || (a.rotation.positions.exists() && a.rotation.cos_sin != nullptr),
          "a rotation has its arrays");
  require_cache(a.cache, a.pages, a.kv_heads.value(), a.aligned);
  require_rows(a.keys.latent, {1, a.kv_heads.quotient(a.rows), a.kv_heads.value()}, kValueBytes);
}

void run_dry(const Gather& g, Device& /*device*/, void* /*stream*/) {
  count_launch();
  require_numbers({g.ranges.offsets, g.pages.table});
  require_cache(g.cache, g.pages, g.kv_heads.value(), g.aligned);
  require_rows(g.out.latent, sizes_of(g.ranges, g.batch, g.kv_heads.value()), kValueBytes);
}

void run_dry(const StateMerge& m, Device& /*device*/, void* /*stream*/) {
  count_launch();
  const RowOrder& rows = m.rows;
  const RowIndex sizes{rows.locate(rows.count).outer, rows.q_len.value(), rows.heads.value()};
  require_rows(m.result.out, sizes, m.aligned ? kChunkBytes : kValueBytes);
  for (const States& input : std::span(m.inputs).first(m.input_count)) {
    require_rows(input.lse, sizes, sizeof(float));
    require(input.count * input.out_step >= 0, "states follow each other");
  }
}

void require_transform(const Prepare& p, const Transform& t) {
  const RowIndex sizes{1, p.tokens, t.heads.value()};
  const int alignment = t.aligned ? kChunkBytes : bits_of(t.code) / 8;
  require_rows(t.pool.exists() ? t.pool.values : t.values, sizes, alignment);
  require(t.turn.first_col >= 0 && t.norm.width <= t.width, "the stages fit the row");
  require(t.turn.width == 0 || (p.positions.exists() && p.cos_sin != nullptr),
          "RoPE has its arrays");
  if (t.slots.exists()) {
    require_cache(t.target, t.pages, t.heads.value(), t.aligned);
  } else {
    require_rows(t.target.latent, sizes, t.aligned ? kChunkBytes : 1);
    if (t.target.scales.data != nullptr) require_rows(t.target.scales, sizes, sizeof(float));
  }
  if (t.head_weights.folded != nullptr) require_rows(t.head_weights.given, sizes, kValueBytes);
  if (!t.pool.exists()) return;
  require_rows(t.pool.gates, sizes, alignment);
  require_numbers({t.pool.state, t.pool.state_indices});
  require(t.width <= kMaxPoolWidth && t.pool.ring.value() >= t.pool.span && p.positions.exists(),
          "a pool has room");
}

template <class Call>
Kernel dry_kernel(Features supports) {
  return {"dry", "", Platform::kCpu, needs_no_loading, Steps<Call>{supports, run_dry, run_dry}};
}

}  // namespace

std::span<const Kernel> kernel_table() {
  const auto tiling = [](const Problem&, const Device&) { return Tiling{64, 132, 8, 2, 1088, 0}; };
  static const std::array table{
      Kernel{"dry", "", Platform::kCpu, needs_no_loading,
             Steps<Problem>{kPortableAttention, nullptr, tiling, plan_dry, attend_dry, nullptr}},
      dry_kernel<Select>(kPortableSelect),
      dry_kernel<Topk>(kPortableTopk),
      Kernel{"dry", "", Platform::kCpu, needs_no_loading,
             Steps<Vsa>{kPortableVsa, run_dry, run_dry, run_dry}},
      dry_kernel<Scan>(kPortableScan),
      Kernel{"dry", "", Platform::kCpu, needs_no_loading,
             Steps<AttentionBackward>{kPortableBackward, run_dry}},
      dry_kernel<VsaBackward>(kPortableVsa),
      dry_kernel<ScanBackward>(kPortableScan)};
  return table;
}

void cpu::append(const Append& a, Device& device, void* stream) { run_dry(a, device, stream); }
void cpu::gather(const Gather& g, Device& device, void* stream) { run_dry(g, device, stream); }
void cpu::prepare(const Prepare& p, Device& /*device*/, void* /*stream*/) {
  count_launch();
  for (const Transform& t : std::span(p.transforms).first(p.count)) require_transform(p, t);
}

void cpu::list_window(const WindowLists& lists, Device& /*device*/, void* /*stream*/) {
  count_launch();
  require_numbers({lists.pages.lengths, lists.pages.table});
  require_numbers({lists.second_kv_lens}, lists.second_size > 0);
  require_in_workspace(lists.second_positions, int64_t{sizeof(int32_t)} * lists.second_size);
}

void cpu::merge_states(const StateMerge& m, Device& device, void* stream) {
  run_dry(m, device, stream);
}

}  // namespace mla
