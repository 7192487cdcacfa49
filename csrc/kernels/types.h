// The vector types of one path. Its file in simd/ defines kLanes and includes this inside an unnamed namespace.

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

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

INLINE int32_t lane_total(Ints x) {
    int32_t total = 0;
    for (int i = 0; i < kLanes; i++) total += x[i];
    return total;
}
