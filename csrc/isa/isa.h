// Selects the vector primitives of the level being compiled. Every preprocessor check on the
// instruction set lives in this folder.
//
// Headers that include this one are compiled once per level, so they keep their definitions in an
// anonymous namespace: the linker can then never hand one level's code to another.
#pragma once

// Unrolling for speed is wasted on builds that only tests and rare machines run.
#if defined(KT_LEVEL_portable) || defined(KT_LEVEL_emulated_amx) || defined(KT_SANITIZED)
#define KT_UNROLL
#else
#define KT_UNROLL _Pragma("GCC unroll 32")
#endif

#if defined(KT_LEVEL_portable)
#define KT_LANES 4
#include "isa/no_tiles.h"
#include "isa/portable.h"
#elif defined(KT_LEVEL_avx2)
#define KT_LANES 8
#include "isa/avx2.h"
#include "isa/no_tiles.h"
#elif defined(KT_LEVEL_avx512)
#define KT_LANES 16
#include "isa/avx512.h"
#include "isa/no_tiles.h"
#elif defined(KT_LEVEL_amx)
#define KT_LANES 16
#include "isa/amx_tiles.h"
#include "isa/avx512.h"
#elif defined(KT_LEVEL_emulated_amx)
#define KT_LANES 16
#include "isa/emulated_tiles.h"
#include "isa/portable.h"
#else
#error "define one KT_LEVEL_* macro"
#endif
