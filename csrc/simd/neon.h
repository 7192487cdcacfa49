// The primitives of NEON with the integer dot product. Two paths include this.

constexpr int kLanes = 4;
#include "../kernels/types.h"

constexpr int kStreams = 1;
constexpr int kStreamAhead = 8192;
constexpr int kSlabBytes = 16384;
constexpr int kStreamLocality = 3;

// Register tiles, as rows by vectors.
constexpr int kTileVectors = 4;
constexpr int kFloatRows = 5;
constexpr int kIntRows = 4;
constexpr int kValueVectors = 4;
constexpr int kValueRows = 5;

// Integer products.
constexpr bool kNarrowSums = false;
constexpr bool kTotalsInMemory = false;
constexpr bool kUnpacksOnce = false;

INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE bool any(Ints mask) { return vmaxvq_u32(uint32x4_t(mask)); }
INLINE Words widen(Halves x) { return vmovl_u16(x); }
INLINE Ints widen_bytes(const void* from) {
    return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from)))));
}
INLINE Words look_up(Words table, Words indices) { return Words(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indices))); }
INLINE Floats from_f16(Halves x) { return vcvt_f32_f16(vreinterpret_f16_u16(x)); }
INLINE Halves to_f16(Floats x) { return vreinterpret_u16_f16(vcvt_f16_f32(x)); }

// The instruction takes signed bytes. Small codes are such already; flipping a byte's top bit subtracts its zero point.
template <int kZero, bool kSmall>
struct IntegerDot {
    using Quant = int8_t;
    using Operand = int8x16_t;
    static INLINE void store_quants(Quant* to, Ints x) {
        int16x4_t shorts = vmovn_s32(x);
        store(to, vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
    }
    static INLINE int32_t start(Ints quant_sums) { return kZero == 128 ? 0 : -kZero * sum_lanes(quant_sums); }
    static INLINE Operand prepare(Words weights) { return Operand(kZero == 128 ? weights ^ 0x80808080 : weights); }
    static INLINE Ints add(Ints sum, Operand weights, const Quant* x) {
        return vdotq_lane_s32(sum, weights, vcreate_s8(load<uint32_t>(x)), 0);
    }
    static INLINE Ints finish(Ints sum) { return sum; }
    static INLINE float in_16_bits(Floats, bool) { return 0; }
    static INLINE Ints add_multiple(Ints total, Ints sum, Ints multiplier) { return total + sum * multiplier; }
};
