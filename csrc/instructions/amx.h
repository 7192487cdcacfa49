// The instructions of AMX. They are assembly, because the intrinsics take only literal register numbers, and GCC's do
// not say that they touch memory.

INLINE void configure_registers(const RegisterShapes& shapes) { asm volatile("ldtilecfg %0" ::"m"(shapes)); }
INLINE void release_registers() { asm volatile("tilerelease"); }

template <int kTile>
INLINE void load_register(const void* from, ptrdiff_t stride) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
}

template <int kTile>
INLINE void store_and_clear(void* to, ptrdiff_t stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1); tilezero %%tmm%c2" ::"r"(to), "r"(stride), "i"(kTile) : "memory");
}

template <int kSums, int kActivations, int kWeights, bool kSignedWeights>
INLINE void multiply_bytes() {
    if constexpr (kSignedWeights)
        asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kActivations), "i"(kWeights));
    else asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kActivations), "i"(kWeights));
}

template <int kSums, int kActivations, int kWeights>
INLINE void multiply_bf16() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kActivations), "i"(kWeights));
}
