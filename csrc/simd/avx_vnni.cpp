// AVX2 with AVX-VNNI's dot products, for Intel's cores without AVX-512.
#include <immintrin.h>

#include "../kernels.h"

namespace tercel {
namespace {

constexpr bool kNarrowSums = false;

// clang-format off: each builds on those before it
#include "avx2.h"
#include "instructions/avx_vnni.h"
#include "vnni.h"
#include "../kernels/table.h"
// clang-format on

}  // namespace

constinit const Kernels kAvxVnni = table("avx_vnni");

}  // namespace tercel
