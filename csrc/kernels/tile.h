// A tile is the rows and columns of a product whose sums fit the registers, over one slab of inputs.

// `Staged` is one row's slab of activations, in the form that the inner loop reads.
template <class Staged>
struct Tile {
    const Weights* weights;
    Block block;  // the slab's first
    int inputs;   // in whole blocks
    int column;
    const std::byte* unpacked;  // the slab, if it was unpacked for all tiles
    const Staged* x;
    const float* earlier;  // the sums over earlier slabs, which are `sums` or zeros, as [row][kPanel] from `column` on
    float* sums;
    const std::byte *next_weights, *next_x;
    int prefetch_stride;  // bytes of next_weights per step
};

// Walks a tile's steps, and prefetches as it goes.
template <class Product, int kRows, int kVectors>
struct Cursor {
    using Staged = typename Product::Staged;

    const std::byte *steps, *next_weights, *next_x;
    const ptrdiff_t stream_bytes;
    const ptrdiff_t prefetch_stride;

    INLINE Cursor(const Tile<Staged>& tile)
        : steps(tile.block.first + tile.column * Product::kColumnBytes), next_weights(tile.next_weights),
          next_x(tile.next_x), stream_bytes(tile.block.stream_bytes), prefetch_stride(tile.prefetch_stride) {}

    // Returns the next step. Streams are taken in turn, from 0.
    INLINE const std::byte* next(int stream) {
        if (kRows >= 4 && stream == 0) {
            constexpr int kBytes = ceil_div(kStreams * kRows * sizeof(Staged), Product::kSlab / Product::kStepInputs);
            UNROLL
            for (int at = 0; at < kBytes; at += 64) __builtin_prefetch(next_x + at);
            next_x += kBytes;
        }
        const std::byte* step = steps + stream * stream_bytes;
        const std::byte* ahead = next_weights + stream * stream_bytes;
        prefetch_stream(ahead);
        if constexpr (kVectors * kLanes == kPanel) prefetch_stream(ahead + prefetch_stride / 2);
        if (stream == kStreams - 1) {
            steps += kStepBytes;
            next_weights += prefetch_stride;
            asm("" : "+r"(steps), "+r"(next_weights));  // or GCC keeps a table of every step's offset on the stack
        }
        return step;
    }
};

// Calls body(row, vector) for each register of a tile.
template <int kRows, int kVectors, class Body>
INLINE void for_each_sum(Body body) {
    UNROLL
    for (int r = 0; r < kRows; r++) {
        UNROLL
        for (int v = 0; v < kVectors; v++) body(r, v);
    }
}

// A tile's sums where they lie, as [row][vector], for a product that has no registers to spare for them.
template <int kRows, int kVectors, class Staged>
INLINE auto totals_in_memory(const Tile<Staged>& tile) {
    const auto totals = reinterpret_cast<Floats(*)[kPanel / kLanes]>(tile.sums);
    if (tile.earlier != tile.sums)
        for_each_sum<kRows, kVectors>([&](int r, int v) INLINED { totals[r][v] = Floats{}; });
    return totals;
}
