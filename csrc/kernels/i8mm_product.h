// Integer products with Arm's SMMLA, which multiplies 8 inputs of two rows by those of two outputs.
//
// A slab is rearranged once for all rows: each vector then holds 8 signed levels of one output, and 8 of the next.

template <int kLayout>
struct I8mmProduct : IntegerProduct<kLayout> {
    using Product = IntegerProduct<kLayout>;
    using Code = Codes<kLayout>;
    using Staged = typename Product::Staged;
    static constexpr int kBlockInputs = Product::kBlockInputs;
    static constexpr int kRun = Product::kRun;
    static constexpr int kTurn = 16;  // the inputs in one vector of a row

    static constexpr int halves_at(int half, int lane) { return 2 * half + lane % 2 + lane / 2 * kLanes; }
    static constexpr int first_halves(int lane) { return halves_at(0, lane); }
    static constexpr int second_halves(int lane) { return halves_at(1, lane); }

    static void unpack(const Weights& weights, Block slab, int inputs, std::byte* bytes) {
        for (size_t span = 0; span < size_t(inputs); span += Product::kSpan) {
            const typename Product::Span codes(weights, slab, span);
            for_each_sum<Product::kSpan / 8, kPanel / kLanes>([&](int pair, int v) INLINED {
                auto levels = [&](int quad)
                                  INLINED { return Ints(uint8x16_t(codes.read(quad, v)) - uint8_t{Code::kZero}); };
                const Ints first = levels(2 * pair);
                const Ints second = levels(2 * pair + 1);
                std::byte* to = bytes + (span + 8 * pair) * kPanel + 2 * v * sizeof(Ints);
                store(to, shuffle<interleave<0>>(first, second));
                store(to + sizeof(Ints), shuffle<interleave<1>>(first, second));
            });
        }
    }

    // A square is the sums of two rows by two outputs. An odd last row is paired with itself.
    template <int kRows, int kSquares>
    static INLINE void add_turn(Ints (&squares)[(kRows + 1) / 2][kSquares], const std::byte* levels, const Staged* x,
                                size_t input) {
        constexpr int kPairs = (kRows + 1) / 2;
        Ints rows[kPairs][2];
        UNROLL
        for (int p = 0; p < kPairs; p++) {
            const Ints upper = load<Ints>(x[2 * p].values + input);
            const Ints lower = load<Ints>(x[min(2 * p + 1, kRows - 1)].values + input);
            rows[p][0] = shuffle<first_halves>(upper, lower);
            rows[p][1] = shuffle<second_halves>(upper, lower);
        }
        UNROLL
        for (int half = 0; half < 2; half++) {
            UNROLL
            for (int s = 0; s < kSquares; s++) {
                const auto outputs = load<int8x16_t>(levels + (input + 8 * half) * kPanel + s * sizeof(Ints));
                UNROLL
                for (int p = 0; p < kPairs; p++)
                    squares[p][s] = vmmlaq_s32(squares[p][s], int8x16_t(rows[p][half]), outputs);
            }
        }
    }

    template <int kRows, int kVectors, bool = true>
    __attribute__((noinline)) static void multiply(const Tile<Staged>& tile) {
        const auto totals = totals_in_memory<kRows, kVectors>(tile);
        const Weights& weights = *tile.weights;
        const std::byte* levels = tile.unpacked + 8 * tile.column;
        const std::byte* side = tile.block.side;
        Cursor<Product, kRows, kVectors> cursor(tile);
        static_assert(kStreams == 1);
        for (size_t block = 0; block < size_t(tile.inputs); block += kBlockInputs, side += weights.side_bytes) {
            for (int at = 0; at < weights.side_bytes; at += 64)
                prefetch_stream(side + Product::kSlab / kBlockInputs * weights.side_bytes + at);
            for (int step = 0; step < Code::kSteps; step++) cursor.next(0);  // only for its prefetches
            Ints block_sums[kRows][kVectors] = {};
            NO_UNROLL
            for (int run = 0; run < kBlockInputs / kRun; run++) {
                Ints squares[(kRows + 1) / 2][2 * kVectors] = {};
                UNROLL
                for (int turn = 0; turn < kRun; turn += kTurn)
                    add_turn<kRows>(squares, levels, tile.x, block + run * kRun + turn);
                Ints sums[kRows][kVectors];
                for_each_sum<kRows, kVectors>([&](int r, int v) INLINED {
                    const Ints left = squares[r / 2][2 * v];
                    const Ints right = squares[r / 2][2 * v + 1];
                    sums[r][v] = r % 2 ? shuffle<second_halves>(left, right) : shuffle<first_halves>(left, right);
                });
                Product::end_run(block_sums, sums, side + Code::kMultipliersAt + run * kPanel + tile.column);
            }
            Product::template add_block<kRows, kVectors>(totals, weights.encoding, side, tile.column, tile.x, block,
                                                         [&](int r, int v) INLINED { return block_sums[r][v]; });
        }
    }
};
