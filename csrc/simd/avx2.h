// The primitives of AVX2 with FMA and F16C, but for integer sums. Two paths include this.

constexpr int kLanes = 8;
#include "../kernels/types.h"

// One stream gets only two thirds of a Zen 3 core's read rate, and prefetching further ahead loses a tenth.
constexpr int kStreams = 4;
constexpr int kStreamAhead = 256;
constexpr int kSlabBytes = 8192;
constexpr int kStreamLocality = 3;

// Register tiles, as rows by vectors.
constexpr int kTileVectors = 2;
constexpr int kFloatRows = 6;
constexpr int kIntRows = 6;
constexpr int kValueVectors = 2;
constexpr int kValueRows = 6;

// Integer products.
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

INLINE void store_bytes(int8_t* to, Ints x) {
    const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1));
    store(to, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
}
