// Matrix products. Each output has one accumulator lane and adds its inputs in order, whatever the tile.
//
// A panel is taken in slabs that fit the L1 cache. Every tile of rows passes over the slab, and prefetches its share
// of the next one, so that memory streams at an even pace under the arithmetic.

// The staging area starts with each row's product with the centre of the weights.
INLINE float* row_offsets(const LinearJob& job) { return reinterpret_cast<float*>(job.staged); }
INLINE size_t offsets_bytes(int rows) { return (size_t(rows) * sizeof(float) + 63) / 64 * 64; }

// Then come the rows, as [slab][row], so that a tile's rows are a constant distance apart.
template <class Product>
INLINE auto* staged_at(const LinearJob& job, int row, unsigned input) {
    const size_t index = size_t(input / Product::kSlab) * job.rows + row;
    return reinterpret_cast<typename Product::Staged*>(job.staged + offsets_bytes(job.rows)) + index;
}

template <class Product>
size_t staged_bytes_for(const Weights& weights, int rows) {
    const size_t slabs = ceil_div(weights.inputs, Product::kSlab);
    return offsets_bytes(rows) + slabs * rows * sizeof(typename Product::Staged);
}

// Reads a row of activations, normalised, in the order of the weights' columns.
struct RowReader {
    const float *source, *norm;
    const int32_t* order;
    int inputs;
    float scale;

    __attribute__((noinline)) Floats gather(const float* from, int first) const {
        Floats x{};
        for (int i = 0; i < min(kLanes, inputs - first); i++) x[i] = from[order[first + i]];
        return x;
    }

    INLINE Floats take(const float* from, int first) const {
        return order ? gather(from, first) : load_some(from + first, inputs - first);
    }

    __attribute__((noinline)) Floats read_with_checks(int first) const {
        return norm ? take(source, first) * scale * take(norm, first) : take(source, first);
    }

    // Inputs past the end are zero.
    template <int kVectors>
    INLINE void read(int first, Floats (&x)[kVectors]) const {
        const bool needs_checks = order || first + kVectors * kLanes > inputs;
        UNROLL
        for (int v = 0, i = first; v < kVectors; v++, i += kLanes) {
            if (needs_checks) x[v] = read_with_checks(i);
            else x[v] = norm ? load<Floats>(source + i) * scale * load<Floats>(norm + i) : load<Floats>(source + i);
        }
    }
};

// Applies to a block of activations what Tercel's own quantiser took out of the weights. Returns the new `offset`.
INLINE Floats rotate(const Weights& weights, int first, Floats (&x)[kBlockVectors], Floats offset) {
    UNROLL
    for (int v = 0, i = first; v < kBlockVectors; v++, i += kLanes) {
        offset = fma(x[v], load<Floats>(weights.centre + i), offset);
        x[v] *= load<Floats>(weights.balance + i);
    }
    hadamard(x);
    return offset;
}

template <class Product>
void stage_row_for(const LinearJob& job, int row) {
    const Weights& weights = job.weights;
    const float* source = job.x + size_t(row) * weights.inputs;
    const float scale = job.norm.weight ? inverse_rms(source, weights.inputs, job.norm.eps) : 1;
    const RowReader reader{source, job.norm.weight, weights.order, weights.inputs, scale};
    constexpr int kVectors = Product::kBlockInputs / kLanes;
    Floats offset{};
    for (int first = 0; first < weights.inputs; first += Product::kBlockInputs) {
        Floats x[kVectors];
        reader.read(first, x);
        if constexpr (Product::kInteger && kVectors == kBlockVectors) {
            if (weights.encoding.rotated) offset = rotate(weights, first, x, offset);
        }
        Product::stage(x, *staged_at<Product>(job, row, first), unsigned(first) % Product::kSlab);
    }
    row_offsets(job)[row] = sum_lanes(offset);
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
        auto biased = [&](int c) INLINED {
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

template <class Product, int kMostRows, int kVectors, bool kUnpacked = false>
void accumulate(const LinearJob& job, int panel, int first_row, int rows) {
    alignas(64) static constexpr float kZeros[kMostRows * kPanel] = {};
    alignas(64) float sums[kRowBlock * kPanel];
    constexpr int kSlab = Product::kSlab;
    alignas(64) std::byte unpacked[kUnpacked ? kSlab * kPanel : 1];
    constexpr int kColumns = kVectors * kLanes;
    constexpr int kInputBytes = kStepBytes / Product::kStepInputs / kStreams;  // of an input in each stream
    const int inputs = job.weights.blocks * Product::kBlockInputs;
    const int tiles = ceil_div(rows, kMostRows);
    const int passes = tiles * (kPanel / kColumns);
    const int tile_rows = rows / tiles;
    const int longer_tiles = rows % tiles;
    Tile<typename Product::Staged> tile;
    tile.weights = &job.weights;
    tile.unpacked = unpacked;
    tile.prefetch_stride = ceil_div(kStepBytes, passes);
    for (int first = 0; first < inputs; first += kSlab) {
        tile.block =
            find_block(job.weights, panel, first / Product::kBlockInputs, Product::kBlockInputs / Product::kStepInputs);
        tile.inputs = min(kSlab, inputs - first);
        tile.next_weights = tile.block.first + (passes == 1 ? kStreamAhead : kSlab * kInputBytes);
        const int share = tile.inputs * kInputBytes / passes;
        if constexpr (kUnpacked) Product::unpack(job.weights, tile.block, tile.inputs, unpacked);
        const bool last = first + kSlab >= inputs;
        for (int t = 0, row = 0; t < tiles; t++) {
            int count = tile_rows + (t < longer_tiles);
            tile.x = staged_at<Product>(job, first_row + row, first);
            tile.next_x = reinterpret_cast<const std::byte*>(
                t + 1 < tiles ? tile.x + count : staged_at<Product>(job, first_row, last ? 0 : first + kSlab));
            if (last) prefetch_results(job, panel, first_row + row, count);
            for (tile.column = 0; tile.column < kPanel; tile.column += kColumns, tile.next_weights += share) {
                tile.sums = sums + row * kPanel + tile.column;
                tile.earlier = first == 0 ? kZeros : tile.sums;
                with_constant<kMostRows>(count, [&](auto n) {
                    constexpr int kRows = decltype(n)::value;
                    // Rows that fill several tiles fill more than half of each.
                    if constexpr (kUnpacked && 2 * kRows > kMostRows)
                        Product::template multiply<kRows, kVectors, true>(tile);
                    else Product::template multiply<kRows, kVectors>(tile);
                });
            }
            if (last) finish(job, panel, first_row + row, count, sums + row * kPanel);
            row += count;
        }
    }
}

template <class Product>
void multiply_for(const LinearJob& job, int panel, int first_row, int rows) {
    // So few rows leave registers for the whole width of a panel, which then needs only one pass.
    constexpr int kRows = Product::kInteger ? kIntRows : kFloatRows;
    constexpr int kWideRows = kRows * kTileVectors * kLanes / kPanel - Product::kInteger;
    if constexpr (kTileVectors * kLanes < kPanel && kWideRows > 0) {
        if (rows <= kWideRows) return accumulate<Product, kWideRows, kPanel / kLanes>(job, panel, first_row, rows);
    }
    if constexpr (Product::kRowsToUnpack > 0) {
        if (rows >= Product::kRowsToUnpack)
            return accumulate<Product, kRows, kTileVectors, true>(job, panel, first_row, rows);
    }
    accumulate<Product, kRows, kTileVectors>(job, panel, first_row, rows);
}
