// Products with bf16 weights on AMX's tile registers.
//
// A register of weights is 16 steps of one stream, loaded from where they lie. Those are every kStreams-th pair of
// inputs in a slab, so activations are staged in that order. Up to 32 rows by 32 outputs are summed over a segment.

struct AmxBf16Product {
    static constexpr bool kInteger = false;
    static constexpr int kBlockInputs = kBlock;
    static constexpr int kBlockSteps = kBlock / 2;
    static constexpr int kSlab = 2 * kTileRows * kStreams;
    static constexpr int kStreamBytes = kTileRows * kStepBytes;  // of a slab
    static_assert(kStreams == 4 && kSlab == 2 * kBlock, "`stage` deals two blocks to four streams");

    struct Staged {
        Words pairs[kStreams];
    };

    // Lanes for two streams, from a block's 32 pairs of inputs.
    template <int kFirstStream>
    static constexpr int pair_in(int lane) {
        return lane % (kLanes / 2) * kStreams + kFirstStream + lane / (kLanes / 2);
    }

    static INLINE void stage(Floats (&x)[kBlockVectors], Staged& out, int first) {
        Halves halves[kBlockVectors];
        UNROLL
        for (int v = 0; v < kBlockVectors; v++) halves[v] = to_bf16(x[v]);
        const Words low = load<Words>(halves);
        const Words high = load<Words>(halves + 2);
        const Words dealt[] = {shuffle<pair_in<0>>(low, high), shuffle<pair_in<2>>(low, high)};
        if (first == 0) out = {};  // the slab's second block may lie past the last input
        UNROLL
        for (int stream = 0; stream < kStreams; stream++) {
            const Halves pairs = load<Halves>(reinterpret_cast<const Halves*>(dealt) + stream);
            store(reinterpret_cast<Halves*>(out.pairs + stream) + first / kBlock, pairs);
        }
    }

    // Zero activations would not cancel a NaN in the weights that follow a last, odd block. So a copy is padded.
    static INLINE Block padded_copy(Block block, std::byte* copy) {
        __builtin_memset(copy, 0, kStreams * kStreamBytes);
        for (int stream = 0; stream < kStreams; stream++)
            __builtin_memcpy(copy + stream * kStreamBytes, block.step(stream), kStreamBytes / 2);
        return {copy, nullptr, kStreamBytes};
    }

    // Adds one stream of a slab to the sums of one or two tiles of rows.
    static INLINE void add_stream(const std::byte* weights, const Staged* x, int stream, bool two_tiles) {
        load_register<kActivationTile>(x->pairs + stream, sizeof(Staged));
        load_register<kWeightTile>(weights, kStepBytes);
        multiply_bf16<0, kActivationTile, kWeightTile>();
        load_register<kWeightTile + 1>(weights + sizeof(Words), kStepBytes);
        multiply_bf16<1, kActivationTile, kWeightTile + 1>();
        if (!two_tiles) return;
        load_register<kActivationTile + 1>(x[kTileRows].pairs + stream, sizeof(Staged));
        multiply_bf16<2, kActivationTile + 1, kWeightTile>();
        multiply_bf16<3, kActivationTile + 1, kWeightTile + 1>();
    }

    static INLINE void prefetch_next(const std::byte* weights) {
        for (int at = 0; at < kStreamBytes; at += 64) prefetch_stream(weights + kStreamAhead + at);
    }

    static INLINE void store_sums(float* to, bool two_tiles) {
        constexpr ptrdiff_t kStride = kPanel * sizeof(float);
        store_and_clear<0>(to, kStride);
        store_and_clear<1>(to + kLanes, kStride);
        if (!two_tiles) return;
        store_and_clear<2>(to + kTileRows * kPanel, kStride);
        store_and_clear<3>(to + kTileRows * kPanel + kLanes, kStride);
    }

    static void multiply(const LinearJob& job, const ProductTask& task) {
        alignas(64) std::byte padded[kStreams * kStreamBytes];
        TaskSums sums(job, task, job.weights.blocks * kBlock);
        shape_registers(sizeof(Words));
        for (int segment = sums.begin; segment < sums.end; segment += kInputSegment) {
            const int end = min(segment + kInputSegment, sums.end);
            // The first rows fetch the segment from memory, and the others find it in the L2 cache.
            for (int row = 0; row < task.rows; row += 2 * kTileRows) {
                const int rows = min(2 * kTileRows, task.rows - row);
                for (int first = segment; first < end; first += kSlab) {
                    Block slab = find_block(job.weights, task.panel, first / kBlock, kBlockSteps);
                    if (first + kSlab > end) slab = padded_copy(slab, padded);
                    const Staged* x = staged_at<AmxBf16Product>(job, task.first_row + row, first);
                    for (int stream = 0; stream < kStreams; stream++) {
                        const std::byte* weights = slab.step(stream);
                        if (row == 0) prefetch_next(weights);
                        add_stream(weights, x, stream, rows > kTileRows);
                    }
                }
                store_sums(sums.at(segment, row), rows > kTileRows);
                sums.advance(end, row, rows);
            }
        }
        release_registers();
    }
};
