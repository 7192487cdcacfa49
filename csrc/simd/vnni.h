// Integer sums with VNNI's dot products, at either width.

template <int kZero, bool kSmall>
struct IntegerDot {
    using Quant = int8_t;
    using Operand = Words;
    static INLINE void store_quants(Quant* to, Ints x) { store_bytes(to, x); }
    static INLINE int32_t start(Ints quant_sums) { return -kZero * sum_lanes(quant_sums); }
    static INLINE Operand prepare(Words weights) { return weights; }
    static INLINE Ints add(Ints sum, Operand weights, const Quant* x) {
        return dot_bytes(sum, weights, splat(load<int32_t>(x)));
    }
    static INLINE Ints finish(Ints sum) { return sum; }

    // A sum that fits in 16 bits is multiplied and added by one instruction, in place of three.
    static INLINE float in_16_bits(Floats sizes, bool multiplied) { return multiplied ? sum_lanes(sizes) : 0; }
    static INLINE Ints add_multiple(Ints total, Ints sum, Ints multiplier) {
        return kSmall ? dot_shorts(total, sum, multiplier & 0xffff) : total + sum * multiplier;
    }
};
