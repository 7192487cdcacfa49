// Matrix products. Each output has one accumulator lane and adds its inputs in order, whatever the tile.
//
// A panel is taken in blocks that fit the L1 cache. Every tile of rows passes over the block, and prefetches its share
// of the next one, so that memory streams at an even pace under the arithmetic.

#ifdef HAS_BF16_DOT
constexpr bool kHasBf16Dot = true;
#else
constexpr bool kHasBf16Dot = false;
template <class Pair>
Floats dot_bf16(Floats sum, Words weights, Pair pair);  // named, but never called
#endif

// One group of one row of activations, as the inner loop reads it.
template <Format kFormat>
struct Staged {
    float values[kGroup];
};

template <Format kFormat>
    requires(kFormat == Format::bf16 && kHasBf16Dot)
struct Staged<kFormat> {
    uint16_t values[kGroup];
};

template <Format kFormat>
    requires(is_integer(kFormat))
struct Staged<kFormat> {
    using Dot = IntegerDot<zero_point(kFormat)>;
    typename Dot::Quant values[kGroup];
    float scale;
    int32_t start;
};

constexpr int block_groups(Format format) { return min(kBlockBytes / kGroupBytes[int(format)], kBlockBytes / 2048); }
constexpr int group_steps(Format format) { return kGroupBytes[int(format)] / kStepBytes; }
constexpr int step_inputs(Format format) { return kGroup / group_steps(format); }

// The staging area starts with each row's product with the centre of the weights.
INLINE float* row_offsets(const LinearJob& job) { return reinterpret_cast<float*>(job.staged); }
INLINE size_t offsets_bytes(int rows) { return (size_t(rows) * sizeof(float) + 63) / 64 * 64; }

// Then come the rows, as [block][row][group of the block], so that a tile's rows are a constant distance apart.
template <Format kFormat>
INLINE Staged<kFormat>* staged_at(const LinearJob& job, int row, int group) {
    constexpr int kGroups = block_groups(kFormat);
    size_t index = (size_t(group / kGroups) * job.rows + row) * kGroups + group % kGroups;
    return reinterpret_cast<Staged<kFormat>*>(job.staged + offsets_bytes(job.rows)) + index;
}

size_t staged_bytes(const Weights& weights, int rows) {
    size_t size = 0;
    size_t groups = block_groups(weights.format);
    with_format(weights.format, [&]<Format kFormat>() { size = sizeof(Staged<kFormat>); });
    return offsets_bytes(rows) + ceil_div(weights.groups, groups) * groups * rows * size;
}

template <Format kFormat>
INLINE void quantise(Floats (&x)[kGroupVectors], Staged<kFormat>& out) {
    using Dot = typename Staged<kFormat>::Dot;
    hadamard(x);  // this also spreads a NaN to every lane, and so to the scale
    Floats peaks{};
    UNROLL
    for (Floats v : x) {
        peaks = max(peaks, abs(v));
        if constexpr (Dot::kBoundsPairs) peaks = max(peaks, abs(v + shuffle<partner<1>>(v, v)));
    }
    float peak = max_lanes(peaks);
    float factor = peak > 1e-30f ? 127 / peak : 0;
    Ints sums{};
    UNROLL
    for (int v = 0; v < kGroupVectors; v++) {
        Ints quants = round_to_ints(x[v] * factor);
        Dot::store_quants(out.values + v * kLanes, quants);
        sums += quants;
    }
    out.scale = peak * (1 / 127.f);
    out.start = Dot::start(sums);
}

