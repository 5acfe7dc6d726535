// What mla_scan means, for one channel of one request. Every pointer is on the host.
#pragma once

#include <mla/scan.h>

#include <vector>

namespace mla::reference {

struct Scanned {
  std::vector<double> out;
  std::vector<double> state;
};

Scanned scan(const mla_scan_args& args, int request, int channel);

// What the outputs hold. The state is empty if the call has no final one.
Scanned stored_scan(const mla_scan_args& args, int request, int channel);

}  // namespace mla::reference
