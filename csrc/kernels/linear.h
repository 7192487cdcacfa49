// Matrix products. Each output has one accumulator lane and adds a segment's inputs in order, whatever the tile.
// Segments are then added in order, so it makes no difference which thread summed which.
//
// A panel is taken in slabs that fit the L1 cache. Every tile of rows passes over the slab, and prefetches its share
// of the weights ahead, so that memory streams at an even pace under the arithmetic.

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
void stage_row_for(const LinearJob& job, int row, const float* source) {
    const Weights& weights = job.weights;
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

INLINE size_t result_start(const LinearJob& job, int row) {
    return size_t(job.out_rows ? job.out_rows[row] : row) * job.weights.width;
}

// Applies the bias, the gate and the residual. `count` outputs of the panel are real: a constant for all but the last
// panel.
template <bool kGated>
INLINE void finish_rows(const LinearJob& job, int panel, int count, int first_row, int rows, const float* sums) {
    constexpr int kColumns = kGated ? kPanel / 2 : kPanel;
    const float* bias = job.weights.bias;
    const float* residual = job.residual;
    float* out = job.out;
    for (int row = first_row; row < first_row + rows; row++, sums += kPanel) {
        const size_t at = result_start(job, row) + panel * kColumns;
        const float offset = row_offsets(job)[row];
        auto biased = [&](int c) INLINED {
            Floats sum = load<Floats>(sums + c) + offset;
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

INLINE void add_rows(float* totals, const float* sums, int rows) {
    for (int row = 0; row < rows; row++, totals += kPanel, sums += kPanel) {
        UNROLL
        for (int c = 0; c < kPanel; c += kLanes) store(totals + c, load<Floats>(totals + c) + load<Floats>(sums + c));
    }
}

void merge_products(const LinearJob& job, const ProductTask& task, int segments, size_t stride) {
    for (int segment = 1; segment < segments; segment++)
        add_rows(task.partial, task.partial + segment * stride, task.rows);
    finish(job, task.panel, task.first_row, task.rows, task.partial);
}

// The float sums of one task, as [row][kPanel].
class TaskSums {
public:
    INLINE TaskSums(const LinearJob& job, const ProductTask& task, int inputs)
        : begin(task.segment * kInputSegment), end(task.partial ? min(begin + kInputSegment, inputs) : inputs),
          job_(job), task_(task) {}

    // Where the segment of this input is summed.
    INLINE float* at(int input, int row) { return (input < begin + kInputSegment ? totals_ : later_) + row * kPanel; }

    // Takes note that these rows have been summed over the inputs below `stop`, which may lie past the end.
    INLINE void advance(int stop, int row, int rows) {
        if (stop < end && stop % kInputSegment != 0) return;
        float* totals = totals_ + row * kPanel;
        if (min(stop, end) > begin + kInputSegment) add_rows(totals, later_ + row * kPanel, rows);
        if (stop < end) return;
        if (task_.partial) __builtin_memcpy(task_.partial + row * kPanel, totals, sizeof(float) * rows * kPanel);
        else finish(job_, task_.panel, task_.first_row + row, rows, totals);
    }

    const int begin, end;  // the task's inputs

private:
    const LinearJob& job_;
    const ProductTask& task_;
    alignas(64) float totals_[kRowBlock * kPanel];
    alignas(64) float later_[kRowBlock * kPanel];
};

void prefetch_results(const LinearJob& job, int panel, int first_row, int rows) {
    const size_t columns = job.weights.gated ? kPanel / 2 : kPanel;
    for (int row = first_row; row < first_row + rows; row++) {
        const size_t at = result_start(job, row) + panel * columns;
        for (size_t c = 0; c < columns; c += 16) {
            __builtin_prefetch(job.out + at + c, 1);
            if (job.residual) __builtin_prefetch(job.residual + at + c);
        }
    }
}

template <class Product, int kMostRows, int kVectors, bool kUnpacked = false>
void accumulate(const LinearJob& job, const ProductTask& task) {
    const int panel = task.panel;
    const int first_row = task.first_row;
    const int rows = task.rows;
    TaskSums sums(job, task, job.weights.blocks * Product::kBlockInputs);
    alignas(64) static constexpr float kZeros[kMostRows * kPanel] = {};
    constexpr int kSlab = Product::kSlab;
    static_assert(kInputSegment % kSlab == 0);
    alignas(64) std::byte unpacked[kUnpacked ? kSlab * kPanel : 1];
    constexpr int kColumns = kVectors * kLanes;
    constexpr int kInputBytes = kStepBytes / Product::kStepInputs / kStreams;  // of an input in each stream
    const int tiles = ceil_div(rows, kMostRows);
    const int passes = tiles * (kPanel / kColumns);
    const int tile_rows = rows / tiles;
    const int longer_tiles = rows % tiles;
    // The first pass crosses a whole slab while the prefetches advance by one share, and it must stay behind them.
    constexpr int kSlabLength = kSlab * kInputBytes;
    const int lead = passes == 1 ? kStreamAhead : min(kSlabLength, kSlabLength - kSlabLength / passes + kStreamAhead);
    Tile<typename Product::Staged> tile;
    tile.weights = &job.weights;
    tile.unpacked = unpacked;
    tile.prefetch_stride = ceil_div(kStepBytes, passes);
    for (int first = sums.begin; first < sums.end; first += kSlab) {
        tile.block =
            find_block(job.weights, panel, first / Product::kBlockInputs, Product::kBlockInputs / Product::kStepInputs);
        tile.inputs = min(kSlab, sums.end - first);
        tile.next_weights = tile.block.first + lead;
        const int share = tile.inputs * kInputBytes / passes;
        if constexpr (kUnpacked) Product::unpack(job.weights, tile.block, tile.inputs, unpacked);
        const bool last = first + kSlab >= sums.end;
        for (int t = 0, row = 0; t < tiles; t++) {
            int count = tile_rows + (t < longer_tiles);
            tile.x = staged_at<Product>(job, first_row + row, first);
            tile.next_x = reinterpret_cast<const std::byte*>(
                t + 1 < tiles ? tile.x + count : staged_at<Product>(job, first_row, last ? 0 : first + kSlab));
            if (last && !task.partial) prefetch_results(job, panel, first_row + row, count);
            for (tile.column = 0; tile.column < kPanel; tile.column += kColumns, tile.next_weights += share) {
                tile.sums = sums.at(first, row) + tile.column;
                tile.earlier = first % kInputSegment == 0 ? kZeros : tile.sums;
                with_constant<kMostRows>(count, [&](auto n) {
                    constexpr int kRows = decltype(n)::value;
                    // Rows that fill several tiles fill more than half of each.
                    if constexpr (kUnpacked && 2 * kRows > kMostRows)
                        Product::template multiply<kRows, kVectors, true>(tile);
                    else Product::template multiply<kRows, kVectors>(tile);
                });
            }
            sums.advance(first + kSlab, row, count);
            row += count;
        }
    }
}

template <class Product>
void multiply_for(const LinearJob& job, const ProductTask& task) {
    // So few rows leave registers for the whole width of a panel, which then needs only one pass.
    constexpr int kRows = Product::kInteger ? kIntRows : kFloatRows;
    constexpr int kWideRows = kRows * kTileVectors * kLanes / kPanel - Product::kInteger;
    if constexpr (kTileVectors * kLanes < kPanel && kWideRows > 0) {
        if (task.rows <= kWideRows) return accumulate<Product, kWideRows, kPanel / kLanes>(job, task);
    }
    if constexpr (Product::kRowsToUnpack > 0) {
        if (task.rows >= Product::kRowsToUnpack) return accumulate<Product, kRows, kTileVectors, true>(job, task);
    }
    accumulate<Product, kRows, kTileVectors>(job, task);
}
