// Checkpoint rows to panels and back.
//
// A panel is a sequence of groups, and a group a sequence of 128-byte steps. A step holds one 32-bit word for each of
// the 32 outputs: one f32, two bf16, four bytes, or eight nibbles (inputs 0-3 in the low ones) of consecutive inputs.
// An f16 step is the 32 outputs of one input, then those of the next. Integers are unsigned, around a zero point.
//
// A matrix's steps are dealt in turn to kStreams equal parts of its memory. Reading them in order then makes that many
// streams, which some cores need to reach their read rate. The scales of the integer formats follow, in the same order.
//
// Integer formats store each group after a Hadamard transform, which activations undergo too. It spreads an outlier
// over its group, so that groups of 64 lose less than plain groups of 32, at half the cost of rescaling.

constexpr int kStepBytes = 4 * kPanel;
constexpr int zero_point(Format format) { return format == Format::int8 ? 128 : 8; }

// Where one group of one panel lies.
struct Group {
    std::byte *first, *scales;
    size_t stream_bytes;

    INLINE std::byte* step(int i) const { return first + i % kStreams * stream_bytes + i / kStreams * kStepBytes; }
    INLINE std::byte* f16(int input, int column) const { return step(input / 2) + 2 * (input % 2 * kPanel + column); }
};

INLINE Group find_group(const Weights& weights, int panel, int group) {
    const size_t index = size_t(panel) * weights.groups + group;
    return {weights.panels + index * (kGroupBytes[int(weights.format)] / kStreams),
            is_integer(weights.format) ? weights.scales + index * kScaleBytes : nullptr, weights.stream_bytes};
}

INLINE Floats load_source(SourceRow row, int from, int inputs) {
    int count = row.data ? inputs - from : 0;
    int size = row.format == Format::f32 ? 4 : 2;
    if (count <= 0) return Floats{};
    const std::byte* data = static_cast<const std::byte*>(row.data) + size_t(from) * size;
    std::byte padded[sizeof(Floats)];
    if (count < kLanes) [[unlikely]] {
        store(padded, Floats{});
        __builtin_memcpy(padded, data, count * size);
        data = padded;
    }
    if (row.format == Format::f32) return load<Floats>(data);
    return row.format == Format::bf16 ? from_bf16(load<Halves>(data)) : from_f16(load<Halves>(data));
}

INLINE Floats load_centred(SourceRow row, int from, const Weights& weights) {
    return load_source(row, from, weights.inputs) - load<Floats>(weights.centre + from);
}

void add_to_columns(SourceRow row, const Weights& weights, float* sums) {
    for (int i = 0; i < weights.inputs; i += kLanes)
        store(sums + i, load<Floats>(sums + i) + load_source(row, i, weights.inputs));
}

// Adds the row's squares, relative to their mean.
void add_column_energy(SourceRow row, const Weights& weights, float* energy) {
    Floats squares{};
    for (int i = 0; i < weights.inputs; i += kLanes) {
        Floats w = load_centred(row, i, weights);
        squares = fma(w, w, squares);
    }
    float mean = sum_lanes(squares) / float(weights.inputs);
    float scale = 1 / mean;
    if (!(mean > 1e-30f && mean < kInfinity)) return;
    for (int i = 0; i < weights.inputs; i += kLanes) {
        Floats w = load_centred(row, i, weights);
        store(energy + i, fma(w * w, splat(scale), load<Floats>(energy + i)));
    }
}

INLINE Floats reciprocal_or_zero(Floats x) { return abs(x) > 1e-30f ? 1 / x : Floats{}; }

// A signed scale for each lane's group. For int4, the least-squares fit of the best of a few clipping points.
template <Format kFormat>
INLINE Floats choose_scale(const Floats (&w)[kGroup]) {
    Floats low = w[0];
    Floats high = w[0];
    for (Floats x : w) {
        low = min(low, x);
        high = max(high, x);
    }
    Floats extreme = -low > high ? low : high;
    if constexpr (kFormat == Format::int8) return extreme * (-1 / 128.f);

    Floats best = extreme * (-1 / 8.f);
    Floats best_gain{};
    Floats inverse = reciprocal_or_zero(extreme);
    constexpr float extreme_levels[] = {-7.2f, -7.7f, -8.1f, -8.5f, -8.9f, -9.4f, -10.f};
    for (float level : extreme_levels) {
        Floats factor = inverse * level;
        Floats cross[2] = {};
        Floats squares[2] = {};
        for (int i = 0; i < kGroup; i += 2) {
            UNROLL
            for (int j = 0; j < 2; j++) {
                Floats q = round(clamp(w[i + j] * factor, -8, 7));
                cross[j] = fma(q, w[i + j], cross[j]);
                squares[j] = fma(q, q, squares[j]);
            }
        }
        Floats scale = (cross[0] + cross[1]) / (squares[0] + squares[1]);
        Floats gain = scale * (cross[0] + cross[1]);
        best = gain > best_gain ? scale : best;
        best_gain = max(gain, best_gain);
    }
    return best;
}

