// NEON with the integer dot product (Armv8.2).
#include <arm_neon.h>

#include "../kernels.h"

namespace tercel {
namespace {

// clang-format off: the kernels build on the primitives
#include "neon.h"
#include "../kernels/table.h"
// clang-format on

}  // namespace

constinit const Kernels kNeon = table("neon");

}  // namespace tercel
