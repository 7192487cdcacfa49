// Products with coded weights, and activations that are rounded to bytes in the same blocks.
//
// Each block has an exact integer sum, which is then scaled and added to a float total. A run is the inputs whose
// codes are summed as they are: a group if there are multipliers, kBoundedRun inputs with kBounded (see layout.h), and
// else the whole block.

template <int kLayout, bool kBounded = false>
struct IntegerProduct {
    using Code = Codes<kLayout>;
    static constexpr bool kInteger = true;
    static constexpr int kBlockInputs = Code::kBlockInputs;
    static constexpr int kStepInputs = 4 * Code::kStepQuads;
    static constexpr int kSlab = kSlabBytes / kPanel;
    static constexpr int kColumnBytes = 4;
    static constexpr bool kGrouped = Code::kGroups > 0;
    static constexpr int kRun = kGrouped ? Code::kGroupInputs : kBounded ? kBoundedRun : kBlockInputs;
    static constexpr bool kSeveralRuns = kRun < kBlockInputs;
    static constexpr int kSpan = 4 * kStepInputs;                  // the inputs of four steps
    static constexpr int kTurn = kGrouped ? kSpan : kBlockInputs;  // the inputs of one turn of the inner loop
    static constexpr bool kSmall = Code::kBits < 8 && !Code::kTable;
    using Dot = IntegerDot<Code::kZero, kSmall || kBounded>;

    // From this many rows on, a slab is unpacked once for all tiles. With 0 that never pays.
    static constexpr int kRowsToUnpack = !kUnpacksOnce ? 0 : Code::kHighBits ? 8 : kGrouped ? 48 : 0;

    struct alignas(64) Staged {
        typename Dot::Quant values[kSlab];
        float scales[kSlab / kBlockInputs];
        int32_t starts[kSlab / kRun];
        float sums[kSlab / kRun];  // of each run's values
    };

    // The largest norm of the activations in one 16-bit sum. They are divided by their peak, so squares stay in range.
    static INLINE float largest_norm(const Floats (&x)[kBlockInputs / kLanes], float peak) {
        const float inverse = peak > 1e-30f ? 1 / peak : 0;
        float largest = 0;
        for (int run = 0; run < kBlockInputs; run += kRun) {
            Floats squares{};
            UNROLL
            for (int v = run / kLanes; v < (run + kRun) / kLanes; v++)
                squares = fma(x[v] * inverse, x[v] * inverse, squares);
            largest = max(largest, Dot::in_16_bits(squares, false));
        }
        return peak * __builtin_sqrtf(largest);
    }

    // The activation that becomes 127. It is more than the largest one if a path's narrow sums would overflow.
    static INLINE float full_scale(const Floats (&x)[kBlockInputs / kLanes]) {
        constexpr int kLargestLevel = Code::kMinimums ? (1 << Code::kBits) - 1 : Code::kZero;
        constexpr float kRoom = 32767.f / kLargestLevel - kRun / 2;  // rounding adds up to a half to each quant
        Ints peaks{};  // compared as integers, so that a NaN is the largest
        float widest = 0;
        for (int run = 0; run < kBlockInputs; run += kRun) {
            Floats sizes{};
            UNROLL
            for (int v = run / kLanes; v < (run + kRun) / kLanes; v++) {
                sizes += abs(x[v]);
                peaks = max(peaks, Ints(abs(x[v])));
                if constexpr (kNarrowSums && !kSmall)
                    peaks = max(peaks, Ints(abs(x[v] + shuffle<partner<1>>(x[v], x[v]))));
            }
            if constexpr (kSmall) widest = max(widest, Dot::in_16_bits(sizes, kGrouped));
        }
        const float peak = __builtin_bit_cast(float, max_lanes(peaks));
        if (!(peak < kInfinity)) return __builtin_nanf("");
        if constexpr (kBounded) return max(peak, largest_norm(x, peak) * (127 / (kActivationNorm - kRoundingNorm)));
        else return max(peak, widest * (127 / kRoom));
    }

    static INLINE void stage(const Floats (&x)[kBlockInputs / kLanes], Staged& out, int first) {
        const float peak = full_scale(x);
        const float factor = peak > 1e-30f ? 127 / peak : 0;
        out.scales[first / kBlockInputs] = peak * (1 / 127.f);
        for (int run = 0; run < kBlockInputs; run += kRun) {
            Ints sums{};
            UNROLL
            for (int i = run; i < run + kRun; i += kLanes) {
                const Ints quants = round_to_ints(x[i / kLanes] * factor);
                Dot::store_quants(out.values + first + i, quants);
                sums += quants;
            }
            out.starts[(first + run) / kRun] = Dot::start(sums);
            if constexpr (!kBounded) out.sums[(first + run) / kRun] = float(sum_lanes(sums));
        }
    }

