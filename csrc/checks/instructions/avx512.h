// A model of AVX-512's instructions, one lane at a time, after the pseudocode in Intel's manual.

#include "avx_vnni.h"

template <class Vector, class Lane>
INLINE Vector by_lane(Lane lane) {
    Vector x{};
    for (int i = 0; i < kLanes; i++) x[i] = lane(i);
    return x;
}

INLINE Floats fma(Floats a, Floats b, Floats c) {
    return by_lane<Floats>([&](int i) { return __builtin_fmaf(a[i], b[i], c[i]); });
}

INLINE bool any(Ints mask) {
    bool found = false;
    for (int i = 0; i < kLanes; i++) found |= mask[i] < 0;
    return found;
}

INLINE Words widen(Halves x) { return __builtin_convertvector(x, Words); }

INLINE Ints widen_bytes(const void* from) {
    return by_lane<Ints>([&](int i) { return static_cast<const int8_t*>(from)[i]; });
}

INLINE void store_bytes(int8_t* to, Ints x) {
    for (int i = 0; i < kLanes; i++) to[i] = int8_t(x[i]);
}

// Each 16 bytes have a table of their own.
INLINE Words look_up(Words table, Words indices) {
    uint8_t found[sizeof(Words)];
    for (int i = 0; i < int(sizeof found); i++) {
        const uint8_t index = element<uint8_t>(indices, i);
        found[i] = index & 128 ? 0 : element<uint8_t>(table, i / 16 * 16 + index % 16);
    }
    return load<Words>(found);
}

INLINE Floats from_f16(Halves x) {
    return by_lane<Floats>([&](int i) { return _cvtsh_ss(x[i]); });
}

INLINE Halves to_f16(Floats x) {
    return by_lane<Halves>([&](int i) { return _cvtss_sh(x[i], _MM_FROUND_TO_NEAREST_INT); });
}

// The bf16 instructions take denormals for zero, in their operands and their results.
INLINE float flushed(float x) { return __builtin_fabsf(x) < 0x1p-126f ? __builtin_copysignf(0, x) : x; }

INLINE float add_bf16_product(float sum, uint16_t a, uint16_t b) {
    auto widened = [](uint16_t x) { return flushed(__builtin_bit_cast(float, uint32_t(x) << 16)); };
    return flushed(__builtin_fmaf(widened(a), widened(b), flushed(sum)));
}

#ifdef HAS_BF16_DOT
INLINE Floats dot_bf16(Floats sum, Words weights, Ints pair) {
    for (int i = 2 * kLanes; i--;)
        sum[i / 2] = add_bf16_product(sum[i / 2], element<uint16_t>(weights, i), element<uint16_t>(pair, i));
    return sum;
}
#endif
