// The features that a validated call uses, which decide the kernels that may take it.
#pragma once

#include "kernels/common/kernel.hpp"

namespace mla {

Features features_of(const Problem& call);
Features features_of(const Select& call);
Features features_of(const Topk& call);
Features features_of(const Vsa& call);
Features features_of(const Scan& call);
Features features_of(const AttentionBackward& call);
Features features_of(const VsaBackward& call);
Features features_of(const ScanBackward& call);

}  // namespace mla
