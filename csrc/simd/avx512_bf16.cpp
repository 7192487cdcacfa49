// The bf16 dot product of AVX-512. Everything else is left to the plain AVX-512 path.
#include <immintrin.h>

#include "../kernels.h"

#define HAS_BF16_DOT

namespace tercel {
namespace {

// clang-format off: each builds on those before it
#include "avx512.h"
#include "../kernels/vector.h"
#include "../kernels/layout.h"
#include "../kernels/tile.h"
#include "../kernels/float_product.h"
#include "../kernels/linear.h"
// clang-format on

using Bf16Product = FloatProduct<Format::bf16>;

size_t staged_bytes(const Weights& weights, int rows) {
    if (weights.encoding.format != Format::bf16) return kAvx512.staged_bytes(weights, rows);
    return staged_bytes_for<Bf16Product>(weights, rows);
}

void stage_row(const LinearJob& job, int row, const float* x) {
    if (job.weights.encoding.format != Format::bf16) return kAvx512.stage_row(job, row, x);
    stage_row_for<Bf16Product>(job, row, x);
}

void multiply(const LinearJob& job, const ProductTask& task) {
    if (job.weights.encoding.format != Format::bf16) return kAvx512.multiply(job, task);
    multiply_for<Bf16Product>(job, task);
}

}  // namespace

constinit const Products kAvx512Bf16 = {"avx512_bf16", staged_bytes, stage_row, multiply};

}  // namespace tercel
