// Paged tree attention whose bits depend only on the keys and values that a row sees.
//
// A score is the same sum in any lane. Scores are then placed by position; the softmax takes the exact maximum and sums
// in lanes anchored at position 0; and values are added one position after another.

constexpr int kScoreKeys = kTileVectors * kLanes, kScoreBlocks = kScoreKeys / kKeyBlock;  // in one tile of scores
constexpr int kKeysAhead = 32, kValuesAhead = 32;                                         // prefetch distances
constexpr int kValueChunk = 64;  // positions whose values stay in the L1 cache for all queries

INLINE uint16_t* head_keys(const AttentionJob& job, int kv_head) {
    return job.cache + kv_head * 2 * kKeyBlock * job.padded_dim;
}

INLINE uint16_t* head_values(const AttentionJob& job, int kv_head) {
    return head_keys(job, kv_head) + kKeyBlock * job.padded_dim;
}

INLINE int64_t key_offset(const AttentionJob& job, int slot) {
    return slot / kKeyBlock * job.block_stride + slot % kKeyBlock;
}

INLINE const float* qkv_head(const AttentionJob& job, int row, int head) {
    return job.qkv + (size_t(row) * (job.heads + 2 * job.kv_heads) + head) * job.dim;
}

void rotate(const AttentionJob& job, int row, int head, NormView norm, float scale, float* __restrict out) {
    const float* x = qkv_head(job, row, head);
    float normed[kMaxHeadDim];
    if (norm.weight) normalise(x, job.dim, norm, normed), x = normed;
    const int half = job.dim / 2;
    const float *cosines = job.rotations + size_t(row) * job.dim, *sines = cosines + half;
    for (int i = 0; i < half; i += kLanes) {
        Floats a = load_some(x + i, half - i), b = load_some(x + half + i, half - i);
        Floats cosine = load_some(cosines + i, half - i), sine = load_some(sines + i, half - i);
        store_some(out + i, half - i, (a * cosine - b * sine) * scale);
        store_some(out + half + i, half - i, (b * cosine + a * sine) * scale);
    }
}

void store_row(const AttentionJob& job, int row, int kv_head) {
    const AttentionRow& place = job.rows[row];
    float key[kMaxHeadDim];
    rotate(job, row, job.heads + kv_head, job.key_norm, 1, key);
    const float* value = qkv_head(job, row, job.heads + job.kv_heads + kv_head);
    uint16_t* keys = head_keys(job, kv_head) + key_offset(job, place.slots[place.index]);
    uint16_t* values = head_values(job, kv_head) + place.value_offsets[place.index];
    for (int i = 0; i < job.padded_dim; i += kLanes) {
        auto rounded = [&](const float* x) { return to_f16(clamp(load_some(x + i, job.dim - i), -65504, 65504)); };
        store(values + i, rounded(value));
        uint16_t halves[kLanes];
        store(halves, rounded(key));
        UNROLL for (int j = 0; j < kLanes; j++) keys[(i + j) * kKeyBlock] = halves[j];
    }
}

// The keys of 16 indices, transposed: in place if their slots are one block in order, else gathered into `spare`.
// Lanes from `count` on hold anything.
INLINE const uint16_t* key_block(const AttentionJob& job, const uint16_t* keys, const int32_t* slots, int count,
                                 uint16_t* spare) {
    Ints misplaced{};
    UNROLL for (int i = 0; i < kKeyBlock; i += kLanes) {
        Ints lanes = lane_numbers() + i;
        misplaced |= (load<Ints>(slots + i) != (slots[0] & -kKeyBlock) + lanes) & (lanes < count);
    }
    if (!any(misplaced)) return keys + key_offset(job, slots[0] & -kKeyBlock);
    for (int lane = 0; lane < kKeyBlock; lane++) {
        const uint16_t* key = keys + key_offset(job, slots[lane]);
        for (int i = 0; i < job.dim; i++) spare[i * kKeyBlock + lane] = key[i * kKeyBlock];
    }
    return spare;
}

struct KeyTile {
    const uint16_t *blocks[kScoreBlocks], *upcoming[kScoreBlocks];
};

constexpr int kQueryStride = kMaxHeadDim + 16;  // not a power of two, which would crowd a few cache sets

template <int kQueries>
__attribute__((noinline)) void score_tile(KeyTile keys, int dim, const float* queries, float* scores, size_t stride) {
    Floats sums[kQueries][kTileVectors] = {};
    for (int i = 0; i < dim; i++) {
        Floats k[kTileVectors];
        UNROLL for (int b = 0; b < kScoreBlocks; b++) __builtin_prefetch(keys.upcoming[b] + i * kKeyBlock);
        UNROLL for (int v = 0; v < kTileVectors; v++)
            k[v] = from_f16(load<Halves>(keys.blocks[v * kLanes / kKeyBlock] + i * kKeyBlock + v * kLanes % kKeyBlock));
        UNROLL for (int q = 0; q < kQueries; q++) {
            Floats query = splat(queries[q * kQueryStride + i]);
            UNROLL for (int v = 0; v < kTileVectors; v++) sums[q][v] = fma(k[v], query, sums[q][v]);
        }
    }
    UNROLL for (int q = 0; q < kQueries; q++) {
        UNROLL for (int v = 0; v < kTileVectors; v++) store(scores + q * stride + v * kLanes, sums[q][v]);
    }
}

