// Vector arithmetic that every path builds from its primitives.

constexpr float kInfinity = __builtin_inff();
constexpr int kBlockVectors = kBlock / kLanes;

template <class T>
INLINE constexpr T min(T a, T b) {
    return a < b ? a : b;
}

template <class T>
INLINE constexpr T max(T a, T b) {
    return a > b ? a : b;
}

INLINE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

INLINE void forget_memory() { asm volatile("" ::: "memory"); }

template <int kValue>
struct Constant {
    static constexpr int value = kValue;
};

// Calls body(Constant<n>) for an n in [1, kMost], so that a run-time size can choose a register tile.
template <int kMost, class Body>
INLINE void with_constant(int n, Body body) {
    if (n == kMost) return body(Constant<kMost>{});
    if constexpr (kMost > 1) with_constant<kMost - 1>(n, body);
}

// Likewise for a float format, and for an integer layout.
template <class Body>
INLINE void with_format(Format format, Body body) {
    with_constant<3>(int(format) + 1, [&](auto n) { body.template operator()<Format(decltype(n)::value - 1)>(); });
}

template <class Body>
INLINE void with_layout(int layout, Body body) {
    with_constant<kLayoutCount>(layout + 1, [&](auto n) { body.template operator()<decltype(n)::value - 1>(); });
}

template <int kHalf>
constexpr int interleave(int lane) {
    return kHalf * kLanes / 2 + lane / 2 + lane % 2 * kLanes;
}

INLINE Ints lane_numbers() {
    static constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load<Ints>(numbers);
}

template <int kDistance = kLanes / 2, class Vector>
INLINE auto max_lanes(Vector x) {
    if constexpr (kDistance == 0) return x[0];
    else return max_lanes<kDistance / 2>(max(x, shuffle<partner<kDistance>>(x, x)));
}

__attribute__((noinline, cold)) Floats load_few(const float* from, int count, float rest) {
    Floats x = splat(rest);
    for (int i = 0; i < count; i++) x[i] = load<float>(from + i);
    return x;
}

// Loads the first `count` lanes, and fills the others with `rest`. The count may be negative, or more than a vector.
INLINE Floats load_some(const float* from, int count, float rest = 0) {
    return count >= kLanes ? load<Floats>(from) : load_few(from, count, rest);
}

INLINE void store_some(float* to, int count, Floats x) {
    if (count >= kLanes) [[likely]]
        return store(to, x);
    float lanes[kLanes];
    store(lanes, x);
    for (int i = 0; i < count; i++) to[i] = lanes[i];
}

template <int kRows, int kVectors>
INLINE void load_tile(Floats (&tile)[kRows][kVectors], const float* from, int stride) {
    UNROLL
    for (int r = 0; r < kRows; r++) {
        UNROLL
        for (int v = 0; v < kVectors; v++) tile[r][v] = load<Floats>(from + r * stride + v * kLanes);
    }
}

template <int kRows, int kVectors>
INLINE void store_tile(float* to, int stride, const Floats (&tile)[kRows][kVectors]) {
    UNROLL
    for (int r = 0; r < kRows; r++) {
        UNROLL
        for (int v = 0; v < kVectors; v++) store(to + r * stride + v * kLanes, tile[r][v]);
    }
}

INLINE Floats abs(Floats x) { return Floats(Words(x) & 0x7fffffff); }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats clamp(Floats x, float low, float high) { return min(splat(high), max(splat(low), x)); }  // keeps NaN

// Adding this leaves a small number rounded to an integer, in the low bits.
constexpr float kRounder = 0x1.8p23f;
INLINE Floats round(Floats x) { return x + kRounder - kRounder; }
INLINE Ints round_to_ints(Floats x) { return Ints(Words(x + kRounder) - Words(splat(kRounder))); }

INLINE Floats from_bf16(Halves x) { return Floats(widen(x) << 16); }
INLINE Halves to_bf16(Floats x) {
    Words bits = Words(x);
    Words rounded = bits + 0x7fff + (bits >> 16 & 1);
    return __builtin_convertvector((x == x ? rounded : bits | 0x400000) >> 16, Halves);
}

