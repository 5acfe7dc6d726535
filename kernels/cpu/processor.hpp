// What this processor can run. A `lacks` function gives the reason why it cannot, or "".
#pragma once

#include <string>

namespace mla::cpu {

#ifdef __x86_64__
std::string lacks_avx2();
std::string lacks_avx512();
std::string lacks_avx512_bf16();

// This also asks Linux to let the process use AMX.
std::string lacks_amx();

// Whether AVX-512 BF16 multiplies faster than float FMAs. On Intel processors one such instruction
// takes longer than two FMAs.
bool has_fast_pairs();

bool has_avx512_vnni();
#elif defined(__aarch64__)
std::string lacks_neon_bf16();
#endif

}  // namespace mla::cpu
