// The selective scan on the CPU. Each thread takes an even share of all the requests' channels.
#include <array>

#include "kernels/ops/scan/scan.hpp"
#include "src/runtime/cpu_device.hpp"

namespace mla::cpu {
namespace {

// Each state takes a span of steps at a time, since b and c are contiguous along the steps.
void scan_channel(const Scan& s, int request, int channel) {
  constexpr int kSpanSteps = 256;
  const int group = s.group_channels.quotient(channel);
  const char* u = s.u.row({request, 0, channel});
  const char* delta = s.delta.row({request, 0, s.delta_channels.quotient(channel)});
  std::array<float, kMaxScanStates> states;
  for (int state = 0; state < s.states; ++state)
    states[state] = s.first_state(request, channel, state);

  struct Step {
    float dt;
    float input;
    float out;
  };
  std::array<Step, kSpanSteps> span;
  for (int first = 0; first < s.steps; first += kSpanSteps) {
    const int count = min(s.steps - first, kSpanSteps);
    for (int i = 0; i < count; ++i) {
      const float dt =
          s.time_steps<1>({read_plain(delta, first + i, s.code)}, s.bias(channel)).at[0];
      const float value = read_plain(u, first + i, s.code);
      span[i] = {dt, dt * value, s.skip(channel) * value};
    }
    for (int state = 0; state < s.states; ++state) {
      const char* b = s.b.row({request, group, state});
      const char* c = s.c.row({request, group, state});
      const float rate = s.rate_log2(channel, state);
      float h = states[state];
      for (int i = 0; i < count; ++i) {
        h = fast_exp2(span[i].dt * rate) * h + span[i].input * read_plain(b, first + i, s.code);
        span[i].out += h * read_plain(c, first + i, s.code);
      }
      states[state] = h;
    }
    for (int i = 0; i < count; ++i)
      write_plain(s.out.row({request, 0, channel}), first + i, s.out_code, span[i].out);
  }
  for (int state = 0; state < s.states && s.final_state != nullptr; ++state)
    s.final_state[s.state_index(request, channel, state)] = states[state];
}

void scan_channels(const Scan& s, Device& device, void* /*stream*/) {
  constexpr int kMinUpdates = 4096;
  const int least = max(kMinUpdates / s.steps / s.states, 1);
  share_out(device, s.batch * s.channels, least, [&](int begin, int end) {
    for (int index = begin; index < end; ++index)
      scan_channel(s, index / s.channels, index % s.channels);
  });
}

}  // namespace

Kernel scan_kernel() {
  return {"cpu_scan", "selective scan: threads", Platform::kCpu, needs_no_loading,
          Steps<Scan>{kPortableScan, scan_channels}};
}

}  // namespace mla::cpu
