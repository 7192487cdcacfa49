// The instructions of AVX-VNNI. Without {vex}, the assembler would choose AVX-512's encoding, which these CPUs lack.

INLINE Ints dot_bytes(Ints sum, Words unsigned_bytes, Ints signed_bytes) {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(unsigned_bytes), "x"(signed_bytes));
    return sum;
}

INLINE Ints dot_shorts(Ints sum, Ints a, Ints b) {
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}
