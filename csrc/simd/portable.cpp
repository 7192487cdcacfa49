// Any little-endian CPU: the compiler's generic vectors. This file also says what each primitive means.
#include "../kernels.h"

namespace tercel {
namespace {

constexpr int kLanes = 4;
#include "../kernels/types.h"

constexpr int kStreams = 1;         // of weights, read in turn
constexpr int kStreamAhead = 8192;  // the prefetch distance in each stream
constexpr int kSlabBytes = 16384;   // the most weights in the L1 cache
constexpr int kStreamLocality = 3;  // the cache in which prefetches land

// Register tiles, as rows by vectors.
constexpr int kTileVectors = 4;
constexpr int kFloatRows = 2;
constexpr int kIntRows = 2;
constexpr int kValueVectors = 4;
constexpr int kValueRows = 2;

// Integer products.
constexpr bool kNarrowSums = false;      // whether the byte product gives 16-bit sums
constexpr bool kTotalsInMemory = false;  // whether a tile leaves no registers for its float totals
constexpr bool kUnpacksOnce = false;     // whether unpacking costs so much that many rows should share it

INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }  // a fused one might be a library call
INLINE bool any(Ints mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }
INLINE Words widen(Halves x) { return __builtin_convertvector(x, Words); }

// Loads a signed byte into each lane.
INLINE Ints widen_bytes(const void* from) {
    const int8_t* bytes = static_cast<const int8_t*>(from);
    return Ints{bytes[0], bytes[1], bytes[2], bytes[3]};
}

// Replaces each byte of `indices` with that byte of the table's first 16.
INLINE Words look_up(Words table, Words indices) {
    typedef uint8_t Bytes __attribute__((vector_size(16)));
    Bytes found{};
    for (int i = 0; i < 16; i++) found[i] = Bytes(table)[Bytes(indices)[i]];
    return Words(found);
}

INLINE Floats from_f16(Halves x) {
    Words bits = widen(x);
    Words magnitude = (bits & 0x7fff) << 13;
    Words finite = Words(Floats(magnitude) * 0x1p112f);
    return Floats((Ints(magnitude) >= 0x0f800000 ? magnitude | 0x7f800000 : finite) | (bits & 0x8000) << 16);
}

// Rounds to nearest, ties to even.
INLINE Halves to_f16(Floats x) {
    Ints magnitude = Ints(x) & 0x7fffffff;
    Ints subnormal = Ints(Floats(magnitude) + 0.5f) - 0x3f000000;
    Ints normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    Ints bits = magnitude < (113 << 23) ? subnormal : normal;
    bits = bits > 0x7c00 ? 0x7c00 : bits;           // overflows to infinity
    bits = magnitude > 0x7f800000 ? 0x7e00 : bits;  // NaN
    return __builtin_convertvector(bits | (Ints(x) >> 16 & 0x8000), Halves);
}

// Sums (weight - kZero) * quant over a run of inputs. Each lane of `weights` holds four unsigned bytes of one output,
// which with kSmall are below 64, or else bounded for kNarrowSums. start() turns the lane-wise sums of the run's quants
// into the value at which every lane's sum starts. finish() or add_multiple() then takes the sum.
template <int kZero, bool kSmall>
struct IntegerDot {
    typedef int16_t Shorts __attribute__((vector_size(16)));
    using Quant = int16_t;
    struct Operand {
        Shorts even, odd;
    };
    static INLINE void store_quants(Quant* to, Ints x) {
        store(to, __builtin_convertvector((pick_lanes<0, 2, 1, 3>(x, x)), Halves));
    }
    static INLINE int32_t start(Ints) { return 0; }
    static INLINE Operand prepare(Words weights) {
        return {Shorts(weights & 0x00ff00ff) - int16_t{kZero}, Shorts(weights >> 8 & 0x00ff00ff) - int16_t{kZero}};
    }
    static INLINE Ints add(Ints sum, Operand weights, const Quant* x) {
        Shorts pairs =
            weights.even * Shorts(splat(load<int32_t>(x))) + weights.odd * Shorts(splat(load<int32_t>(x + 2)));
        return sum + (Ints(Words(pairs) << 16) >> 16) + (Ints(pairs) >> 16);
    }
    static INLINE Ints finish(Ints sum) { return sum; }

    // For small codes: the largest sum of `sizes` over lanes whose products must together fit in 16 bits. The sizes
    // are the lane-wise sums of a run's absolute activations, and `multiplied` says that add_multiple() will follow.
    static INLINE float in_16_bits(Floats, bool) { return 0; }
    static INLINE Ints add_multiple(Ints total, Ints sum, Ints multiplier) { return total + sum * multiplier; }
};

#include "../kernels/table.h"

}  // namespace

constinit const Kernels kPortable = table("portable");

}  // namespace tercel
