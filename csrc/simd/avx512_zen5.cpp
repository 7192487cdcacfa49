// The arithmetic of avx512_bf16, with memory laid out and prefetched for Zen 5.
#include <immintrin.h>

#include "../kernels.h"

#define HAS_BF16_DOT
#define TUNED_FOR_ZEN5

namespace tercel {
namespace {

// clang-format off: the kernels build on the primitives
#include "avx512.h"
#include "../kernels/table.h"
// clang-format on

}  // namespace

constinit const Kernels kAvx512Zen5 = table("avx512_zen5");

}  // namespace tercel
