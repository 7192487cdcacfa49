// Integer products on AMX's tile registers.
//
// A chunk of a panel is unpacked to bytes once, for all rows. Then each unit of 16 rows by 16 outputs gets its integer
// sums, while the vector units scale those of the unit before.
//
// A weight times its group's multiplier needs two bytes. They go to two planes, each with sums of its own, so that a
// whole block is summed inside the registers.

template <int kLayout>
struct AmxProduct {
    using Product = IntegerProduct<kLayout>;
    using Code = Codes<kLayout>;
    using Staged = typename Product::Staged;
    // Unsigned, because their arithmetic wraps.
    typedef uint8_t Bytes __attribute__((vector_size(sizeof(Words))));
    typedef uint16_t Shorts __attribute__((vector_size(sizeof(Words))));

    static constexpr bool kGrouped = Product::kGrouped;
    static constexpr int kBlockInputs = Code::kBlockInputs;
    static constexpr int kDepth = min(kBlockInputs, 64);  // the inputs of one instruction
    static constexpr int kTurns = kChunk / kDepth;
    static constexpr int kHalves = kPanel / kLanes;
    static constexpr int kLowPlaneBits = Code::kMinimums ? 3 : 8;

    using Planes = Words[kHalves][1 + kGrouped][kChunk / 4];
    using UnitSums = Ints[kGrouped ? 2 : kTurns][kTileRows];

    // Asks for the next weights a little at a time, so that memory streams under the arithmetic.
    struct Prefetcher {
        const std::byte *steps, *side;
        size_t stream_bytes;
        int step_stride, side_stride;

        INLINE void advance() {
            for (int at = 0; at < step_stride; at += 64) {
                UNROLL
                for (int stream = 0; stream < kStreams; stream++) prefetch_stream(steps + stream * stream_bytes + at);
            }
            for (int at = 0; at < side_stride; at += 64) prefetch_stream(side + at);
            steps += step_stride;
            side += side_stride;
        }
    };

    // `multiplier` has each output's multiplier in both halves of its lane.
    static INLINE void split_into_planes(Words bytes, Shorts multiplier, Words& low, Words& high) {
        if constexpr (Code::kMinimums) {
            // A code times three bits of its multiplier fits a byte, so two bytes are multiplied as one number.
            low = Words(Shorts(bytes) * (multiplier & 7));
            high = Words(Shorts(bytes) * (multiplier >> 3));
        } else {
            const Words even = Words((Shorts(bytes & 0x00ff00ff) - uint16_t{Code::kZero}) * multiplier);
            const Words odd = Words((Shorts(bytes >> 8 & 0x00ff00ff) - uint16_t{Code::kZero}) * multiplier);
            low = (even & 0x00ff00ff) | (odd << 8 & 0xff00ff00);
            high = (even >> 8 & 0x00ff00ff) | (odd & 0xff00ff00);
        }
    }

    static INLINE void unpack(const Weights& weights, Block chunk, int inputs, Planes& planes, Prefetcher& prefetcher) {
        constexpr int kSpan = max(Product::kSpan, 32);
        for (size_t span = 0; span < size_t(inputs); span += kSpan) {
            const typename Product::Span codes(weights, chunk, span);
            prefetcher.advance();
            for_each_sum<kHalves, kSpan / 4>([&](int half, int quad) INLINED {
                const Words bytes = codes.read(quad, half);
                if constexpr (kGrouped) {
                    const size_t group = span / Product::kRun + 4 * quad / Product::kRun;
                    const Words one =
                        Words(widen_bytes(codes.side + Code::kMultipliersAt + group * kPanel + half * kLanes));
                    split_into_planes(bytes, Shorts((one & 0xffff) | one << 16), planes[half][0][span / 4 + quad],
                                      planes[half][1][span / 4 + quad]);
                } else {
                    planes[half][0][span / 4 + quad] = Words(Bytes(bytes) - uint8_t{Code::kZero});
                }
            });
        }
    }

    // Starts one turn of a unit's sums. Those of a block are stored a turn after their last product, when it is done.
    template <int kTurn>
    static INLINE void start_turn(const int8_t* x, const Words (&planes)[1 + kGrouped][kChunk / 4], UnitSums& sums) {
        constexpr int kActivations = kActivationTile + kTurn % 2;
        constexpr int kQuad = kTurn * kDepth / 4;
        if constexpr (kTurn < kTurns) load_register<kActivations>(x + kTurn * kDepth, sizeof(Staged));
        if constexpr (kGrouped && kTurn < kTurns) {
            load_register<kWeightTile>(planes[0] + kQuad, sizeof(Words));
            multiply_bytes<0, kActivations, kWeightTile, false>();
            load_register<kWeightTile + 1>(planes[1] + kQuad, sizeof(Words));
            multiply_bytes<1, kActivations, kWeightTile + 1, !Code::kMinimums>();
        } else if constexpr (kGrouped) {
            store_and_clear<0>(sums[0], sizeof(Ints));
            store_and_clear<1>(sums[1], sizeof(Ints));
        } else {
            if constexpr (kTurn < kTurns) {
                load_register<kWeightTile + kTurn % 2>(planes[0] + kQuad, sizeof(Words));
                multiply_bytes<kTurn % 4, kActivations, kWeightTile + kTurn % 2, true>();
            }
            if constexpr (kTurn > 0) store_and_clear<(kTurn - 1) % 4>(sums[kTurn - 1], sizeof(Ints));
        }
    }

