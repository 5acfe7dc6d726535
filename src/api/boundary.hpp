// What every entry point shares: the handle, and the wall that no exception crosses.
#pragma once

#include <mla/mla.h>

#include "src/api/checks.hpp"
#include "src/core/context.hpp"
#include "src/runtime/float_mode.hpp"

struct mla_context : mla::Context {
  using Context::Context;
};

namespace mla::api {

// Turns the exception in flight into a status and this thread's message.
mla_status report_exception(const char* function) noexcept;

template <class Body>
mla_status guarded(const char* function, const Body& body) noexcept {
  const FloatMode mode(Subnormals::kKeep);
  try {
    body();
    return MLA_OK;
  } catch (...) {
    return report_exception(function);
  }
}

inline const Context& open(const mla_context* context) {
  const Device& device = require_pointer("context", context)->device();
  if (device.properties().platform != Platform::kCpu && device.is_inherited()) {
    throw Error(MLA_ERROR_DEVICE,
                "context is a GPU context from before a fork, which the child cannot use");
  }
  return *context;
}

}  // namespace mla::api
