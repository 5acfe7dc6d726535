// What the kernel table needs from a kernel.
#pragma once

#include <string>
#include <variant>

#include "kernels/common/features.hpp"
#include "kernels/common/scheduler/plan.hpp"
#include "src/runtime/device.hpp"

namespace mla {

// The shape of a kernel's launch, from which the core derives a Schedule.
struct Tiling {
  int block_rows;             // query rows in one block's tile
  int blocks;                 // blocks that are resident at once; at most kPlanBoundaries
  int max_blocks_per_worker;  // the most blocks that gain by sharing their KV tiles
  int work_item_cost;         // see Schedule::work_item_cost; at least 1
  size_t partial_bytes;       // bytes in one row of a partial result
  size_t scratch_bytes;       // bytes of workspace for each block, a multiple of 64
  // Blocks that may idle at no cost, since the rest saturate memory bandwidth.
  int spare_blocks = 0;
  // The largest block_rows that other lengths or layouts could give, if that is larger.
  int max_rows = 0;
};

struct Launch {
  const Problem& problem;
  const Schedule& schedule;
  Device& device;
  void* stream;
};

// How a kernel serves a `Call`, which is one validated call of its operator.
template <class Call>
struct Steps {
  using Step = void (*)(const Call&, Device&, void* stream);

  Features supports;
  Step run;
  Step finish = nullptr;  // a second step, for an operator that calls others in between
  // Optional, and asked only about calls whose features are supported. Returns why a call's shape
  // or its combination of features is beyond the kernel, or null.
  const char* (*limits)(const Call&) = nullptr;
};

struct ListUnions;

// How a kernel serves sparse calls with few heads by unions of lists: see list_unions.hpp.
struct UnionSteps {
  int rows;  // the most query rows that share a union
  // Returns the time of a union's tile over that of a tile of the call as it is given, or 0 if the
  // call's formats or widths have no unions.
  float (*tile_cost)(const Problem&);
  void (*attend)(const Launch&);
  void (*unite)(const ListUnions&, Device&, void* stream);
};

template <>
struct Steps<Problem> {
  Features supports;
  const char* (*limits)(const Problem&) = nullptr;
  // The workspace is sized from the largest tiling of a platform's kernels, which therefore must
  // not shrink as a call's rows grow.
  Tiling (*tiling)(const Problem&, const Device&);

  void (*plan)(const Launch&);
  void (*attend)(const Launch&);
  void (*combine)(const Launch&);  // null if `attend` leaves no partial results to combine
  bool splits_kv = true;
  // Optional. Returns why a call that does not force it should go to a later kernel, or null.
  const char* (*defers)(const Problem&, const Device&) = nullptr;
  // Returns whether a hidden key's NaN or infinity can reach a row, so that the GPU's repair kernel
  // must follow the call. It is null for a kernel that always keeps those from the row itself.
  bool (*needs_repair)(const Problem&, const Device&) = nullptr;
  // Optional. Returns whether the kernel can apply an OutputCast to the call, and gains by that.
  bool (*casts)(const Problem&, const Device&) = nullptr;
  const UnionSteps* unions = nullptr;
};

struct Select;
struct Topk;
struct Vsa;
struct Scan;
struct AttentionBackward;
struct VsaBackward;
struct ScanBackward;

// Video Sparse Attention's own steps, between which it calls a top-k and attention.
template <>
struct Steps<Vsa> {
  using Step = void (*)(const Vsa&, Device&, void* stream);

  Features supports;
  Step attend_coarsely;  // of a chunk of matrices
  Step expand_lists;     // turns lists of large blocks into lists of 64-token ones
  Step combine;          // adds the gated coarse result to the sparse one
  const char* (*limits)(const Vsa&) = nullptr;
};

template <>
struct Steps<AttentionBackward> {
  Features supports;
  void (*run)(const AttentionBackward&, Device&, void* stream);
  // Optional. Returns the bytes of workspace that the kernel needs for itself, which must depend on
  // the call's shape and mode alone.
  size_t (*scratch_bytes)(const AttentionBackward&, const Device&) = nullptr;
  const char* (*limits)(const AttentionBackward&) = nullptr;
};

struct Kernel {
  const char* name;
  const char* description;
  Platform platform;

  // Readies the kernel on the current device. Returns why it cannot run there, or "".
  std::string (*load)(Device&);

  // In the order of mla_operator.
  std::variant<Steps<Problem>, Steps<Select>, Steps<Topk>, Steps<Vsa>, Steps<Scan>,
               Steps<AttentionBackward>, Steps<VsaBackward>, Steps<ScanBackward>>
      steps;

  template <class Call>
  bool serves() const {
    return std::holds_alternative<Steps<Call>>(steps);
  }

  template <class Call = Problem>
  const Steps<Call>& on() const {
    return std::get<Steps<Call>>(steps);
  }
};

inline std::string needs_no_loading(Device& /*device*/) { return {}; }

}  // namespace mla
