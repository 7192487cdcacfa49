// AVX2 with FMA and F16C.
#include <immintrin.h>

#include "../kernels.h"

namespace tercel {
namespace {

constexpr bool kNarrowSums = true;

#include "avx2.h"

// Keeps the compiler from regrouping a chain of integer additions, which makes it spill the products.
INLINE Ints pinned(Ints sum) {
    asm("" : "+x"(sum));
    return sum;
}

struct ByteProduct {
    using Quant = int8_t;
    using Operand = __m256i;
    static INLINE void store_quants(Quant* to, Ints x) { store_bytes(to, x); }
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
    // Lane 0 gets the total of the inputs that go to low halves, and lane 2 that of the others.
    template <class Vector>
    static INLINE Vector sum_by_half(Vector x) {
        x += shuffle<partner<4>>(x, x);
        return x + shuffle<partner<1>>(x, x);
    }
    static INLINE float in_16_bits(Floats sizes, bool) {
        const Floats sums = sum_by_half(sizes);
        return sums[0] > sums[2] ? sums[0] : sums[2];
    }
    static INLINE int32_t start(Ints quant_sums) {
        const Ints sums = sum_by_half(quant_sums);
        return int32_t((uint32_t(-kZero * sums[0]) & 0xffff) | uint32_t(-kZero * sums[2]) << 16);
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