    // The unsigned bytes of a quad of kLanes outputs. Code::kZero stands for a level of 0.
    static INLINE Words read_bytes(const Weights& weights, const std::byte* step, const std::byte* high, int quad) {
        const Words codes = Code::template read<Words>(step, high, quad);
        if constexpr (Code::kTable) return look_up(load<Words>(weights.table), codes);
        else return codes;
    }

    // The codes of kSpan inputs or more, from input `first` of a slab on.
    struct Span {
        const Weights& weights;
        const std::byte *steps, *side, *high;
        size_t stream_bytes;

        INLINE Span(const Weights& weights, Block slab, size_t first)
            : weights(weights), steps(slab.first + first / kStepInputs / kStreams * kStepBytes),
              side(slab.side + first / kBlockInputs * weights.side_bytes),
              high(side + first % kBlockInputs * Code::kHighBytes), stream_bytes(slab.stream_bytes) {}

        INLINE Words read(int quad, int vector) const {
            const int step = quad / Code::kStepQuads;
            const size_t at = step % kStreams * stream_bytes + step / kStreams * kStepBytes;
            const int column = vector * sizeof(Words);
            return read_bytes(weights, steps + at + column, high + column, quad);
        }
    };

    // Writes a slab as read_bytes() gives it: quad after quad, each with a word for every output of the panel.
    static void unpack(const Weights& weights, Block slab, int inputs, std::byte* bytes) {
        for (size_t span = 0; span < size_t(inputs); span += kSpan) {
            const Span codes(weights, slab, span);
            for_each_sum<kSpan / 4, kPanel / kLanes>([&](int quad, int v) INLINED {
                store(bytes + (span + 4 * quad) * kPanel + v * sizeof(Words), codes.read(quad, v));
            });
        }
    }

    // Adds one block to the totals. sum(row, vector) is its integer sum, and `first` its first input in the slab.
    template <int kRows, int kVectors, class Totals, class Sum>
    static INLINE void add_block(Totals& totals, const Encoding& encoding, const std::byte* side, int column,
                                 const Staged* x, unsigned first, Sum sum) {
        auto x_scale = [&](int r) INLINED { return splat(x[r].scales[first / kBlockInputs]); };
        auto number = [&](int index, int v) INLINED {
            return load_as(encoding.scale_format, side + Code::kScalesAt, index + column + v * kLanes);
        };
        Floats scales[kVectors];
        UNROLL
        for (int v = 0; v < kVectors; v++) scales[v] = number(0, v);
        for_each_sum<kRows, kVectors>([&](int r, int v) INLINED {
            totals[r][v] = fma(to_floats(sum(r, v)), scales[v] * x_scale(r), totals[r][v]);
        });
        if (Code::kTable || (kSeveralRuns && !Code::kMinimums) || encoding.offsets == Offsets::none) return;

        if constexpr (kTotalsInMemory) forget_memory();  // or the totals and scales stay in registers, and spill

        // An offset is the same for a whole run, so it meets only the sum of the run's activations.
        Floats offsets[kVectors];
        Floats sums[kRows][kVectors];
        UNROLL
        for (int v = 0; v < kVectors; v++) offsets[v] = number(kPanel, v);
        if constexpr (kGrouped) {
            for_each_sum<kRows, kVectors>([&](int r, int v) INLINED { sums[r][v] = Floats{}; });
            NO_UNROLL
            for (int group = 0; group < Code::kGroups; group++) {
                const std::byte* multipliers = side + Code::kMinimumMultipliersAt + group * kPanel + column;
                for_each_sum<kRows, kVectors>([&](int r, int v) INLINED {
                    const Floats multiplier = to_floats(widen_bytes(multipliers + v * kLanes));
                    sums[r][v] = fma(multiplier, splat(x[r].sums[first / kRun + group]), sums[r][v]);
                });
            }
        } else {
            for_each_sum<kRows, kVectors>([&](int r, int v) INLINED { sums[r][v] = splat(x[r].sums[first / kRun]); });
            // The integer sums took kZero for the zero point.
            UNROLL
            for (int v = 0; v < kVectors; v++) {
                if (encoding.offsets == Offsets::minimums) offsets[v] += scales[v] * float(Code::kZero);
                else offsets[v] = scales[v] * (float(Code::kZero) - offsets[v]);
            }
        }
        for_each_sum<kRows, kVectors>(
            [&](int r, int v) INLINED { totals[r][v] = fma(sums[r][v], offsets[v] * x_scale(r), totals[r][v]); });
    }

    // These are not lambdas, because GCC keeps sums in memory if nested lambdas capture them. That halves the
    // speed.

