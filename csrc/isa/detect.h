// The levels built for this architecture, and the run-time test for each.
#pragma once

#include "kernels/table.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace kt {

struct Level {
  const char* name;
  const KernelTable* table;
  bool (*usable)();
};

extern const KernelTable kernels_emulated_amx, kernels_portable;

inline bool always() { return true; }

#if defined(__x86_64__)
extern const KernelTable kernels_avx2, kernels_avx512, kernels_amx;

inline bool has_avx2() {
  unsigned a, b, c, d;
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}

inline bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512vnni");
}

// Linux lets a process use tiles only after it has asked for their register state.
inline bool has_amx() {
  constexpr unsigned kBf16TileAndInt8 = 1u << 22 | 1u << 24 | 1u << 25;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, d;
  return has_avx512() && __get_cpuid_count(7, 0, &a, &b, &c, &d) &&
         (d & kBf16TileAndInt8) == kBf16TileAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

inline const Level kLevels[] = {
    {"emulated_amx", &kernels_emulated_amx, always},
    {"portable", &kernels_portable, always},
#if defined(__x86_64__)
    {"avx2", &kernels_avx2, has_avx2},
    {"avx512", &kernels_avx512, has_avx512},
    {"amx", &kernels_amx, has_amx},
#endif
};

}  // namespace kt