// Writes one group of the kLanes outputs from `column` on. w[i] holds input i of each.
template <Format kFormat>
INLINE void encode(Floats (&w)[kGroup], const float* inverse_balance, int column, Group group) {
    if constexpr (kFormat == Format::f32) {
        for (int i = 0; i < kGroup; i++) store(group.step(i) + 4 * column, w[i]);
    } else if constexpr (kFormat == Format::f16) {
        for (int i = 0; i < kGroup; i++) store(group.f16(i, column), to_f16(w[i]));
    } else if constexpr (kFormat == Format::bf16) {
        for (int i = 0; i < kGroup; i += 2)
            store(group.step(i / 2) + 4 * column, widen(to_bf16(w[i])) | widen(to_bf16(w[i + 1])) << 16);
    } else {
        for (int i = 0; i < kGroup; i++) w[i] *= inverse_balance[i];
        hadamard_across<kGroup>(w);
        Halves scale = to_bf16(choose_scale<kFormat>(w));
        store(group.scales + 2 * column, scale);
        Floats factor = reciprocal_or_zero(from_bf16(scale));
        constexpr int kZero = zero_point(kFormat);
        constexpr int kPerWord = kFormat == Format::int8 ? 4 : 8;
        for (int step = 0; step < kGroup / kPerWord; step++) {
            Words word{};
            UNROLL
            for (int j = 0; j < kPerWord; j++) {
                Words level = Words(round_to_ints(clamp(w[step * kPerWord + j] * factor, -kZero, kZero - 1))) + kZero;
                word |= level << (j % 4 * 8 + j / 4 * 4);
            }
            store(group.step(step) + 4 * column, word);
        }
    }
}

void pack_panel(const Weights& weights, int panel, const SourceRow* rows) {
    for (int group = 0; group < weights.groups; group++) {
        float inverse_balance[kGroup];
        if (is_integer(weights.format))
            for (int i = 0; i < kGroup; i++) inverse_balance[i] = 1 / (kGroup * weights.balance[group * kGroup + i]);
        for (int column = 0; column < kPanel; column += kLanes) {
            Floats w[kGroup];
            for (int i = 0; i < kGroup; i += kLanes) {
                Floats square[kLanes];
                for (int j = 0, from = group * kGroup + i; j < kLanes; j++) {
                    SourceRow row = rows[column + j];
                    square[j] =
                        weights.centre ? load_centred(row, from, weights) : load_source(row, from, weights.inputs);
                }
                transpose(square);
                UNROLL
                for (int j = 0; j < kLanes; j++) w[i + j] = square[j];
            }
            with_format(weights.format, [&]<Format kFormat>() {
                encode<kFormat>(w, inverse_balance, column, find_group(weights, panel, group));
            });
        }
    }
}

template <Format kFormat>
INLINE float decode(Group group, int column, int i) {
    auto word = [&](int step) { return group.step(step) + 4 * column; };
    auto bf16_at = [](const std::byte* at) { return __builtin_bit_cast(float, uint32_t(load<uint16_t>(at)) << 16); };
    if constexpr (kFormat == Format::f32) return load<float>(word(i));
    if constexpr (kFormat == Format::f16) return from_f16(Halves{load<uint16_t>(group.f16(i, column))})[0];
    if constexpr (kFormat == Format::bf16) return bf16_at(word(i / 2) + i % 2 * 2);
    int level = kFormat == Format::int8 ? int(word(i / 4)[i % 4]) : int(word(i / 8)[i % 4]) >> (i & 4) & 15;
    return float(level - zero_point(kFormat)) * bf16_at(group.scales + 2 * column);
}

void unpack_row(const Weights& weights, int row, float* out) {
    with_format(weights.format, [&]<Format kFormat>() {
        for (int group = 0; group < weights.groups; group++) {
            const Group from = find_group(weights, row / kPanel, group);
            float values[kGroup];
            for (int i = 0; i < kGroup; i++) values[i] = decode<kFormat>(from, row % kPanel, i);
            Floats w[kGroupVectors];
            __builtin_memcpy(w, values, sizeof w);
            if constexpr (is_integer(kFormat)) hadamard(w);
            for (int v = 0, i = group * kGroup; v < kGroupVectors; v++, i += kLanes) {
                if constexpr (is_integer(kFormat))
                    w[v] = fma(w[v], load<Floats>(weights.balance + i), load<Floats>(weights.centre + i));
                store_some(out + i, weights.inputs - i, w[v]);
            }
        }
    });
}
