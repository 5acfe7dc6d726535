// From the caller's arguments to a Problem: defaults filled in, and every host value checked.
#pragma once

#include <mla/mla.h>

#include "kernels/ops/window/window.hpp"

namespace mla::api {

// Which device pointers the call will follow. Each includes those before it.
enum class Needs { kShapes, kLengths, kTensors };

enum class Call { kDecode, kPrefill };

struct Attention {
  Problem problem;
  WindowLists window;
};

Attention describe(const mla_attention_args& args, Call call, Needs needs, FaultFlags faults);

}  // namespace mla::api
