// Timing copies of an operator's call in turn, so that no cache of the device holds their data.
#pragma once

#include <deque>

#include "src/cli/timing.hpp"
#include "src/harness/operator_case.hpp"

namespace mla::cli {

// As in a server, they take turns with one workspace.
template <class Call>
class Rotation {
 public:
  Rotation(const harness::Client& client, const harness::OnHost<Call>& host, int count)
      : client_(client) {
    for (int index = 0; index < count; ++index) copies_.emplace_back(client, host);
  }

  template <class Run>
  double time(Run run) {
    const auto count = static_cast<int>(copies_.size());
    return time_calls(client_, count,
                      [&](int index) { run(copies_[index % count], copies_[0].workspace); });
  }

  // Queues the call on the copy whose turn it is.
  void queue(int turn) {
    harness::check(copies_[turn % copies_.size()].call(client_, copies_[0].workspace));
  }

  void download_results(harness::OnHost<Call>& host) const {
    copies_.back().download_results(host);
  }

  // Leaves the results in `host`.
  double time_whole(harness::OnHost<Call>& host) {
    const double seconds =
        time_calls(client_, static_cast<int>(copies_.size()), [&](int turn) { queue(turn); });
    download_results(host);
    return seconds;
  }

 private:
  const harness::Client& client_;
  std::deque<harness::OnDevice<Call>> copies_;
};

}  // namespace mla::cli
