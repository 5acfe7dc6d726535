#include "src/api/query_copy.hpp"

#include "kernels/common/numeric/alignment.hpp"
#include "kernels/ops/align/aligned_queries.hpp"

namespace mla::api {
namespace {

int64_t copied_row_bytes(const Problem& p) {
  return round_up(p.d_qk * bits_of(p.q.scheme.latent) / 8, kChunkBytes);
}

}  // namespace

bool has_aligned_rows(const Problem& p) {
  return (p.d_qk | p.d_v) % kChunkValues == 0 && is_aligned(p.q) && is_aligned(p.out) &&
         is_aligned(p.sources[0].rows) && is_aligned(p.sources[1].rows) && is_aligned(p.values);
}

size_t query_copy_bytes(const Context& context, const Problem& p) {
  if (p.aligned || context.row_kernels().align_queries == nullptr || p.q.format == Format::kFloat ||
      !with_query_copy(p, nullptr).aligned)
    return 0;
  return int64_t{p.queries.tokens} * p.heads() * copied_row_bytes(p);
}

Problem with_query_copy(Problem p, char* room) {
  p.q.latent = p.packed_rows(room, copied_row_bytes(p));
  p.q.rope = {};
  p.q.rope_col = p.d_qk;
  p.aligned = has_aligned_rows(p);
  return p;
}

void copy_queries(const Context& context, const Problem& given, const Problem& copied,
                  void* stream) {
  const AlignedQueries copy{given.q, copied.q.latent, given.row_order(), given.d_qk};
  const DeviceScope scope(context.device(), stream);
  context.row_kernels().align_queries(copy, context.device(), stream);
}

}  // namespace mla::api
