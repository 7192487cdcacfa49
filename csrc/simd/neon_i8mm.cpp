// Arm's integer matrix instructions (i8mm), for products of several rows. The integer sums are exact and are scaled by
// the same code, so the bits are those of the NEON path, which takes everything else.
#include <arm_neon.h>

#include "../kernels.h"

namespace tercel {
namespace {

// clang-format off: each builds on those before it
#include "neon.h"
#include "../kernels/vector.h"
#include "../kernels/layout.h"
#include "../kernels/tile.h"
#include "../kernels/integer_product.h"
#include "../kernels/linear.h"
#include "../kernels/i8mm_product.h"
// clang-format on

constexpr int kLeastRows = 4;  // with fewer, rearranging the weights takes as many instructions as it saves

size_t staged_bytes(const Weights& weights, int rows) { return kNeon.staged_bytes(weights, rows); }
void stage_row(const LinearJob& job, int row, const float* x) { kNeon.stage_row(job, row, x); }

void multiply(const LinearJob& job, const ProductTask& task) {
    const Encoding& encoding = job.weights.encoding;
    if (encoding.format != Format::integer || task.rows < kLeastRows) return kNeon.multiply(job, task);
    with_layout(encoding.layout,
                [&]<int kLayout>() { accumulate<I8mmProduct<kLayout>, kIntRows, kTileVectors, true>(job, task); });
}

}  // namespace

constinit const Products kNeonI8mm = {"neon_i8mm", staged_bytes, stage_row, multiply};

}  // namespace tercel
