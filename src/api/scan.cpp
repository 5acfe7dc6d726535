// The entry points of the selective scan.
#include "src/api/describe_scan.hpp"
#include "src/api/needs.hpp"
#include "src/api/workspace.hpp"

using namespace mla;
using namespace mla::api;

namespace {

// Gives the segments their arrays in `workspace`, if there is one, and returns its size.
size_t place_segments(Scan& s, void* workspace) {
  if (s.segments.value() == 1) return 0;
  const int64_t rows = int64_t{s.batch} * s.segments.value() * s.channels;
  WorkspaceArrays arrays(workspace);
  arrays.take(s.carries, rows, s.states);
  arrays.take(s.segment_times, rows);
  return arrays.bytes();
}

}  // namespace

mla_status mla_scan_query(mla_context* context, const mla_scan_args* args, mla_call_info* info) {
  return guarded(__func__, [&] {
    const Context& ctx = open(context);
    Scan scan = describe_scan(read_struct("args", args), false, ctx.device().faults());
    answer_query(ctx, scan, nullptr, 0, place_segments(scan, nullptr), info);
  });
}

mla_status mla_scan(mla_context* context, const mla_scan_args* args, void* stream) {
  return guarded(__func__, [&] {
    const Context& ctx = open(context);
    const mla_scan_args a = read_struct("args", args);
    Scan scan = describe_scan(a, true, ctx.device().faults());
    if (scan.batch == 0) return;
    if (const size_t bytes = place_segments(scan, nullptr); bytes > 0) {
      require_buffer("mla_scan_query", "workspace", a.workspace, a.workspace_bytes, bytes);
      place_segments(scan, a.workspace);
    }
    const DeviceScope scope(ctx.device(), stream);
    ctx.select(scan).on<Scan>().run(scan, ctx.device(), stream);
  });
}