// Turns the scores of positions [begin, end) into unnormalised weights, and returns their sum.
float softmax(float* scores, int begin, int end) {
    const int first = begin & -kLanes;
    for (int i = first; i < begin; i++) scores[i] = -kInfinity;
    store(scores + end, splat(-kInfinity));
    Floats peaks = splat(-kInfinity), sums{};
    for (int i = first; i < end; i += kLanes) peaks = max(peaks, load<Floats>(scores + i));
    const float peak = max_lanes(peaks);
    for (int i = first; i < end; i += kLanes) {
        Floats weights = exp(load<Floats>(scores + i) - peak);
        store(scores + i, weights);
        sums += weights;
    }
    return sum_lanes(sums);
}

// Consecutive positions for consecutive queries.
struct ValueRun {
    const uint16_t* values;
    const int64_t* offsets;  // readable kValuesAhead past the count
    int count;
    const float* weights;
    size_t stride;
    float* sums;
};

template <int kQueries, int kVectors>
__attribute__((noinline)) void value_tile(const ValueRun& run, int first) {
    Floats sums[kQueries][kVectors];
    float* const out = run.sums + first;
    UNROLL for (int q = 0; q < kQueries; q++) {
        UNROLL for (int v = 0; v < kVectors; v++) sums[q][v] = load<Floats>(out + q * kQueryStride + v * kLanes);
    }
    const uint16_t* values = run.values + first;
    for (int i = 0; i < run.count; i++) {
        Floats value[kVectors];
        UNROLL for (int at = 0; at < kVectors * kLanes; at += 32)
            __builtin_prefetch(values + run.offsets[i + kValuesAhead] + at);
        UNROLL for (int v = 0; v < kVectors; v++) value[v] = from_f16(load<Halves>(values + run.offsets[i] + v * kLanes));
        UNROLL for (int q = 0; q < kQueries; q++) {
            Floats weight = splat(run.weights[q * run.stride + i]);
            UNROLL for (int v = 0; v < kVectors; v++) sums[q][v] = fma(value[v], weight, sums[q][v]);
        }
    }
    UNROLL for (int q = 0; q < kQueries; q++) {
        UNROLL for (int v = 0; v < kVectors; v++) store(out + q * kQueryStride + v * kLanes, sums[q][v]);
    }
}

template <int kQueries>
void add_values(const ValueRun& run, int padded_dim) {
    constexpr int kWide = kQueries == 1 ? min(8, 64 / kLanes) : kValueVectors, kNarrow = 16 / kLanes;
    int first = 0;
    for (; first + kWide * kLanes <= padded_dim; first += kWide * kLanes) value_tile<kQueries, kWide>(run, first);
    for (; first < padded_dim; first += kNarrow * kLanes) value_tile<kQueries, kNarrow>(run, first);
}

// Splits `count` evenly into tiles of at most kMost, and calls body(first, Constant<size>) for each.
template <int kMost, class Body>
INLINE void for_tiles(int count, Body body) {
    for (int first = 0, left = ceil_div(count, kMost); left > 0; left--) {
        int size = left == 1 ? count - first : ceil_div(count - first, left);
        with_constant<kMost>(size, [&](auto n) { body(first, n); });
        first += size;
    }
}

// An odd number of cache lines, with room for the last tile and the softmax's padding.
INLINE size_t score_stride(int indices) { return size_t(ceil_div(indices, 32)) * 32 + 48; }

size_t attention_floats(int indices) { return kMaxQueries * (2 * kQueryStride + score_stride(indices)); }

class AttentionTask {
public:
    AttentionTask(const AttentionJob& job, int kv_head, int first_query, int count, float* scratch)
        : job_(job), kv_head_(kv_head), count_(count), queries_(scratch), sums_(queries_ + count * kQueryStride),
          scores_(sums_ + count * kQueryStride) {
        const int group = job.heads / job.kv_heads;
        for (int q = 0; q < count; q++) {
            int row = (first_query + q) / group;
            const AttentionRow& place = job.rows[row];
            int begin = max(0, place.position + 1 - job.window);
            views_[q] = {&place, row, kv_head * group + (first_query + q) % group, begin};
            begin_ = min(begin_, begin), end_ = max(end_, place.index + 1);
            common_begin_ = max(common_begin_, begin), common_end_ = min(common_end_, place.shared);
        }
        common_end_ = max(common_end_, common_begin_);
        stride_ = score_stride(end_);
    }

