// The instruction that tells a core it is in a spin loop.
#pragma once

namespace kt {

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace kt
