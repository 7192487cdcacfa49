// AMX, for integer products of many rows. The integer sums are exact and are scaled by the same code, so the bits are
// those of the AVX-512 path, which takes the products of few rows.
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
#include "../kernels/integer_product.h"
#include "../kernels/linear.h"
// clang-format on

constexpr int kLeastRows = 9;    // with fewer, unpacking the weights costs more than it saves
constexpr int kChunk = 256;      // inputs that are unpacked at once
constexpr int kChunksAhead = 2;  // the prefetch distance

// Calls body(Constant<i>) for each i below kCount.
template <int kCount, class Body>
INLINE void for_each_constant(Body body) {
    if constexpr (kCount > 1) for_each_constant<kCount - 1>(body);
    body(Constant<kCount - 1>{});
}

#include "../kernels/amx_product.h"

// Registers are loaded whole, also where a product has fewer rows.
size_t staged_bytes(const Weights& weights, int rows) {
    return kAvx512Bf16.staged_bytes(weights, weights.encoding.format == Format::integer ? rows + kTileRows : rows);
}

void stage_row(const LinearJob& job, int row, const float* x) { kAvx512Bf16.stage_row(job, row, x); }

void multiply(const LinearJob& job, const ProductTask& task) {
    const Encoding& encoding = job.weights.encoding;
    if (encoding.format != Format::integer || task.rows < kLeastRows) return kAvx512Bf16.multiply(job, task);
    with_layout(encoding.layout, [&]<int kLayout>() { AmxProduct<kLayout>::multiply(job, task); });
}

}  // namespace

constinit const Products kAmx = {"amx", staged_bytes, stage_row, multiply};

}  // namespace tercel