    void run() {
        score();
        const uint16_t* values = head_values(job_, kv_head_);
        const int64_t* offsets = views_[0].place->value_offsets;
        for (int i = begin_; i < begin_ + kValuesAhead; i++)
            for (int at = 0; at < job_.dim; at += 32) __builtin_prefetch(values + offsets[i] + at);

        float totals[kMaxQueries];
        for (int q = 0; q < count_; q++) {
            totals[q] = weigh(q);
            __builtin_memset(sums_ + q * kQueryStride, 0, job_.padded_dim * sizeof(float));
            add_alone(q, views_[q].begin, common_begin_);
        }
        for (int i = common_begin_; i < common_end_; i += kValueChunk) {
            for_tiles<kValueRows>(count_, [&](int q, auto n) {
                add_values<n.value>(value_run(q, offsets + i, i, min(i + kValueChunk, common_end_)), job_.padded_dim);
            });
        }
        for (int q = 0; q < count_; q++) {
            add_alone(q, common_end_, views_[q].place->position + 1);
            float* out = job_.out + (size_t(views_[q].row) * job_.heads + views_[q].head) * job_.dim;
            for (int i = 0; i < job_.dim; i += kLanes)
                store_some(out + i, job_.dim - i, load<Floats>(sums_ + q * kQueryStride + i) / totals[q]);
        }
    }

private:
    struct View {
        const AttentionRow* place;
        int row, head, begin;
    };

    // Scores every query against every index that any of them sees.
    void score() {
        const uint16_t* keys = head_keys(job_, kv_head_);
        const int32_t* slots = views_[0].place->slots;
        const int first = begin_ & -kKeyBlock;
        auto block_of = [&](int index) { return keys + key_offset(job_, slots[index] & -kKeyBlock); };
        for (int i = first; i < first + kKeysAhead; i += kKeyBlock)
            for (int at = 0; at < job_.dim * kKeyBlock; at += 32) __builtin_prefetch(block_of(i) + at);
        const float scale = 1 / __builtin_sqrtf(float(job_.dim));
        for (int q = 0; q < count_; q++)
            rotate(job_, views_[q].row, views_[q].head, job_.query_norm, scale, queries_ + q * kQueryStride);

        alignas(64) uint16_t spare[kScoreBlocks][kMaxHeadDim * kKeyBlock];
        for (int i = first; i < end_; i += kScoreKeys) {
            KeyTile tile;
            for (int b = 0, at = i; b < kScoreBlocks; b++, at += kKeyBlock) {
                tile.blocks[b] = key_block(job_, keys, slots + at, end_ - at, spare[b]);
                tile.upcoming[b] = block_of(at + kKeysAhead);
            }
            for_tiles<kFloatRows>(count_, [&](int q, auto n) {
                score_tile<n.value>(tile, job_.dim, queries_ + q * kQueryStride, scores_ + q * stride_ + i, stride_);
            });
        }
    }

    // Moves the ancestors' scores from their indices to their positions, then takes the softmax.
    float weigh(int q) {
        const AttentionRow& place = *views_[q].place;
        float* scores = scores_ + q * stride_;
        int position = place.shared;
        for (uint64_t rest = place.ancestry; rest; rest &= rest - 1)
            scores[position++] = scores[place.shared + __builtin_ctzll(rest)];
        return softmax(scores, views_[q].begin, position);
    }

    ValueRun value_run(int q, const int64_t* offsets, int begin, int end) const {
        const uint16_t* values = head_values(job_, kv_head_);
        return {values, offsets, end - begin, scores_ + q * stride_ + begin, stride_, sums_ + q * kQueryStride};
    }

    // Adds those of the positions [begin, end) that one query has.
    void add_alone(int q, int begin, int end) {
        const AttentionRow& place = *views_[q].place;
        end = min(end, place.position + 1);
        if (int stop = min(end, place.shared); begin < stop) {
            add_values<1>(value_run(q, place.value_offsets + begin, begin, stop), job_.padded_dim);
            begin = stop;
        }
        if (begin >= end) return;
        int64_t offsets[64 + kValuesAhead];
        int depth = 0;
        for (uint64_t rest = place.ancestry; rest; rest &= rest - 1)
            offsets[depth++] = place.value_offsets[place.shared + __builtin_ctzll(rest)];
        for (int i = 0; i < kValuesAhead; i++) offsets[depth + i] = offsets[0];
        add_values<1>(value_run(q, offsets + begin - place.shared, begin, end), job_.padded_dim);
    }

    const AttentionJob& job_;
    const int kv_head_, count_;
    float *const queries_, *const sums_, *const scores_;
    size_t stride_;
    View views_[kMaxQueries];
    int begin_ = INT32_MAX, end_ = 0;                // the indices that any query sees
    int common_begin_ = 0, common_end_ = INT32_MAX;  // the positions that all see, at the same index
};

void attend(const AttentionJob& job, int kv_head, int first_query, int queries, float* scratch) {
    AttentionTask(job, kv_head, first_query, queries, scratch).run();
}