// The exponential, within two units in the last place. Exactly zero below -87, and no larger than exp(88).
INLINE Floats exp(Floats x) {
    Floats bounded = clamp(x, -87, 88);
    Floats shifted = fma(bounded, splat(1.44269504f), splat(kRounder));
    Floats n = shifted - kRounder;
    Floats r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), bounded));
    Floats series = splat(1 / 5040.f);
    constexpr float terms[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 0.5f, 1, 1};
    UNROLL
    for (float term : terms) series = fma(series, r, splat(term));
    return x < -87 ? Floats{} : series * Floats((Words(shifted) + 127) << 23);
}

// The logarithm of positive, normal numbers: log(m * 2^e) with m near 1, by the series of 2 * atanh((m - 1) / (m + 1)).
INLINE Floats log(Floats x) {
    Ints exponent = (Ints(x) - 0x3f3504f3) >> 23;
    Floats m = Floats(Words(x) - (Words(exponent) << 23));
    Floats s = (m - 1) / (m + 1);
    Floats square = s * s;
    Floats series = splat(2 / 9.f);
    constexpr float terms[] = {2 / 7.f, 2 / 5.f, 2 / 3.f, 2};
    UNROLL
    for (float term : terms) series = fma(series, square, splat(term));
    return fma(to_floats(exponent), splat(0.69314718f), series * s);
}

// The unnormalised Hadamard transform across n vectors, lane by lane.
template <int n>
INLINE void hadamard_across(Floats* x) {
    if constexpr (n > 1) {
        hadamard_across<n / 2>(x);
        hadamard_across<n / 2>(x + n / 2);
        UNROLL
        for (int i = 0; i < n / 2; i++) {
            Floats a = x[i];
            Floats b = x[i + n / 2];
            x[i] = a + b;
            x[i + n / 2] = a - b;
        }
    }
}

template <int kDistance = kLanes / 2>
INLINE Floats hadamard_within(Floats x) {
    if constexpr (kDistance == 0) return x;
    else {
        Floats signs = (lane_numbers() & kDistance) == 0 ? splat(1.f) : splat(-1.f);
        return hadamard_within<kDistance / 2>(fma(x, signs, shuffle<partner<kDistance>>(x, x)));
    }
}

// The transform of one block of a row. Applied twice, it multiplies by kBlock.
INLINE void hadamard(Floats (&x)[kBlockVectors]) {
    hadamard_across<kBlockVectors>(x);
    UNROLL
    for (Floats& v : x) v = hadamard_within(v);
}

INLINE void transpose(Floats (&x)[kLanes]) {
    UNROLL
    for (int pass = 1; pass < kLanes; pass *= 2) {
        Floats next[kLanes];
        UNROLL
        for (int i = 0; i < kLanes / 2; i++) {
            next[2 * i] = shuffle<interleave<0>>(x[i], x[i + kLanes / 2]);
            next[2 * i + 1] = shuffle<interleave<1>>(x[i], x[i + kLanes / 2]);
        }
        UNROLL
        for (int i = 0; i < kLanes; i++) x[i] = next[i];
    }
}

float inverse_rms(const float* x, int width, float eps) {
    Floats sums[4] = {};
    for (int i = 0; i < width; i += 4 * kLanes) {
        UNROLL
        for (int j = 0; j < 4; j++) {
            Floats v = load_some(x + i + j * kLanes, width - i - j * kLanes);
            sums[j] = fma(v, v, sums[j]);
        }
    }
    return 1 / __builtin_sqrtf(sum_lanes(sums[0] + sums[1] + (sums[2] + sums[3])) / float(width) + eps);
}

void normalise(const float* x, int width, NormView norm, float* out) {
    float scale = inverse_rms(x, width, norm.eps);
    for (int i = 0; i < width; i++) out[i] = x[i] * scale * norm.weight[i];
}

// Prefetches weights or KV, which come from memory. A locality of 3 means the L1 cache, and 2 the L2 cache.
INLINE void prefetch_stream(const void* at) { __builtin_prefetch(at, 0, kStreamLocality); }
