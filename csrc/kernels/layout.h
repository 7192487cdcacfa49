// Where a packed matrix's bytes lie.
//
// A panel is a sequence of blocks, and a block a sequence of 128-byte steps. A step holds one 32-bit word for each of
// the 32 outputs: one f32, two bf16, or the codes of consecutive inputs. An f16 step is the 32 outputs of one input,
// then those of the next.
//
// A quad is the codes of four consecutive inputs, one in each byte of a word. A word holds as many quads as fit, the
// first in the lowest bits of each byte. Codes of 3, 5 and 6 bits keep their high bits in words of their own.
//
// A shard's steps are dealt in turn to kStreams equal parts of its memory. Reading them in order then makes that many
// streams, which some cores need to reach their read rate. One more stream holds the side of each integer block: its
// high bits, multipliers, minimum multipliers, scales and offsets, in that order.

constexpr int kStepBytes = 4 * kPanel;
constexpr int float_bytes(Format format) { return format == Format::f32 ? 4 : 2; }

// With kNarrowSums, Tercel's own int8 is summed in 16 bits, in runs of kBoundedRun inputs. Each sum takes every other
// pair of a run. It cannot exceed the Euclidean norm of its weights times that of its activations, so both are bounded.
constexpr int kBoundedRun = 32;
constexpr float kWeightNorm = 200;
constexpr float kActivationNorm = 163;
constexpr float kRoundingNorm = 2;  // 16 numbers move by at most a half each
static_assert(kWeightNorm * (1 + 0x1p-8f) * kActivationNorm < 32767, "a bf16 scale may be that much too small");

// One block of one panel.
struct Block {
    std::byte *first, *side;
    size_t stream_bytes;

    INLINE std::byte* step(int i) const { return first + i % kStreams * stream_bytes + i / kStreams * kStepBytes; }
    INLINE std::byte* f16(int input, int column) const { return step(input / 2) + 2 * (input % 2 * kPanel + column); }
};

// `steps` is the number in a block.
INLINE Block find_block(const Weights& weights, int panel, int block, int steps) {
    const Shard* shard = weights.shards;
    while (panel >= shard->end_panel) shard++;
    const size_t index = size_t(panel - shard->first_panel) * weights.blocks + block;
    return {shard->steps + index * (steps * kStepBytes / kStreams), shard->sides + index * weights.side_bytes,
            shard->stream_bytes};
}

// The codes of one entry of kLayouts. A `Word` is one output's word, or a vector of neighbouring outputs' words.
template <int kLayout>
struct Codes {
    static constexpr int kBits = kLayouts[kLayout].bits;
    static constexpr int kBlockInputs = kLayouts[kLayout].block;
    static constexpr int kGroupInputs = kLayouts[kLayout].group;
    static constexpr bool kTable = kLayouts[kLayout].table;
    static constexpr bool kMinimums = kLayouts[kLayout].minimums;
    static constexpr int kZero = kTable ? 128 : kMinimums ? 0 : 1 << (kBits - 1);  // the byte whose level is 0

    static constexpr int kLowBits = kBits == 8 ? 8 : kBits >= 4 ? 4 : 2;
    static constexpr int kHighBits = kBits - kLowBits;
    static constexpr int kStepQuads = 8 / kLowBits;
    static constexpr int kHighStepQuads = kHighBits ? 8 / kHighBits : 1;
    static constexpr int kSteps = kBlockInputs / 4 / kStepQuads;
    static constexpr int kGroups = kGroupInputs ? kBlockInputs / kGroupInputs : 0;

    // Places in a block's side.
    static constexpr int kHighBytes = kHighBits * kPanel / 8;  // for each input
    static constexpr int kMultipliersAt = kBlockInputs * kHighBytes;
    static constexpr int kMinimumMultipliersAt = kMultipliersAt + kGroups * kPanel;
    static constexpr int kScalesAt = kMinimumMultipliersAt + kMinimums * kGroups * kPanel;

    static constexpr uint32_t mask(int bits) { return 0x01010101u * ((1 << bits) - 1); }

    // Returns a quad of a block. `step` has its low bits, and `high` is where the high bits of quad 0 lie.
    template <class Word>
    static INLINE Word read(const std::byte* step, const std::byte* high, int quad) {
        const Word low = load<Word>(step) >> (quad % kStepQuads * kLowBits) & mask(kLowBits);
        if constexpr (kHighBits == 0) return low;
        const Word word = load<Word>(high + quad / kHighStepQuads * kStepBytes);
        const int place = quad % kHighStepQuads * kHighBits;
        const Word moved = word >> max(place - kLowBits, 0) << max(kLowBits - place, 0);
        return low | (moved & mask(kHighBits) << kLowBits);
    }

    template <class Word>
    static INLINE void write(Block block, int column, const Word* quads) {
        auto join = [&](int first, int count, int lowest, int bits) INLINED {
            Word word{};
            UNROLL
            for (int i = 0; i < count; i++) word |= (quads[first + i] >> lowest & mask(bits)) << (i * bits);
            return word;
        };
        for (int step = 0; step < kSteps; step++)
            store(block.step(step) + 4 * column, join(step * kStepQuads, kStepQuads, 0, kLowBits));
        for (int step = 0; step < kMultipliersAt / kStepBytes; step++) {
            store(block.side + step * kStepBytes + 4 * column,
                  join(step * kHighStepQuads, kHighStepQuads, kLowBits, kHighBits));
        }
    }
};

BlockBytes block_bytes(const Encoding& encoding) {
    if (encoding.format != Format::integer) return {kBlock * kPanel * float_bytes(encoding.format), 0};
    const int scale_bytes = kPanel * float_bytes(encoding.scale_format) * (encoding.offsets == Offsets::none ? 1 : 2);
    BlockBytes bytes{};
    with_layout(encoding.layout, [&]<int kLayout>() {
        bytes = {Codes<kLayout>::kSteps * kStepBytes, Codes<kLayout>::kScalesAt + scale_bytes};
    });
    return bytes;
}

// Loads kLanes numbers, from number `index` on.
INLINE Floats load_as(Format format, const std::byte* numbers, int index) {
    if (format == Format::f32) return load<Floats>(numbers + 4 * index);
    const Halves halves = load<Halves>(numbers + 2 * index);
    return format == Format::bf16 ? from_bf16(halves) : from_f16(halves);
}
