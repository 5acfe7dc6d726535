// Calls recorded once and run many times: a graph on a GPU, the calls themselves on the CPU.
#pragma once

#include <functional>
#include <optional>

#include "src/harness/client.hpp"

namespace mla::harness {

// Runs the recorded calls, waits for them, and returns the seconds that they took.
using Replay = std::function<double()>;

// `calls` must use the client's stream.
Replay record(const Client& client, const std::function<void()>& calls);

// What a device can do in a second at its highest clocks, by its own attributes.
struct Peaks {
  double bytes;
  double exponentials;
};

// They are known only for NVIDIA's GPUs.
std::optional<Peaks> peaks_of(const Client& client);

// Of a GPU's memory.
int64_t free_bytes(const Client& client);

// Queues a copy within the device, of the kind that record() can take.
void queue_copy(const Client& client, const Buffer& to, const Buffer& from);

}  // namespace mla::harness
