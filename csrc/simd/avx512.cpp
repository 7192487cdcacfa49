// AVX-512 with VNNI.
#include <immintrin.h>

#include "../kernels.h"

namespace tercel {
namespace {

// clang-format off: the kernels build on the primitives
#include "avx512.h"
#include "../kernels/table.h"
// clang-format on

}  // namespace

constinit const Kernels kAvx512 = table("avx512");

}  // namespace tercel
