// Timing token selection, Video Sparse Attention and the scan, each beside its yardstick.
#include <numeric>

#include "src/cli/rotation.hpp"
#include "src/harness/replay.hpp"
#include "src/harness/scan_case.hpp"
#include "src/harness/select_case.hpp"
#include "src/harness/vsa_case.hpp"

namespace mla::cli {
namespace {

Timing time_select(const harness::Client& client, const harness::Shape& shape, const char* kernel) {
  constexpr int kCheckedTokens = 8;
  const double keys = std::accumulate(shape.kv_lens.begin(), shape.kv_lens.end(), 0.0);
  const double tokens = 1.0 * shape.q_len * static_cast<double>(shape.kv_lens.size());
  harness::Shape dense = shape;
  dense.topk = dense.d_v = 0;
  Timing timing;
  timing.work = Work(dense, shape.kv_lens);
  const double scores = 4 * tokens * std::ranges::max(shape.kv_lens);
  const int count = count_copies(client, timing.work.bytes + scores, timing.work.bytes);

  harness::SelectCase host(shape);
  host.args.kernel = kernel;
  timing.kernel = host.needs(client).kernel;
  timing.workspace_bytes = host.needs(client).workspace_bytes;
  timing.seconds = Rotation(client, host, count).time_whole(host);
  timing.accuracy = host.measure(timing.kernel, kCheckedTokens);
  if (const auto peaks = harness::peaks_of(client); peaks && shape.q_len == 1)
    timing.yardstick = {"reading its keys at memory's peak rate",
                        keys * Work::token_bytes(shape) / peaks->bytes};
  return timing;
}

Timing time_vsa(const harness::Client& client, const harness::Shape& shape, const char* kernel) {
  constexpr int kCheckedQueries = 16;
  Timing timing;
  timing.work = Work(shape, shape.kv_lens);
  const int count = count_copies(client, 1.5 * timing.work.bytes, timing.work.bytes);
  harness::VsaCase host(video_shape_of(shape));
  host.args.kernel = kernel;
  timing.kernel = host.needs(client).kernel;
  timing.workspace_bytes = host.needs(client).workspace_bytes;
  Rotation copies(client, host, count);
  timing.seconds = copies.time_whole(host);
  timing.accuracy = host.measure(kCheckedQueries);
  timing.yardstick = {"its block-sparse stage", copies.time([&](const harness::VsaCall& call,
                                                                const harness::Buffer& workspace) {
                        call.attend_sparsely(client, workspace);
                      })};
  return timing;
}

Timing time_scan(const harness::Client& client, const harness::ScanShape& shape) {
  constexpr int kCheckedSteps = 1 << 16;  // of a request
  const double steps = 1.0 * shape.batch * shape.steps;
  const double updates = steps * shape.channels * shape.states;
  Timing timing;
  timing.work.flops = 6 * updates;
  timing.work.bytes =
      steps * (3.0 * shape.channels + 2 * shape.states) * harness::alignment_of(shape.format) +
      (2.0 * shape.batch + 1) * shape.channels * shape.states * sizeof(float);
  const int count = count_copies(client, timing.work.bytes, timing.work.bytes);
  harness::ScanCase host(shape);
  timing.kernel = host.needs(client).kernel;
  timing.workspace_bytes = host.needs(client).workspace_bytes;
  timing.seconds = Rotation(client, host, count).time_whole(host);
  timing.accuracy = host.measure(kCheckedSteps / shape.steps + 1);
  if (const auto peaks = harness::peaks_of(client)) {
    const Yardstick memory{"moving its bytes at memory's peak rate",
                           timing.work.bytes / peaks->bytes};
    const Yardstick exponentials{"its exponentials at their peak rate",
                                 updates / peaks->exponentials};
    timing.yardstick = memory.seconds > exponentials.seconds ? memory : exponentials;
  }
  return timing;
}

}  // namespace

harness::VsaShape video_shape_of(const harness::Shape& shape) {
  return {.batch = static_cast<int>(shape.kv_lens.size()),
          .heads = shape.heads,
          .d = shape.d_qk,
          .q_len = shape.q_len,
          .kv_len = shape.kv_lens[0],
          .topk = shape.block_list,
          .format = shape.format};
}

Timing time_operator(const harness::Client& client, const Workload& workload, const char* kernel) {
  if (workload.operation == Operation::kPrepare) return time_prepare(client, workload.prepare);
  if (workload.operation == Operation::kLayer) return time_layer(client, workload.shape, kernel);
  if (workload.operation == Operation::kScan) return time_scan(client, workload.scan);
  return (workload.operation == Operation::kSelect ? time_select : time_vsa)(client, workload.shape,
                                                                             kernel);
}

}  // namespace mla::cli