    // Activations come from the L2 cache, and a register waits for all of its rows.
    static INLINE void prefetch_rows(const Staged* x, int first, int turn) {
        constexpr int kRows = kTileRows / (kHalves * kTurns);
        UNROLL
        for (const Staged* row = x + turn * kRows; row < x + (turn + 1) * kRows; row++) {
            UNROLL
            for (int i = 0; i < kChunk; i += 64) __builtin_prefetch(row->values + first + i);
            __builtin_prefetch(row->scales);
            if constexpr (Code::kMinimums) __builtin_prefetch(row->sums + first / Product::kRun);
        }
    }

    // A unit whose integer sums are stored, and wait to be scaled.
    struct Unit {
        const Staged* x;
        const std::byte* side;
        int chunk;          // its first input
        int first, inputs;  // in the slab
        int row, column;
        const UnitSums* sums;
        float* totals;
    };

    static INLINE const float* earlier_totals(const Unit& unit) {
        alignas(64) static constexpr float kZeros[kTileRows * kPanel] = {};
        return unit.chunk % kInputSegment == 0 ? kZeros : unit.totals;
    }

    // Does one turn's share of the scaling. Without groups that is a block, and with them a quarter of the rows.
    template <int kTurn>
    static INLINE void scale_turn(const Weights& weights, const Unit& unit, Floats (&totals)[kTileRows][1]) {
        const UnitSums& sums = *unit.sums;
        if constexpr (kGrouped && kTurn % 2 == 0) {
            constexpr int kRows = 2 * kTileRows / kTurns;
            constexpr int kFirst = kTurn / 2 * kRows;
            Floats some[kRows][1];
            load_tile(some, earlier_totals(unit) + kFirst * kPanel, kPanel);
            Product::template add_block<kRows, 1>(
                some, weights.encoding, unit.side, unit.column, unit.x + kFirst, unit.first, [&](int r, int) INLINED {
                    return sums[0][kFirst + r] + Ints(Words(sums[1][kFirst + r]) << kLowPlaneBits);
                });
            store_tile(unit.totals + kFirst * kPanel, kPanel, some);
        } else if constexpr (!kGrouped) {
            if constexpr (kTurn == 0) load_tile(totals, earlier_totals(unit), kPanel);
            if (kTurn * kDepth < unit.inputs) {
                Product::template add_block<kTileRows, 1>(
                    totals, weights.encoding, unit.side + kTurn * weights.side_bytes, unit.column, unit.x,
                    unit.first + kTurn * kDepth, [&](int r, int) INLINED { return sums[kTurn][r]; });
            }
            if constexpr (kTurn == kTurns - 1) store_tile(unit.totals, kPanel, totals);
        }
    }

    static void multiply(const LinearJob& job, const ProductTask& task) {
        const int first_row = task.first_row;
        const int rows = task.rows;
        Planes planes;
        UnitSums sums[2];
        const Weights& weights = job.weights;
        TaskSums totals(job, task, weights.blocks * kBlockInputs);
        const int inputs = totals.end;
        const int units = kHalves * ceil_div(rows, kTileRows);
        shape_registers(kDepth);

        constexpr int kChunkBytes = kChunk / Product::kStepInputs * kStepBytes / kStreams;  // in each stream
        const int chunk_side_bytes = kChunk / kBlockInputs * weights.side_bytes;
        const int advances = kChunk / max(Product::kSpan, 32) + units * kTurns;
        Prefetcher prefetcher{nullptr, nullptr, 0, ceil_div(kChunkBytes, advances),
                              ceil_div(chunk_side_bytes, advances)};

        // Scaling lags one unit behind, also from one chunk to the next.
        Unit waiting{};
        for (int first = totals.begin; first < inputs || waiting.x; first += kChunk) {
            const Block chunk = find_block(weights, task.panel, first / kBlockInputs, Code::kSteps);
            const int count = min(kChunk, inputs - first);
            prefetcher.steps = chunk.first + kChunksAhead * kChunkBytes;
            prefetcher.stream_bytes = chunk.stream_bytes;
            prefetcher.side = chunk.side + kChunksAhead * chunk_side_bytes;
            if (count > 0) unpack(weights, chunk, count, planes, prefetcher);
            for (int index = 0; index < (count > 0 ? units : 1); index++) {
                const int half = index % kHalves;
                const int row = index / kHalves * kTileRows;
                const Staged* x = staged_at<Product>(job, first_row + row, first);
                const int in_slab = first % Product::kSlab;
                const bool last_rows = row + kTileRows >= rows;
                const int next_first = !last_rows ? first : first + kChunk < inputs ? first + kChunk : 0;
                const Staged* next_x = last_rows ? staged_at<Product>(job, first_row, next_first) : x + kTileRows;
                Floats unit_totals[kTileRows][1] = {};
                for_each_constant<kTurns + 1>([&](auto turn) INLINED {
                    constexpr int kTurn = decltype(turn)::value;
                    if (count > 0) start_turn<kTurn>(x->values + in_slab, planes[half], sums[half]);
                    if constexpr (kTurn < kTurns) {
                        prefetcher.advance();
                        prefetch_rows(next_x, next_first % Product::kSlab, half * kTurns + kTurn);
                        if (waiting.x) scale_turn<kTurn>(weights, waiting, unit_totals);
                    }
                });
                if (waiting.x && waiting.column + kLanes == kPanel)
                    totals.advance(waiting.chunk + kChunk, waiting.row, min(kTileRows, rows - waiting.row));
                waiting = {count > 0 ? x : nullptr,
                           chunk.side,
                           first,
                           in_slab,
                           count,
                           row,
                           half * kLanes,
                           &sums[half],
                           totals.at(first, row) + half * kLanes};
            }
        }
        release_registers();
    }
};
