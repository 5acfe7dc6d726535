#include "src/runtime/cpu_quota.hpp"

#include <algorithm>
#include <fstream>
#include <limits>
#include <sstream>

namespace mla {
namespace {

constexpr double kNoQuota = std::numeric_limits<double>::infinity();

bool lists_cpu_controller(const std::string& names) {
  return ("," + names + ",").find(",cpu,") != std::string::npos;
}

// Version 2 has "QUOTA PERIOD" or "max PERIOD" in one file. Version 1 has two files, and -1 for no
// quota.
double quota_in(const std::string& folder) {
  double quota = 0;
  double period = 0;
  std::ifstream(folder + "/cpu.max") >> quota >> period;
  std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
  std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  return quota > 0 && period > 0 ? quota / period : kNoQuota;
}

// The process's cgroup in the version 2 hierarchy, or in the version 1 hierarchy of the CPU
// controller. A line of the file is "ID:CONTROLLERS:PATH".
std::string own_cgroup(const std::string& root, bool is_version_2) {
  std::ifstream file(root + "/proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(file, id, ':') &&
                                          std::getline(file, controllers, ':') &&
                                          std::getline(file, path);) {
    if (is_version_2 ? controllers.empty() : lists_cpu_controller(controllers)) return path;
  }
  return {};
}

}  // namespace

double cpu_quota(const std::string& root) {
  double cores = kNoQuota;
  std::ifstream mounts(root + "/proc/self/mountinfo");
  // A line is "ID PARENT DEVICE TOP MOUNT_POINT ... - TYPE SOURCE OPTIONS"; see proc(5).
  for (std::string line; std::getline(mounts, line);) {
    std::string unused;
    std::string top;
    std::string mount_point;
    std::string type;
    std::string options;
    std::istringstream(line) >> unused >> unused >> unused >> top >> mount_point;
    std::istringstream(line.substr(line.find(" - ") + 1)) >> unused >> type >> unused >> options;
    if (type != "cgroup2" && !(type == "cgroup" && lists_cpu_controller(options))) continue;

    // A container mounts only its own part of the hierarchy, from `top` down.
    std::string path = own_cgroup(root, type == "cgroup2");
    if (top != "/") path = path.starts_with(top) ? path.substr(top.size()) : "";
    const std::string base = root + mount_point;
    for (size_t end = path.size(); end != std::string::npos; end = path.rfind('/')) {
      path.resize(end);
      cores = std::min(cores, quota_in(base + path));
    }
  }
  return cores;
}

}  // namespace mla
