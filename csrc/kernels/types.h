// The vector types of one path. Its file in simd/ defines kLanes and includes this inside an unnamed namespace.

#ifdef TERCEL_NOT_UNROLLED  // instrumented or modelled kernels take minutes to compile if they are inlined and unrolled
#define INLINED
#define UNROLL
#define NO_UNROLL
#else
#define INLINED __attribute__((always_inline))  // of a lambda
#define UNROLL _Pragma("GCC unroll 16")
#define NO_UNROLL _Pragma("GCC unroll 1")
#endif
#define INLINE inline INLINED

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

template <class T>
INLINE T load(const void* from) {
    T value;
    __builtin_memcpy(&value, from, sizeof value);
    return value;
}

template <class T>
INLINE void store(void* to, T value) {
    __builtin_memcpy(to, &value, sizeof value);
}

INLINE Floats splat(float x) { return x - Floats{}; }  // adding would turn -0 into 0, at the cost of an instruction
INLINE Ints splat(int32_t x) { return x + Ints{}; }

template <int... kPicks, class Vector>
INLINE Vector pick_lanes(Vector a, Vector b) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, kPicks...);
#else
    return __builtin_shuffle(a, b, Ints{kPicks...});  // GCC has the other form only from version 12
#endif
}

// Lane i of the result is lane pick(i) of a followed by b.
template <auto pick, int... kDone, class Vector>
INLINE Vector shuffle(Vector a, Vector b) {
    if constexpr (sizeof...(kDone) == kLanes) return pick_lanes<pick(kDone)...>(a, b);
    else return shuffle<pick, kDone..., int(sizeof...(kDone))>(a, b);
}

template <int kDistance>
constexpr int partner(int lane) {
    return lane ^ kDistance;
}

template <int kDistance = kLanes / 2, class Vector>
INLINE auto sum_lanes(Vector x) {
    if constexpr (kDistance == 0) return x[0];
    else return sum_lanes<kDistance / 2>(x + shuffle<partner<kDistance>>(x, x));
}
