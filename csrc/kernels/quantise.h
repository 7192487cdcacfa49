// Tercel's own quantiser.
//
// It stores each block after a Hadamard transform, which activations undergo too. That spreads an outlier over its
// block, so that blocks of 64 lose less than plain blocks of 32, at half the cost of rescaling.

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

// The largest norm of the weights in one 16-bit sum, as a multiple of `extreme`.
INLINE Floats largest_norm(const Floats (&w)[kBlock], Floats extreme) {
    const Floats inverse = reciprocal_or_zero(extreme);
    Floats squares[kBlock / kBoundedRun][2] = {};
    UNROLL
    for (int i = 0; i < kBlock; i++) {
        Floats& sum = squares[i / kBoundedRun][i / 2 % 2];
        sum = fma(w[i] * inverse, w[i] * inverse, sum);
    }
    Floats largest{};
    for (const auto& run : squares) largest = max(largest, max(run[0], run[1]));
    for (int lane = 0; lane < kLanes; lane++) largest[lane] = __builtin_sqrtf(largest[lane]);
    return largest;
}

// Of `smallest` and the next few bf16 numbers, the scale that rounds with the least squared error. That wins back a
// part of what the bound on the norm costs.
INLINE Floats best_scale_from(const Floats (&w)[kBlock], Floats smallest) {
    constexpr uint32_t kTries = 8;
    const Floats first = from_bf16(to_bf16(smallest));
    const Floats unit = reciprocal_or_zero(first);
    Floats best = first;
    Floats least_error = splat(kInfinity);
    for (uint32_t step = 0; step < kTries; step++) {
        const Floats scale = Floats(Words(first) + (step << 16));
        const Floats factor = reciprocal_or_zero(scale);
        Floats squares[4] = {};
        for (int i = 0; i < kBlock; i += 4) {
            UNROLL
            for (int j = 0; j < 4; j++) {
                const Floats miss = w[i + j] * factor - round(min(w[i + j] * factor, splat(127.f)));
                squares[j] = fma(miss, miss, squares[j]);
            }
        }
        const Floats error = (squares[0] + squares[1] + squares[2] + squares[3]) * (scale * unit) * (scale * unit);
        best = error < least_error ? scale : best;
        least_error = min(error, least_error);
    }
    return best;
}

// A signed scale for each lane's block. Below 8 bits, the least-squares fit of the best of a few clipping points.
template <int kBits>
INLINE Floats choose_scale(const Floats (&w)[kBlock]) {
    constexpr int kZero = 1 << (kBits - 1);
    Floats low = w[0];
    Floats high = w[0];
    for (Floats x : w) {
        low = min(low, x);
        high = max(high, x);
    }
    Floats extreme = -low > high ? low : high;
    if constexpr (kBits == 8 && kNarrowSums) {
        const Floats share = max(splat(1.f / kZero), largest_norm(w, extreme) * (1 / (kWeightNorm - kRoundingNorm)));
        return best_scale_from(w, -extreme * share);
    }
    if constexpr (kBits == 8) return extreme * (-1.f / kZero);

    Floats best = extreme * (-1.f / kZero);
    Floats best_gain{};
    Floats inverse = reciprocal_or_zero(extreme);
    constexpr float overshoots[] = {-0.8f, -0.3f, 0.1f, 0.5f,
                                    0.9f,  1.4f,  2.f};  // of the extreme, past the lowest level
    for (float overshoot : overshoots) {
        Floats factor = inverse * -(kZero + overshoot);
        Floats cross[2] = {};
        Floats squares[2] = {};
        for (int i = 0; i < kBlock; i += 2) {
            UNROLL
            for (int j = 0; j < 2; j++) {
                Floats q = round(clamp(w[i + j] * factor, -kZero, kZero - 1));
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

// Writes one block of the kLanes outputs from `column` on. w[i] holds input i of each.
template <class Codes>
INLINE void quantise_block(Floats (&w)[kBlock], const float* inverse_balance, int column, Block block) {
    for (int i = 0; i < kBlock; i++) w[i] *= inverse_balance[i];
    hadamard_across<kBlock>(w);
    Halves scale = to_bf16(choose_scale<Codes::kBits>(w));
    store(block.side + Codes::kScalesAt + 2 * column, scale);
    Floats factor = reciprocal_or_zero(from_bf16(scale));
    constexpr int kZero = Codes::kZero;
    Words quads[kBlock / 4] = {};
    UNROLL
    for (int i = 0; i < kBlock; i++)
        quads[i / 4] |= (Words(round_to_ints(clamp(w[i] * factor, -kZero, kZero - 1))) + kZero) << (i % 4 * 8);
    Codes::write(block, column, quads);
}
