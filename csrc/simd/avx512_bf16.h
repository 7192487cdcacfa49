// The primitive that AVX-512 BF16 adds to those of avx512.h.

#define HAS_BF16_DOT
INLINE Floats dot_bf16(Floats sum, Words weights, Ints pair) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(pair));
    return sum;
}
