// The gated delta net. Every token is two operations on the state S before it, whatever walk it is part of:
//
//   read:    u = beta * (v - decay * S^T k), and output = decay * S^T q + (k . q) * u
//   update:  S = decay * S + k u^T
//
// So a leaf of a tree needs no update, and a replayed token no read. Each column of S has one lane, and sums its keys
// in order. Neither the tile, nor whether a read shares its pass with an update, changes a bit.

constexpr int kTileColumns = kTileVectors * kLanes;
constexpr int kTilePanels = kTileColumns / kStatePanel;
constexpr int kLineFloats = 16;
constexpr int kWideVectors = 4;  // enough exponentials at once to hide their latency
constexpr float kUnitEps = 1e-6f;
constexpr int kRowsAhead = 4;      // the prefetch distance in activations
constexpr int kFetchingMoves = 8;  // the most moves over which the next tile's prefetches are spread
static_assert(kStateBlock % kTileColumns == 0 && kTileColumns % kStatePanel == 0);

// Into the L2 cache: rows lie a power of two apart, and would push each other out of the L1 cache.
INLINE void prefetch_floats(const float* from, int count) {
    for (int i = 0; i < count; i += kLineFloats) __builtin_prefetch(from + i, 0, 2);
}

INLINE float* record_of(const DeltaJob& job, KeyHead head, int token) {
    float* kept = job.kept_records[token];
    if (!kept) return head.records + size_t(token) * job.shape.record;
    return kept + (size_t(head.layer) * job.shape.key_heads + head.index) * job.shape.record;
}

INLINE int values_at(const DeltaShape& shape, int member) {
    return 2 * shape.padded_key + member * (shape.padded_value + kGateFloats);
}

// Convolves `count` channels from `first` on, applies SiLU, and pads the result with zeros.
void convolve(const float* const* inputs, int taps, int first, int count, const float* weights, float* out,
              int padded) {
    int i = 0;
    for (; i + kWideVectors * kLanes <= count; i += kWideVectors * kLanes) {
        Floats sums[kWideVectors] = {};
        for (int tap = 0; tap < taps; tap++) {
            const float* x = inputs[tap] + first + i;
            const float* w = weights + tap * count + i;
            UNROLL
            for (int v = 0; v < kWideVectors; v++)
                sums[v] = fma(load<Floats>(x + v * kLanes), load<Floats>(w + v * kLanes), sums[v]);
        }
        UNROLL
        for (int v = 0; v < kWideVectors; v++) store(out + i + v * kLanes, gated(sums[v], sums[v]));
    }
    for (; i < padded; i += kLanes) {
        Floats sum{};
        for (int tap = 0; tap < taps; tap++)
            sum = fma(load_some(inputs[tap] + first + i, count - i), load_some(weights + tap * count + i, count - i),
                      sum);
        store(out + i, gated(sum, sum));
    }
}

// Gives k the length 1, and q the length 1 / sqrt(key_dim). Returns their product.
INLINE float normalise_pair(const DeltaShape& shape, float* q, float* k) {
    Floats q_squares{}, k_squares{}, products{};
    for (int i = 0; i < shape.padded_key; i += kLanes) {
        const Floats a = load<Floats>(q + i);
        const Floats b = load<Floats>(k + i);
        q_squares = fma(a, a, q_squares);
        k_squares = fma(b, b, k_squares);
        products = fma(a, b, products);
    }
    const float q_scale = 1 / __builtin_sqrtf((sum_lanes(q_squares) + kUnitEps) * float(shape.key_dim));
    const float k_scale = 1 / __builtin_sqrtf(sum_lanes(k_squares) + kUnitEps);
    for (int i = 0; i < shape.padded_key; i += kLanes) {
        store(q + i, load<Floats>(q + i) * q_scale);
        store(k + i, load<Floats>(k + i) * k_scale);
    }
    return sum_lanes(products) * q_scale * k_scale;
}

INLINE float softplus(float x) { return max(x, 0.f) + __builtin_log1pf(__builtin_expf(-__builtin_fabsf(x))); }

