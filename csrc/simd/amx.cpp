// AMX, for integer products of many rows. The integer sums are exact and are scaled by the same code, so the bits are
// those of the AVX-512 path, which takes the products of few rows.
#include <immintrin.h>

#include "../kernels.h"

namespace tercel {
namespace {

// clang-format off: each builds on those before it
#include "avx512.h"
#include "../kernels/vector.h"
#include "../kernels/layout.h"
#include "../kernels/tile.h"
#include "../kernels/integer_product.h"
#include "../kernels/linear.h"
// clang-format on

constexpr int kTileRows = 16;
constexpr int kLeastRows = 9;    // with fewer, unpacking the weights costs more than it saves
constexpr int kChunk = 256;      // inputs that are unpacked at once
constexpr int kChunksAhead = 2;  // the prefetch distance

// Tile registers: four for sums, then two for activations and two for weights. They are not renamed, so neighbouring
// products use different ones.
constexpr int kActivationTile = 4;
constexpr int kWeightTile = 6;

// Assembly, because the intrinsics take only literal register numbers, and GCC's do not say that they touch memory.
template <int kTile>
INLINE void load_register(const void* from, ptrdiff_t stride) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
}

template <int kTile>
INLINE void store_and_clear(Ints* to) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1); tilezero %%tmm%c2" ::"r"(to), "r"(sizeof(Ints)), "i"(kTile)
                 : "memory");
}

template <int kSums, int kActivations, int kWeights, bool kSignedWeights>
INLINE void multiply_registers() {
    if constexpr (kSignedWeights)
        asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kActivations), "i"(kWeights));
    else asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kActivations), "i"(kWeights));
}

// Shapes the registers for products over `depth` inputs, and clears them.
INLINE void configure_registers(int depth) {
    struct alignas(64) {
        uint8_t palette = 1, reserved[15] = {};
        uint16_t row_bytes[16] = {};
        uint8_t rows[16] = {};
    } shapes;
    UNROLL
    for (int tile = 0; tile < 8; tile++) {
        shapes.row_bytes[tile] = tile >= kActivationTile && tile < kWeightTile ? depth : sizeof(Ints);
        shapes.rows[tile] = tile >= kWeightTile ? depth / 4 : kTileRows;
    }
    asm volatile("ldtilecfg %0" ::"m"(shapes));
}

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

void stage_row(const LinearJob& job, int row) { kAvx512Bf16.stage_row(job, row); }

void multiply(const LinearJob& job, int panel, int first_row, int rows) {
    const Encoding& encoding = job.weights.encoding;
    if (encoding.format != Format::integer || rows < kLeastRows)
        return kAvx512Bf16.multiply(job, panel, first_row, rows);
    with_layout(encoding.layout, [&]<int kLayout>() { AmxProduct<kLayout>::multiply(job, panel, first_row, rows); });
}

}  // namespace

constinit const Products kAmx = {"amx", staged_bytes, stage_row, multiply};

}  // namespace tercel
