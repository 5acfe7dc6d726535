// Timing the backward passes, each beside its forward call.
#include <numeric>

#include "src/cli/rotation.hpp"
#include "src/harness/gradient_case.hpp"

namespace mla::cli {
namespace {

// Returns a sampling that leaves about `wanted` of d_out's rows, and meets every head and channel.
int sampling_for(int64_t rows, int inner_size, double wanted) {
  auto sampling = static_cast<int>(static_cast<double>(rows) / std::max(wanted, 2.0)) + 1;
  while (std::gcd(sampling, inner_size) != 1) ++sampling;
  return sampling;
}

// `make(sampling)` gives a backward case. The check needs a d_out that is mostly 0, which kernels
// may take faster, so another case is timed.
template <class Forward, class Make>
void time_gradients(const harness::Client& client, const Forward& on_host, const Forward& on_device,
                    Make make, int sampling, Timing& timing) {
  auto sampled = make(sampling);
  sampled.args.forward = &on_device;
  timing.kernel = sampled.needs(client).kernel;
  timing.workspace_bytes = sampled.needs(client).workspace_bytes;
  {
    harness::OnDevice device(client, sampled);
    device.run();
    device.download_results(sampled);
  }
  timing.accuracy = harness::measure(sampled.expected(on_host));

  auto full = make(1);
  full.args.forward = &on_device;
  timing.yardstick = {"its forward call", timing.seconds};
  timing.seconds = Rotation(client, full, 1).time_whole(full);
  // Five products where the forward call has two, and every array has a gradient.
  timing.work.flops *= 2.5;
  timing.work.bytes *= 2;
}

}  // namespace

Timing time_backward(const harness::Client& client, const Workload& workload, Timing forward) {
  constexpr double kCheckedPairs = 2e5;
  const harness::Shape& shape = workload.shape;
  if (!forward.accuracy.passed()) return forward;
  if (workload.operation == Operation::kScan) {
    const harness::ScanCase host(workload.scan);
    harness::OnDevice device(client, host);
    device.run();
    const mla_scan_args& a = host.args;
    time_gradients(
        client, a, device.args,
        [&](int sampling) { return harness::ScanGradients(host, shape.layout, sampling); },
        sampling_for(int64_t{a.batch} * a.channels, a.channels, kCheckedPairs / a.steps), forward);
    return forward;
  }
  const int64_t rows = std::ssize(shape.kv_lens) * shape.q_len * shape.heads;
  const int sampling = sampling_for(
      rows, shape.heads, kCheckedPairs / Work::most_keys(shape, std::ranges::max(shape.kv_lens)));
  if (workload.operation == Operation::kVsa) {
    harness::VsaCase host(video_shape_of(shape));
    harness::OnDevice device(client, host);
    device.run();
    device.download_results(host);
    time_gradients(
        client, host.args, device.args,
        [&](int each) { return harness::VsaGradients(host, shape.layout, each); }, sampling,
        forward);
    return forward;
  }
  harness::RandomCase host(shape);
  const harness::DeviceCase device(client, host);
  device.attend();
  time_gradients(
      client, host.bind_host(), device.args,
      [&](int each) { return harness::PrefillGradients(host, shape.layout, false, each); },
      sampling, forward);
  return forward;
}

}  // namespace mla::cli