void make_records(const DeltaJob& job, KeyHead head, int first_row, int end_row) {
    const DeltaShape& shape = job.shape;
    const int taps = shape.taps;
    const int keys = shape.key_dim;
    const int values = shape.value_dim;
    const HeadChannels& channels = job.channels[head.index];
    const float* weights = job.convolution + size_t(head.index) * taps * (2 * keys + shape.group * values);
    auto prefetch_input = [&](const float* input) {
        for (const ChannelRange& range : channels.ranges) prefetch_floats(input + range.first, range.count);
    };
    auto prefetch_row = [&](int row) {
        if (row >= end_row) return;
        prefetch_input(job.windows[size_t(row + 1) * taps - 1]);
        if (job.kept_records[row]) prefetch_floats(record_of(job, head, row), shape.record);
    };
    for (int tap = 0; tap < taps - 1; tap++) prefetch_input(job.windows[size_t(first_row) * taps + tap]);
    prefetch_floats(weights, taps * (2 * keys + shape.group * values));
    for (int row = first_row; row < first_row + kRowsAhead; row++) prefetch_row(row);

    for (int row = first_row; row < end_row; row++) {
        const float* const* inputs = job.windows + size_t(row) * taps;
        prefetch_row(row + kRowsAhead);
        float* q = record_of(job, head, row);
        float* k = q + shape.padded_key;
        convolve(inputs, taps, channels.ranges[0].first, keys, weights, q, shape.padded_key);
        convolve(inputs, taps, channels.ranges[1].first, keys, weights + taps * keys, k, shape.padded_key);
        const float overlap = normalise_pair(shape, q, k);
        const float* b = job.ba + size_t(row) * 2 * shape.value_heads;
        const float* a = b + shape.value_heads;
        for (int member = 0; member < shape.group; member++) {
            const int value_head = head.index * shape.group + member;
            float* v = q + values_at(shape, member);
            convolve(inputs, taps, channels.ranges[2].first + member * values, values,
                     weights + taps * (2 * keys + member * values), v, shape.padded_value);
            const float step = softplus(a[value_head] + job.dt_bias[value_head]);
            const float decay = __builtin_expf(-job.rates[value_head] * step);
            store(v + shape.padded_value, Gates{decay, 1 / (1 + __builtin_expf(-b[value_head])), overlap});
        }
    }
}

// One pass over a tile of a state.
struct Sweep {
    const float* from;
    float* to;
    int keys;
    const float *update_k, *u;
    float decay;
    const float *q, *k;
    const char* ahead;  // another tile, to prefetch
    int ahead_step;
};

// Leaves S^T q and S^T k in `sums`. They are of the updated state, if there is an update.
template <bool kUpdates, bool kReads>
__attribute__((noinline)) void sweep_tile(const Sweep& sweep, float* sums) {
    const size_t panel = size_t(sweep.keys) * kStatePanel;
    const Sweep own = sweep;  // the stores below might alias the original
    const Floats decay = splat(own.decay);
    Floats u[1][kTileVectors] = {};
    Floats products[2][kTileVectors] = {};
    if constexpr (kUpdates) load_tile(u, own.u, 0);
    const char* ahead = own.ahead;
    for (size_t i = 0; i < size_t(own.keys); i++, ahead += own.ahead_step) {
        UNROLL
        for (int p = 0; p < kTilePanels; p++) __builtin_prefetch(ahead + p * panel * sizeof(float), 0, 2);
        const Floats update_k = splat(kUpdates ? own.update_k[i] : 0);
        const Floats q = splat(kReads ? own.q[i] : 0);
        const Floats k = splat(kReads ? own.k[i] : 0);
        UNROLL
        for (int v = 0; v < kTileVectors; v++) {
            const size_t at = v * kLanes / kStatePanel * panel + i * kStatePanel + v * kLanes % kStatePanel;
            Floats state = load<Floats>(own.from + at);
            if constexpr (kUpdates) {
                state = fma(update_k, u[0][v], state * decay);
                store(own.to + at, state);
            }
            if constexpr (kReads) {
                products[0][v] = fma(state, q, products[0][v]);
                products[1][v] = fma(state, k, products[1][v]);
            }
        }
    }
    if constexpr (kReads) store_tile(sums, kTileColumns, products);
}

