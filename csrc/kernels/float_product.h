// Products with bf16, f16 and f32 weights.

#ifdef HAS_BF16_DOT
constexpr bool kHasBf16Dot = true;
#else
constexpr bool kHasBf16Dot = false;
template <class Pair>
Floats dot_bf16(Floats sum, Words weights, Pair pair);  // named, but never called
#endif

// Volatile, so that it takes no register from a tile.
constinit const volatile Words kHighHalves = Words{} + 0xffff0000;

template <bool kInBf16>
struct Activation {
    using Type = float;
};

template <>
struct Activation<true> {
    using Type = uint16_t;
};

template <Format kFormat>
struct FloatProduct {
    static constexpr bool kInteger = false;
    static constexpr int kBlockInputs = kBlock;
    static constexpr int kStepInputs = 4 / float_bytes(kFormat);
    static constexpr int kSlab = kSlabBytes / kStepBytes * kStepInputs;
    static constexpr int kRowsToUnpack = 0;
    static constexpr int kColumnBytes = kFormat == Format::f16 ? 2 : 4;  // from one output to the next, in a step
    using Value = typename Activation<kFormat == Format::bf16 && kHasBf16Dot>::Type;

    struct Staged {
        Value values[kSlab];
    };

    static INLINE void stage(Floats (&x)[kBlockVectors], Staged& out, int first) {
        UNROLL
        for (int v = 0; v < kBlockVectors; v++) {
            if constexpr (sizeof(Value) == 2) store(out.values + first + v * kLanes, to_bf16(x[v]));
            else store(out.values + first + v * kLanes, x[v]);
        }
    }

    template <int kRows, int kVectors>
    static INLINE void multiply_step(Floats (&sums)[kRows][kVectors], const std::byte* step, const Value* x) {
        if constexpr (sizeof *x == 2) {
            UNROLL
            for (int r = 0; r < kRows; r++) {
                Ints pair = splat(load<int32_t>(x + r * kSlab));
                UNROLL
                for (int v = 0; v < kVectors; v++)
                    sums[r][v] = dot_bf16(sums[r][v], load<Words>(step + v * sizeof(Words)), pair);
            }
        } else {
            UNROLL
            for (int i = 0; i < kStepInputs; i++) {
                Floats w[kVectors];
                const Words high_halves = kFormat == Format::bf16 && i == 1 ? kHighHalves : Words{};
                UNROLL
                for (int v = 0; v < kVectors; v++) {
                    if constexpr (kFormat == Format::f16) {
                        w[v] = from_f16(load<Halves>(step + 2 * i * kPanel + v * sizeof(Halves)));
                    } else {
                        Words word = load<Words>(step + v * sizeof(Words));
                        if constexpr (kFormat == Format::f32) w[v] = Floats(word);
                        else w[v] = Floats(i == 0 ? word << 16 : word & high_halves);
                    }
                }
                UNROLL
                for (int r = 0; r < kRows; r++) {
                    Floats value = splat(x[r * kSlab + i]);
                    UNROLL
                    for (int v = 0; v < kVectors; v++) sums[r][v] = fma(w[v], value, sums[r][v]);
                }
                forget_memory();  // loading the words again is cheaper than the registers to keep them
            }
        }
    }

    template <int kRows, int kVectors>
    __attribute__((noinline)) static void multiply(const Tile<Staged>& tile) {
        Cursor<FloatProduct, kRows, kVectors> cursor(tile);
        Floats sums[kRows][kVectors];
        load_tile(sums, tile.earlier, kPanel);
        const Value* x = tile.x->values;
        for (const Value* end = x + tile.inputs; x < end; x += kStreams * kStepInputs) {
            UNROLL
            for (int stream = 0; stream < kStreams; stream++)
                multiply_step(sums, cursor.next(stream), x + stream * kStepInputs);
        }
        store_tile(tile.sums, kPanel, sums);
    }
};