    template <int kRows, int kVectors>
    static INLINE void start_run(Ints (&sums)[kRows][kVectors], const Staged* x, size_t run) {
        UNROLL
        for (int r = 0; r < kRows; r++) {
            UNROLL
            for (int v = 0; v < kVectors; v++) sums[r][v] = Code::kZero ? splat(x[r].starts[run]) : Ints{};
        }
    }

    template <bool kUnpacked, int kRows, int kVectors>
    static INLINE void add_quad(Ints (&sums)[kRows][kVectors], const Weights& weights, const std::byte* step,
                                const std::byte* high, int quad, const Staged* x, size_t input) {
        typename Dot::Operand w[kVectors];
        UNROLL
        for (int v = 0; v < kVectors; v++) {
            const std::byte* from = step + v * sizeof(Words);
            w[v] =
                Dot::prepare(kUnpacked ? load<Words>(from) : read_bytes(weights, from, high + v * sizeof(Words), quad));
        }
        UNROLL
        for (int r = 0; r < kRows; r++) {
            UNROLL
            for (int v = 0; v < kVectors; v++) sums[r][v] = Dot::add(sums[r][v], w[v], x[r].values + input);
        }
    }

    template <int kRows, int kVectors>
    static INLINE void end_run(Ints (&block_sums)[kRows][kVectors], const Ints (&sums)[kRows][kVectors],
                               const std::byte* multipliers) {
        UNROLL
        for (int v = 0; v < kVectors; v++) {
            const Ints multiplier = kGrouped ? widen_bytes(multipliers + v * kLanes) : Ints{};
            UNROLL
            for (int r = 0; r < kRows; r++) {
                if constexpr (kGrouped) block_sums[r][v] = Dot::add_multiple(block_sums[r][v], sums[r][v], multiplier);
                else block_sums[r][v] += Dot::finish(sums[r][v]);
            }
        }
    }

    template <int kRows, int kVectors, bool kUnpacked, class Totals>
    static INLINE void add_slab(Totals& totals, const Tile<Staged>& tile) {
        const Weights& weights = *tile.weights;
        const Staged* x = tile.x;
        const int column = tile.column;
        const std::byte* unpacked = kUnpacked ? tile.unpacked + 4 * column : nullptr;
        const int side_bytes = weights.side_bytes;
        const std::byte* side = tile.block.side;
        const std::byte* next_side = side + kSlab / kBlockInputs * side_bytes;
        Cursor<IntegerProduct, kRows, kVectors> cursor(tile);

        for (size_t block = 0, end = tile.inputs; block < end; block += kBlockInputs, side += side_bytes) {
            Ints sums[kRows][kVectors];
            Ints block_sums[kRows][kVectors] = {};
            if constexpr (!kSeveralRuns) start_run(sums, x, block / kRun);
            NO_UNROLL
            for (size_t turn = 0; turn < kBlockInputs; turn += kTurn) {
                constexpr int kTurns = kBlockInputs / kTurn;
                UNROLL
                for (int at = 0; at < (Code::kScalesAt + 4 * kPanel) / kTurns; at += 64)
                    prefetch_stream(next_side + at);
                next_side += side_bytes / kTurns;
                const std::byte* high = side + turn * Code::kHighBytes + 4 * column;
                const std::byte* step = nullptr;
                UNROLL
                for (int quad = 0; quad < kTurn / 4; quad++) {
                    const size_t run = turn / kRun + 4 * quad / kRun;
                    if (quad % Code::kStepQuads == 0) step = cursor.next(quad / Code::kStepQuads % kStreams);
                    if (kSeveralRuns && 4 * quad % kRun == 0) start_run(sums, x, block / kRun + run);
                    const size_t input = block + turn + 4 * quad;
                    add_quad<kUnpacked>(sums, weights, kUnpacked ? unpacked + input * kPanel : step, high, quad, x,
                                        input);
                    if (kSeveralRuns && 4 * (quad + 1) % kRun == 0)
                        end_run(block_sums, sums, side + Code::kMultipliersAt + run * kPanel + column);
                    forget_memory();  // or the unrolled steps' loads move up, and take the registers
                }
            }
            add_block<kRows, kVectors>(totals, weights.encoding, side, column, x, block, [&](int r, int v) INLINED {
                return kSeveralRuns ? block_sums[r][v] : Dot::finish(sums[r][v]);
            });
        }
    }

    template <int kRows, int kVectors, bool kUnpacked = false>
    __attribute__((noinline)) static void multiply(const Tile<Staged>& tile) {
        if constexpr (kTotalsInMemory) {
            const auto totals = totals_in_memory<kRows, kVectors>(tile);
            add_slab<kRows, kVectors, kUnpacked>(totals, tile);
        } else {
            Floats totals[kRows][kVectors];
            load_tile(totals, tile.earlier, kPanel);
            add_slab<kRows, kVectors, kUnpacked>(totals, tile);
            store_tile(tile.sums, kPanel, totals);
        }
    }
};
