// AMX for bf16 weights too. It rounds sums in its own way, so it takes every such product, even that of one row.
#include <immintrin.h>

#include "../kernels.h"

namespace tercel {
namespace {

// clang-format off: each builds on those before it
#include "avx512.h"
#include "amx.h"
#include "../kernels/vector.h"
#include "../kernels/layout.h"
#include "../kernels/tile.h"
#include "../kernels/linear.h"
#include "../kernels/amx_bf16_product.h"
// clang-format on

// Registers are loaded whole, also where a product has fewer rows.
size_t staged_bytes(const Weights& weights, int rows) {
    if (weights.encoding.format != Format::bf16) return kAmx.staged_bytes(weights, rows);
    return staged_bytes_for<AmxBf16Product>(weights, rows + kTileRows);
}

void stage_row(const LinearJob& job, int row, const float* x) {
    if (job.weights.encoding.format != Format::bf16) return kAmx.stage_row(job, row, x);
    stage_row_for<AmxBf16Product>(job, row, x);
}

void multiply(const LinearJob& job, const ProductTask& task) {
    if (job.weights.encoding.format != Format::bf16) return kAmx.multiply(job, task);
    AmxBf16Product::multiply(job, task);
}

}  // namespace

constinit const Products kAmxBf16 = {"amx_bf16", staged_bytes, stage_row, multiply};

}  // namespace tercel
