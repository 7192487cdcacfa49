// Passes over one row of logits. Tokens rank by logit, and by lowest id among equals.

float maximum(const float* x, int n) {
    Floats peaks[4] = {splat(-kInfinity), splat(-kInfinity), splat(-kInfinity), splat(-kInfinity)};
    Floats invalid{};
    for (int i = 0; i < n; i += 4 * kLanes) {
        UNROLL
        for (int j = 0; j < 4; j++) {
            Floats v = load_some(x + i + j * kLanes, n - i - j * kLanes, -kInfinity);
            peaks[j] = max(v, peaks[j]);
            invalid = v != v ? v : invalid;
        }
    }
    return any(invalid != invalid) ? __builtin_nanf("")
                                   : max_lanes(max(max(peaks[0], peaks[1]), max(peaks[2], peaks[3])));
}

int find_at_least(const float* x, int from, int n, float threshold) {
    for (; from + 4 * kLanes <= n; from += 4 * kLanes) {
        auto at = [&](int j) { return load<Floats>(x + from + j * kLanes); };
        if (any(max(max(at(0), at(1)), max(at(2), at(3))) >= threshold)) break;
    }
    while (from + kLanes <= n && !any(load<Floats>(x + from) >= threshold)) from += kLanes;
    while (from < n && !(x[from] >= threshold)) from++;
    return from;
}

// Sums term(i) over the vectors of a row, in short float sums that go into a double.
template <class Term>
INLINE float sum_row(int n, Term term) {
    double total = 0;
    for (int first = 0; first < n; first += 32 * kLanes) {
        Floats sums{};
        for (int i = first; i < min(n, first + 32 * kLanes); i += kLanes) sums += term(i);
        total += sum_lanes(sums);
    }
    return float(total);
}

float exp_sum(const float* x, int n, float peak, float scale) {
    return sum_row(n, [&](int i) { return exp((load_some(x + i, n - i, -kInfinity) - peak) * scale); });
}

INLINE Words scramble(Words x) {
    x = (x ^ x >> 16) * 0x7feb352d;
    x = (x ^ x >> 15) * 0x846ca68b;
    return x ^ x >> 16;
}

// A uniform draw in (0, 1) for each token. Small values, which give the large noise, keep all 32 bits of the hash.
INLINE Floats uniform(Words tokens, uint64_t key) {
    Words hash = scramble(scramble(tokens + uint32_t(key)) ^ uint32_t(key >> 32));
    Floats u = fma(to_floats(Ints(hash >> 16)), splat(0x1p-16f), (to_floats(Ints(hash & 0xffff)) + 0.5f) * 0x1p-32f);
    return min(u, splat(1 - 0x1p-24f));
}

// -log1p(-u). The ratio makes up for the rounding of 1 - u.
INLINE Floats exponential(Floats u) {
    Floats rest = 1 - u;
    return rest == 1 ? u : log(rest) * (u / (rest - 1));
}

// Adds the noise of backends/noise.py, in three short loops, because the CPU cannot overlap the turns of a long one.
void add_noise(const float* logits, const int32_t* ids, int n, float temperature, uint64_t key, float* scores) {
    key = (key ^ key >> 30) * 0xbf58476d1ce4e5b9 + 0x9e3779b97f4a7c15;
    key = (key ^ key >> 27) * 0x94d049bb133111eb;
    key ^= key >> 31;
    constexpr int kVectors = 32;
    for (int first = 0; first < n; first += kVectors * kLanes) {
        Floats draws[kVectors];
        for (int v = 0, i = first; v < kVectors; v++, i += kLanes) {
            Words tokens =
                ids ? Words(load_some(reinterpret_cast<const float*>(ids) + i, n - i)) : Words(lane_numbers() + i);
            draws[v] = uniform(tokens, key);
        }
        for (Floats& draw : draws) draw = exponential(draw);
        for (int v = 0, i = first; v < kVectors; v++, i += kLanes)
            store_some(scores + i, n - i, load_some(logits + i, n - i) - temperature * log(draws[v]));
    }
}

INLINE Ints ranks_before(Floats logits, int first, int token, float logit) {
    return (logits > logit) | ((logits == logit) & (lane_numbers() + first < token));
}

Standing standing(const float* logits, int n, int token, float peak, float scale) {
    const float logit = logits[token];
    Ints counts{};
    float mass = sum_row(n, [&](int i) {
        Floats x = load_some(logits + i, n - i, -kInfinity);
        if (!any(x >= logit)) return Floats{};
        Ints before = ranks_before(x, i, token, logit);
        counts -= before;
        return Floats(Ints(exp((x - peak) * scale)) & before);
    });
    return {mass, sum_lanes(counts)};
}

void keep_before(const float* logits, int n, int token, float* scores) {
    const float logit = logits[token];
    for (int i = 0; i < n; i += kLanes) {
        Ints before = ranks_before(load_some(logits + i, n - i), i, token, logit);
        store_some(scores + i, n - i, before ? load_some(scores + i, n - i) : splat(-kInfinity));
    }
}