// Makes a walk's moves on the tile that starts at `column`.
void walk_tile(const DeltaJob& job, const StateTask& task, int column, const float* next_tile, float* scratch) {
    const DeltaShape& shape = job.shape;
    const int value_head = task.head.index * shape.group + task.member;
    const size_t tile = size_t(shape.key_dim) * kTileColumns;
    const int values = values_at(shape, task.member);
    float* first_slot = task.matrix + size_t(column) * shape.key_dim;
    auto address = [&](int place) {
        return place < 0 ? scratch + ~place * tile : first_slot + place * job.slot_stride;
    };
    auto gates_of = [&](const float* record) { return load<Gates>(record + values + shape.padded_value); };
    const int fetching = min(task.count, kFetchingMoves);
    const int step = ceil_div(kStatePanel * sizeof(float), fetching);

    for (int index = 0; index < task.count; index++) {
        const StateMove& move = task.moves[index];
        Sweep sweep{address(move.from),         address(move.to), shape.key_dim, {}, {}, 0, {}, {}, {},
                    index < fetching ? step : 0};
        sweep.ahead = reinterpret_cast<const char*>(next_tile) + index * sweep.ahead_step * shape.key_dim;
        if (move.update != kNoToken) {
            const float* record = record_of(job, task.head, move.update);
            sweep.update_k = record + shape.padded_key;
            sweep.u = record + values + column;
            sweep.decay = gates_of(record).decay;
        }
        if (move.read == kNoToken) {
            if (move.update != kNoToken) sweep_tile<true, false>(sweep, nullptr);
            else __builtin_memcpy(sweep.to, sweep.from, tile * sizeof(float));
            continue;
        }

        float* record = record_of(job, task.head, move.read);
        float* v = record + values + column;
        float* out = job.out + (size_t(move.read) * shape.value_heads + value_head) * shape.value_dim + column;
        for (int i = 0; i < kTileColumns; i += kLineFloats) {
            __builtin_prefetch(v + i);
            __builtin_prefetch(out + i);
        }
        const Gates gates = gates_of(record);
        sweep.q = record;
        sweep.k = record + shape.padded_key;
        alignas(64) float sums[2 * kTileColumns];
        if (move.update != kNoToken) sweep_tile<true, true>(sweep, sums);
        else sweep_tile<false, true>(sweep, sums);
        UNROLL
        for (int i = 0; i < kTileColumns; i += kLanes) {
            const Floats u = (load<Floats>(v + i) - load<Floats>(sums + kTileColumns + i) * gates.decay) * gates.beta;
            store(v + i, u);
            const Floats output = fma(u, splat(gates.overlap), load<Floats>(sums + i) * gates.decay);
            store_some(out + i, shape.value_dim - column - i, output);
        }
    }
}

void walk_block(const DeltaJob& job, const StateTask& task, float* scratch) {
    for (int first = 0; first < kStateBlock; first += kTileColumns)
        walk_tile(job, task, task.column + first, task.upcoming + size_t(first) * job.shape.key_dim, scratch);
}

void gate_outputs(const DeltaJob& job, int key_head, int first_row, int end_row) {
    const DeltaShape& shape = job.shape;
    const int dim = shape.value_dim;
    const size_t width = size_t(shape.value_heads) * dim;
    const size_t first = size_t(key_head) * shape.group * dim;
    auto outputs = [&](int row) { return job.out + row * width + first; };
    auto gates = [&](int row) { return job.qkvz + row * (shape.channels + width) + shape.channels + first; };
    for (int row = first_row; row < end_row; row++) {
        if (row + kRowsAhead < end_row) {
            prefetch_floats(outputs(row + kRowsAhead), shape.group * dim);
            prefetch_floats(gates(row + kRowsAhead), shape.group * dim);
        }
        for (int member = 0; member < shape.group; member++) {
            float* out = outputs(row) + member * dim;
            const float scale = inverse_rms(out, dim, job.norm.eps);
            for (int i = 0; i < dim; i += kLanes) {
                const Floats z = load_some(gates(row) + member * dim + i, dim - i);
                const Floats normed = load_some(out + i, dim - i) * scale * load_some(job.norm.weight + i, dim - i);
                store_some(out + i, dim - i, normed * gated(z, z));
            }
        }
    }
}
