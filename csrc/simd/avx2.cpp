// AVX2 with FMA and F16C.
#include <immintrin.h>

#include "../kernels.h"

namespace tercel {
namespace {

constexpr int kLanes = 8;
#include "../kernels/types.h"

// One stream gets only two thirds of a Zen 3 core's read rate.
constexpr int kStreams = 4;
constexpr int kStreamAhead = 1024;
constexpr int kSlabBytes = 8192;
constexpr int kStreamLocality = 3;

// Register tiles, as rows by vectors.
constexpr int kTileVectors = 2;
constexpr int kFloatRows = 6;
constexpr int kIntRows = 6;
constexpr int kValueVectors = 2;
constexpr int kValueRows = 6;

// Integer products.
constexpr bool kNarrowSums = true;
constexpr bool kTotalsInMemory = true;
constexpr bool kUnpacksOnce = true;

// Assembly, because GCC 12 picks forms that overwrite an operand, and then spills the accumulators of a full tile.
INLINE Floats fma(Floats a, Floats b, Floats c) {
    asm("vfmadd231ps %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
    return c;
}

INLINE bool any(Ints mask) { return _mm256_movemask_ps(__m256(mask)); }
INLINE Words widen(Halves x) { return Words(_mm256_cvtepu16_epi32(__m128i(x))); }
INLINE Ints widen_bytes(const void* from) { return Ints(_mm256_cvtepi8_epi32(__m128i{load<int64_t>(from)})); }
INLINE Words look_up(Words table, Words indices) {
    return Words(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
}
INLINE Floats from_f16(Halves x) { return _mm256_cvtph_ps(__m128i(x)); }
INLINE Halves to_f16(Floats x) { return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

INLINE __m128i to_shorts(Ints x) {
    return _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1));
}

// Keeps the compiler from regrouping a chain of integer additions, which makes it spill the products.
INLINE Ints pinned(Ints sum) {
    asm("" : "+x"(sum));
    return sum;
}

struct ByteProduct {
    using Quant = int8_t;
    using Operand = __m256i;
    static INLINE void store_quants(Quant* to, Ints x) {
        store(to, _mm_cvtsi128_si64(_mm_packs_epi16(to_shorts(x), to_shorts(x))));
    }
    static INLINE Operand prepare(Words weights) { return __m256i(weights); }
    static INLINE __m256i pairs(Operand weights, const Quant* x) {
        return _mm256_maddubs_epi16(weights, __m256i(splat(load<int32_t>(x))));
    }
    static INLINE Ints add_halves(__m256i x) { return Ints(_mm256_madd_epi16(x, _mm256_set1_epi16(1))); }
};

// The byte product adds two neighbours in 16 bits, and saturates unless their quants sum to at most 128.
template <int kZero, bool kFits16Bits>
struct IntegerDot : ByteProduct {
    static INLINE int32_t start(Ints quant_sums) { return -kZero * sum_lanes(quant_sums); }
    static INLINE Ints add(Ints sum, Operand weights, const Quant* x) {
        return pinned(sum + add_halves(pairs(weights, x)));
    }
    static INLINE Ints finish(Ints sum) { return sum; }
    static INLINE Ints add_multiple(Ints total, Ints sum, Ints multiplier) { return total + sum * multiplier; }
};

// A run of small or bounded codes is summed in two 16-bit halves of each lane. They may wrap on the way, but not at the
// end.
template <int kZero>
struct IntegerDot<kZero, true> : ByteProduct {
    static INLINE float in_16_bits(Floats sizes, bool) {
        const float low = sizes[0] + sizes[1] + sizes[4] + sizes[5];
        const float high = sizes[2] + sizes[3] + sizes[6] + sizes[7];
        return low > high ? low : high;
    }
    static INLINE int32_t start(Ints quant_sums) {
        Words s = Words(quant_sums * -kZero);
        return int32_t(((s[0] + s[1] + s[4] + s[5]) & 0xffff) | (s[2] + s[3] + s[6] + s[7]) << 16);
    }
    static INLINE Ints add(Ints sum, Operand weights, const Quant* x) {
        return pinned(Ints(_mm256_add_epi16(__m256i(sum), pairs(weights, x))));
    }
    static INLINE Ints finish(Ints sum) { return add_halves(__m256i(sum)); }
    static INLINE Ints add_multiple(Ints total, Ints sum, Ints multiplier) {
        const __m256i in_both_halves = _mm256_blend_epi16(__m256i(multiplier), __m256i(Words(multiplier) << 16), 0xaa);
        return total + Ints(_mm256_madd_epi16(__m256i(sum), in_both_halves));
    }
};

#include "../kernels/table.h"

}  // namespace

constinit const Kernels kAvx2 = table("avx2");

}  // namespace tercel
