// From the caller's arguments to a Prepare: defaults filled in, and every host value checked.
#pragma once

#include <mla/prepare.h>

#include "kernels/ops/prepare/prepare.hpp"

namespace mla::api {

Prepare describe(const mla_prepare_args& args, FaultFlags faults);

}  // namespace mla::api