void stage_row(const LinearJob& job, int row) {
    const Weights weights = job.weights;
    const float* source = job.x + size_t(row) * weights.inputs;
    const float* norm = job.norm.weight;
    const float scale = norm ? inverse_rms(source, weights.inputs, job.norm.eps) : 1;
    with_format(weights.format, [&]<Format kFormat>() {
        Floats offset{};
        // `count` is a constant for all but the last group, which drops the checks.
        auto stage_group = [&](int first, int count) __attribute__((always_inline)) {
            Staged<kFormat>& out = *staged_at<kFormat>(job, row, unsigned(first) / kGroup);
            Floats x[kGroupVectors];
            UNROLL
            for (int v = 0, i = 0; v < kGroupVectors; v++, i += kLanes) {
                x[v] = load_some(source + first + i, count - i);
                if (norm) x[v] = x[v] * scale * load_some(norm + first + i, count - i);
                if constexpr (is_integer(kFormat)) {
                    offset = fma(x[v], load<Floats>(weights.centre + first + i), offset);
                    x[v] *= load<Floats>(weights.balance + first + i);
                } else if constexpr (sizeof out.values[0] == 2) {
                    store(out.values + i, to_bf16(x[v]));
                } else {
                    store(out.values + i, x[v]);
                }
            }
            if constexpr (is_integer(kFormat)) quantise(x, out);
        };
        int first = 0;
        for (; first + kGroup <= weights.inputs; first += kGroup) stage_group(first, kGroup);
        if (first < weights.inputs) stage_group(first, weights.inputs - first);
        row_offsets(job)[row] = sum_lanes(offset);
    });
}

template <Format kFormat>
struct Tile {
    Group block;  // its first group
    int groups;
    int column;
    const Staged<kFormat>* x;
    const float* earlier;  // the sums over earlier blocks, as [row][kPanel] from `column` on
    float* sums;
    const std::byte *next_weights, *next_x;
    int prefetch_stride;  // bytes of next_weights per step
};

// Walks a tile's steps, and prefetches as it goes.
template <Format kFormat, int kRows, int kVectors>
struct Cursor {
    const std::byte *steps, *next_weights, *next_x;
    const ptrdiff_t stream_bytes;
    const ptrdiff_t prefetch_stride;

    INLINE Cursor(const Tile<kFormat>& tile)
        : steps(tile.block.first + tile.column * (kFormat == Format::f16 ? 2 : 4)), next_weights(tile.next_weights),
          next_x(tile.next_x), stream_bytes(tile.block.stream_bytes), prefetch_stride(tile.prefetch_stride) {}

    // Calls body(step, its number) for the next step of each stream.
    template <class Body>
    INLINE void take(Body body) {
        if constexpr (kRows >= 4) {
            constexpr int kBytes = ceil_div(kStreams * kRows * sizeof(Staged<kFormat>), group_steps(kFormat));
            UNROLL
            for (int at = 0; at < kBytes; at += 64) __builtin_prefetch(next_x + at);
            next_x += kBytes;
        }
        UNROLL
        for (int stream = 0; stream < kStreams; stream++) {
            const std::byte* ahead = next_weights + stream * stream_bytes;
            prefetch_stream(ahead);
            if constexpr (kVectors * kLanes == kPanel) prefetch_stream(ahead + prefetch_stride / 2);
            body(steps + stream * stream_bytes, stream);
        }
        steps += kStepBytes;
        next_weights += prefetch_stride;
    }
};

// Volatile, so that it takes no register from a tile.
constinit const volatile Words kHighHalves = Words{} + 0xffff0000;

template <Format kFormat, int kRows, int kVectors, class Value>
INLINE void float_step(Floats (&sums)[kRows][kVectors], const std::byte* step, const Value* x) {
    constexpr int kRowStride = block_groups(kFormat) * kGroup;
    constexpr int kInputs = step_inputs(kFormat);
    if constexpr (sizeof *x == 2) {
        UNROLL
        for (int r = 0; r < kRows; r++) {
            Ints pair = splat(load<int32_t>(x + r * kRowStride));
            UNROLL
            for (int v = 0; v < kVectors; v++)
                sums[r][v] = dot_bf16(sums[r][v], load<Words>(step + v * sizeof(Words)), pair);
        }
    } else {
        UNROLL
        for (int i = 0; i < kInputs; i++) {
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
                Floats value = splat(x[r * kRowStride + i]);
                UNROLL
                for (int v = 0; v < kVectors; v++) sums[r][v] = fma(w[v], value, sums[r][v]);
            }
            forget_memory();  // loading the words again is cheaper than the registers to keep them
        }
    }
}

template <Format kFormat, int kRows, int kVectors>
__attribute__((noinline)) void float_tile(const Tile<kFormat>& tile) {
    constexpr int kInputs = step_inputs(kFormat);
    Cursor<kFormat, kRows, kVectors> cursor(tile);
    Floats sums[kRows][kVectors];
    load_tile(sums, tile.earlier, kPanel);
    const auto* x = tile.x->values;
    for (const auto* end = x + tile.groups * kGroup; x < end; x += kStreams * kInputs) {
        cursor.take([&](const std::byte* step, int number)
                        __attribute__((always_inline)) { float_step<kFormat>(sums, step, x + number * kInputs); });
    }
    store_tile(tile.sums, kPanel, sums);
}

