#include "kernels/cpu/processor.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#else
#include <sys/auxv.h>
#endif

namespace mla::cpu {
namespace {

[[maybe_unused]] std::string unless(bool supported, const char* feature) {
  return supported ? "" : std::string("this processor has no ") + feature;
}

}  // namespace

#ifdef __x86_64__
// Every processor with both of these also has F16C.
std::string lacks_avx2() {
  return unless(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"), "AVX2 with FMA");
}

std::string lacks_avx512() {
  return unless(__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw"), "AVX-512");
}

std::string lacks_avx512_bf16() {
  return unless(lacks_avx512().empty() && __builtin_cpu_supports("avx512bf16"), "AVX-512 BF16");
}

std::string lacks_amx() {
  // Older compilers have no names for these CPUID bits and Linux constants.
  constexpr unsigned kFeatureLeaf = 7;
  constexpr unsigned kBf16AndTiles = 1U << 22 | 1U << 24;
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  unsigned unused = 0;
  unsigned features = 0;
  __get_cpuid_count(kFeatureLeaf, 0, &unused, &unused, &unused, &features);
  if (!lacks_avx512_bf16().empty() || (features & kBf16AndTiles) != kBf16AndTiles)
    return unless(false, "AMX");
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0
             ? ""
             : "Linux does not let this process use AMX";
}

bool has_fast_pairs() { return __builtin_cpu_is("amd"); }

bool has_avx512_vnni() { return __builtin_cpu_supports("avx512vnni"); }
#elif defined(__aarch64__)
std::string lacks_neon_bf16() { return unless((getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0, "BF16"); }
#endif

}  // namespace mla::cpu
