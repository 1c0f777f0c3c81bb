// Switches an instruction set on for the rest of a file. Library code is included first, so that it stays portable.
#pragma once

#include <immintrin.h>

#include "../arguments.h"

#define COV_PRAGMA(text) _Pragma(#text)

#ifdef __clang__
#define COV_BEGIN_TARGET(features) \
  COV_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define COV_END_TARGET COV_PRAGMA(clang attribute pop)
#else
#define COV_BEGIN_TARGET(features) COV_PRAGMA(GCC target(features))
#define COV_END_TARGET
// GCC 12 warns about its own intrinsics' deliberately undefined vectors.
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