template <Format kFormat, int kRows, int kVectors>
INLINE void integer_step(Ints (&sums)[kRows][kVectors], const std::byte* step, const Staged<kFormat>* x, int first) {
    using Dot = typename Staged<kFormat>::Dot;
    constexpr int kInputs = step_inputs(kFormat);
    UNROLL
    for (int i = 0; i < kInputs; i += 4) {
        typename Dot::Operand w[kVectors];
        UNROLL
        for (int v = 0; v < kVectors; v++) {
            Words word = load<Words>(step + v * sizeof(Words));
            w[v] = Dot::prepare(kFormat == Format::int8 ? word : word >> i & 0x0f0f0f0f);
        }
        UNROLL
        for (int r = 0; r < kRows; r++) {
            UNROLL
            for (int v = 0; v < kVectors; v++)
                sums[r][v] = Dot::add(sums[r][v], w[v], x[r * block_groups(kFormat)].values + first + i);
        }
        if constexpr (kStreams > 1) forget_memory();  // or the unrolled steps' loads move up, and take the registers
    }
}

// Each group has an exact integer sum, which is then scaled and added to a float total.
template <Format kFormat, int kRows, int kVectors>
__attribute__((noinline)) void integer_tile(const Tile<kFormat>& tile) {
    using Dot = typename Staged<kFormat>::Dot;
    constexpr int kRowStride = block_groups(kFormat);
    constexpr int kInputs = step_inputs(kFormat);
    Cursor<kFormat, kRows, kVectors> cursor(tile);
    const std::byte* group_scales = tile.block.scales + 2 * tile.column;
    Floats totals[kRows][kVectors];
    load_tile(totals, tile.earlier, kPanel);
    const Staged<kFormat>* x = tile.x;
    for (const auto* end = x + tile.groups; x < end; x++, group_scales += kScaleBytes) {
        Ints sums[kRows][kVectors];
        UNROLL
        for (int r = 0; r < kRows; r++) {
            UNROLL
            for (int v = 0; v < kVectors; v++) sums[r][v] = splat(x[r * kRowStride].start);
        }
        __builtin_prefetch(group_scales + 8 * kScaleBytes);
        NO_UNROLL
        for (int i = 0; i < kGroup; i += kStreams * kInputs) {
            cursor.take([&](const std::byte* step, int number) __attribute__((always_inline)) {
                integer_step<kFormat>(sums, step, x, i + number * kInputs);
            });
        }
        Floats scales[kVectors];
        UNROLL
        for (int v = 0; v < kVectors; v++) scales[v] = from_bf16(load<Halves>(group_scales + 2 * v * kLanes));
        UNROLL
        for (int r = 0; r < kRows; r++) {
            Floats scale = splat(x[r * kRowStride].scale);
            UNROLL
            for (int v = 0; v < kVectors; v++)
                totals[r][v] = fma(to_floats(Dot::finish(sums[r][v])), scales[v] * scale, totals[r][v]);
        }
    }
    store_tile(tile.sums, kPanel, totals);
}

// Applies the bias, the gate and the residual. `count` outputs of the panel are real: a constant for all but the last
// panel.
template <bool kGated>
INLINE void finish_rows(const LinearJob& job, int panel, int count, int first_row, int rows, const float* sums) {
    constexpr int kColumns = kGated ? kPanel / 2 : kPanel;
    const size_t width = job.weights.width;
    const float* bias = job.weights.bias;
    const float* residual = job.residual;
    const float* offset = row_offsets(job) + first_row;
    float* out = job.out;
    for (size_t at = first_row * width + panel * kColumns; rows--; at += width, sums += kPanel, offset++) {
        auto biased = [&](int c) __attribute__((always_inline)) {
            Floats sum = load<Floats>(sums + c) + *offset;
            return bias ? sum + load<Floats>(bias + panel * kPanel + c) : sum;
        };
        UNROLL
        for (int c = 0; c < kColumns; c += kLanes) {
            Floats y = biased(c);
            if constexpr (kGated) y = y / (1 + exp(-y)) * biased(c + kColumns);
            if (residual) y += load_some(residual + at + c, count - c);
            store_some(out + at + c, count - c, y);
        }
    }
}

