// The selective scan on the CPU. Each thread takes an even share of all the sequences' channels.
#include <array>

#include "kernels/ops/for_each_item.hpp"
#include "kernels/ops/scan/segments.hpp"

namespace mla::cpu {
namespace {

// Each state takes a span of steps at a time, since b and c are most often contiguous along those.
void scan_channel(const Scan& s, const ScanSequence& own, int channel) {
  constexpr int kSpanSteps = 256;
  const int group = s.group_channels.quotient(channel);
  std::array<float, kMaxScanStates> states;
  for (int state = 0; state < s.states; ++state)
    states[state] = own.initial.read(s.state_index(channel, state));

  struct Step {
    float dt;
    float input;
    float out;
  };
  std::array<Step, kSpanSteps> span;
  for (int first = 0; first < own.steps; first += kSpanSteps) {
    const int count = min(own.steps - first, kSpanSteps);
    for (int i = 0; i < count; ++i) {
      const float dt = s.time_step(own, channel, first + i);
      const float value = own.read(s.u, s.code, 0, channel, first + i);
      span[i] = {dt, dt * value, s.skip(channel) * value};
    }
    for (int state = 0; state < s.states; ++state) {
      const char* b = own.at(s.b, s.code, group, state, first);
      const char* c = own.at(s.c, s.code, group, state, first);
      const int64_t b_step = s.b.step_stride * bits_of(s.code) / 8;
      const int64_t c_step = s.c.step_stride * bits_of(s.code) / 8;
      const float rate = s.rate_log2(channel, state);
      float h = states[state];
      for (int i = 0; i < count; ++i) {
        h = fast_exp2(span[i].dt * rate) * h +
            span[i].input * read_plain(b + i * b_step, 0, s.code);
        span[i].out += h * read_plain(c + i * c_step, 0, s.code);
      }
      states[state] = h;
    }
    for (int i = 0; i < count && s.writes_out(); ++i) {
      write_plain(own.at(s.out, s.out_code, 0, channel, first + i), 0, s.out_code,
                  span[i].out * s.gate(own, channel, first + i));
    }
  }
  for (int state = 0; state < s.states; ++state)
    own.final.write(s.state_index(channel, state), states[state]);
}

void scan_channels(const Scan& s, Device& device) {
  constexpr int kMinUpdates = 4096;
  const int least = max(kMinUpdates / s.steps / s.states, 1);
  share_out(device, s.sequences() * s.channels, least, [&](int begin, int end) {
    for (int index = begin; index < end; ++index) {
      // Ragged requests differ in their steps, so each thread takes some channels of them all.
      const bool is_ragged = s.offsets != nullptr;
      const ScanSequence own = s.sequence(is_ragged ? index % s.sequences() : index / s.channels);
      if (own.exists) scan_channel(s, own, is_ragged ? index / s.sequences() : index % s.channels);
    }
  });
}

void run_scan(const Scan& call, Device& device, void* /*stream*/) {
  scan_in_passes(call, [&](const Scan& s) { scan_channels(s, device); }, ForEachItem{device});
}

}  // namespace

Kernel scan_kernel() {
  return {"cpu_scan", "selective scan: threads", Platform::kCpu, needs_no_loading,
          Steps<Scan>{kPortableScan, run_scan}};
}

}  // namespace mla::cpu
