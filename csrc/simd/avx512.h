// The primitives of AVX-512 with VNNI. Four paths include this, each inside an unnamed namespace.

constexpr int kLanes = 16;
#include "../kernels/types.h"

#ifdef TUNED_FOR_ZEN5
// Zen 5 reads one stream faster than several, and has the miss slots to prefetch it into L1.
constexpr int kStreams = 1;
constexpr int kStreamAhead = 6144;
constexpr int kStreamLocality = 3;
#else
// On Zen 4, prefetching into L1 ties up its few miss slots, and makes a verifying pass a third slower.
constexpr int kStreams = 4;
constexpr int kStreamAhead = 2048;
constexpr int kStreamLocality = 2;
#endif
constexpr int kSlabBytes = 16384;

// Register tiles, as rows by vectors.
constexpr int kTileVectors = 2;
constexpr int kFloatRows = 12;
constexpr int kIntRows = 7;
constexpr int kValueVectors = 4;
constexpr int kValueRows = 6;

// Integer products.
constexpr bool kNarrowSums = false;
constexpr bool kTotalsInMemory = false;
constexpr bool kUnpacksOnce = false;

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE bool any(Ints mask) { return _mm512_movepi32_mask(__m512i(mask)); }
INLINE Words widen(Halves x) { return Words(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(x))); }
INLINE Ints widen_bytes(const void* from) { return Ints(_mm512_maskz_cvtepi8_epi32(0xffff, _mm_loadu_epi8(from))); }
INLINE Words look_up(Words table, Words indices) {
    return Words(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
}
INLINE Floats from_f16(Halves x) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(x)); }
INLINE Halves to_f16(Floats x) { return Halves(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT)); }

// The dot products are assembly because GCC 12 copies and spills the accumulators around their intrinsics.
template <int kZero, bool kSmall>
struct IntegerDot {
    using Quant = int8_t;
    using Operand = Words;
    static INLINE void store_quants(Quant* to, Ints x) { _mm512_mask_cvtepi32_storeu_epi8(to, 0xffff, __m512i(x)); }
    static INLINE int32_t start(Ints quant_sums) { return -kZero * sum_lanes(quant_sums); }
    static INLINE Operand prepare(Words weights) { return weights; }
    static INLINE Ints add(Ints sum, Operand weights, const Quant* x) {
        asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(splat(load<int32_t>(x))));
        return sum;
    }
    static INLINE Ints finish(Ints sum) { return sum; }

    // A sum that fits in 16 bits is multiplied and added by one instruction, in place of three.
    static INLINE float in_16_bits(Floats sizes, bool multiplied) { return multiplied ? sum_lanes(sizes) : 0; }
    static INLINE Ints add_multiple(Ints total, Ints sum, Ints multiplier) {
        if constexpr (!kSmall) return total + sum * multiplier;
        asm("vpdpwssd %2, %1, %0" : "+v"(total) : "v"(sum), "v"(multiplier & 0xffff));
        return total;
    }
};
