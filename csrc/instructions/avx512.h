// The instructions of AVX-512 with VNNI and BF16. checks/instructions/ has a model of each.

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE bool any(Ints mask) { return _mm512_movepi32_mask(__m512i(mask)); }
INLINE Words widen(Halves x) { return Words(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(x))); }
INLINE Ints widen_bytes(const void* from) { return Ints(_mm512_maskz_cvtepi8_epi32(0xffff, _mm_loadu_epi8(from))); }
INLINE void store_bytes(int8_t* to, Ints x) { _mm512_mask_cvtepi32_storeu_epi8(to, 0xffff, __m512i(x)); }
INLINE Words look_up(Words table, Words indices) {
    return Words(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
}
INLINE Floats from_f16(Halves x) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(x)); }
INLINE Halves to_f16(Floats x) { return Halves(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT)); }

// The dot products are assembly because GCC 12 copies and spills the accumulators around their intrinsics.
INLINE Ints dot_bytes(Ints sum, Words unsigned_bytes, Ints signed_bytes) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(unsigned_bytes), "v"(signed_bytes));
    return sum;
}

INLINE Ints dot_shorts(Ints sum, Ints a, Ints b) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

#ifdef HAS_BF16_DOT
INLINE Floats dot_bf16(Floats sum, Words weights, Ints pair) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(pair));
    return sum;
}
#endif