void finish(const LinearJob& job, int panel, int first_row, int rows, const float* sums) {
    const bool gated = job.weights.gated;
    const int columns = gated ? kPanel / 2 : kPanel;
    const int count = job.weights.width - panel * columns;
    if (gated) finish_rows<true>(job, panel, count, first_row, rows, sums);
    else if (count >= kPanel) finish_rows<false>(job, panel, kPanel, first_row, rows, sums);
    else finish_rows<false>(job, panel, count, first_row, rows, sums);
}

void prefetch_results(const LinearJob& job, int panel, int first_row, int rows) {
    const size_t width = job.weights.width;
    const size_t columns = job.weights.gated ? kPanel / 2 : kPanel;
    for (size_t at = first_row * width + panel * columns; rows--; at += width) {
        for (size_t c = 0; c < columns; c += 16) {
            __builtin_prefetch(job.out + at + c, 1);
            if (job.residual) __builtin_prefetch(job.residual + at + c);
        }
    }
}

template <Format kFormat, int kMostRows, int kVectors>
void accumulate(const LinearJob& job, int panel, int first_row, int rows) {
    alignas(64) static constexpr float kZeros[kMostRows * kPanel] = {};
    alignas(64) float sums[kRowBlock * kPanel];
    constexpr int kGroups = block_groups(kFormat);
    constexpr int kColumns = kVectors * kLanes;
    constexpr int kBytes = kGroupBytes[int(kFormat)] / kStreams;  // of a group in each stream
    const int tiles = ceil_div(rows, kMostRows);
    const int passes = tiles * (kPanel / kColumns);
    const int tile_rows = rows / tiles;
    const int longer_tiles = rows % tiles;
    Tile<kFormat> tile;
    tile.prefetch_stride = ceil_div(kStepBytes, passes);
    for (int group = 0; group < job.weights.groups; group += kGroups) {
        tile.block = find_group(job.weights, panel, group);
        tile.groups = min(kGroups, job.weights.groups - group);
        tile.next_weights = tile.block.first + (passes == 1 ? kStreamAhead : kGroups * kBytes);
        const int share = tile.groups * kBytes / passes;
        const int next_group = group + kGroups;
        const bool last = next_group >= job.weights.groups;
        for (int t = 0, row = 0; t < tiles; t++) {
            int count = tile_rows + (t < longer_tiles);
            tile.x = staged_at<kFormat>(job, first_row + row, group);
            tile.next_x = reinterpret_cast<const std::byte*>(
                t + 1 < tiles ? tile.x + count * kGroups : staged_at<kFormat>(job, first_row, last ? 0 : next_group));
            if (last) prefetch_results(job, panel, first_row + row, count);
            for (tile.column = 0; tile.column < kPanel; tile.column += kColumns, tile.next_weights += share) {
                tile.sums = sums + row * kPanel + tile.column;
                tile.earlier = group == 0 ? kZeros : tile.sums;
                with_constant<kMostRows>(count, [&](auto n) {
                    if constexpr (is_integer(kFormat)) integer_tile<kFormat, n.value, kVectors>(tile);
                    else float_tile<kFormat, n.value, kVectors>(tile);
                });
            }
            if (last) finish(job, panel, first_row + row, count, sums + row * kPanel);
            row += count;
        }
    }
}

void multiply(const LinearJob& job, int panel, int first_row, int rows) {
    with_format(job.weights.format, [&]<Format kFormat>() {
        // So few rows leave registers for the whole width of a panel, which then needs only one pass.
        constexpr int kRows = is_integer(kFormat) ? kIntRows : kFloatRows;
        constexpr int kWideRows = kRows * kTileVectors * kLanes / kPanel - is_integer(kFormat);
        if constexpr (kTileVectors * kLanes < kPanel && kWideRows > 0) {
            if (rows <= kWideRows) return accumulate<kFormat, kWideRows, kPanel / kLanes>(job, panel, first_row, rows);
        }
        accumulate<kFormat, kRows, kTileVectors>(job, panel, first_row, rows);
    });
}
