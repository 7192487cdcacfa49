// Paged tree attention whose bits depend only on the keys and values that a row sees.
//
// Positions are cut into segments, anchored at position 0. In a segment, a score is the same sum in any lane; scores
// are placed by position; the softmax takes the exact maximum and sums in fixed lanes; and values are added one
// position after another. Segments are then merged in order, so it makes no difference which thread computed which.

constexpr int kScoreKeys = kTileVectors * kLanes;  // in one tile of scores
constexpr int kScoreBlocks = kScoreKeys / kKeyBlock;
// Prefetch distances.
constexpr int kKeysAhead = 64;
constexpr int kValuesAhead = 64;
constexpr int kPagesAhead = 96;
static_assert(kPagesAhead + kScoreKeys <= kLookahead);
constexpr int kValueChunk = 64;  // positions whose values stay in the L1 cache for all queries

INLINE uint16_t* head_keys(const AttentionJob& job, int kv_head) {
    return job.cache + kv_head * 2 * kKeyBlock * job.padded_dim;
}

INLINE uint16_t* head_values(const AttentionJob& job, int kv_head) {
    return head_keys(job, kv_head) + (job.latent ? 0 : kKeyBlock * job.padded_dim);
}

INLINE int64_t key_offset(const AttentionJob& job, int slot) {
    return slot / kKeyBlock * job.block_stride + slot % kKeyBlock;
}

INLINE const float* qkv_head(const AttentionJob& job, int row, int head) {
    return job.qkv + (size_t(row) * job.row_heads + head) * job.dim;
}

void rotate(const AttentionJob& job, int row, int head, NormView norm, float scale, float* __restrict out) {
    const float* x = qkv_head(job, row, head);
    float normed[kMaxHeadDim];
    if (norm.weight) {
        normalise(x, job.dim, norm, normed);
        x = normed;
    }
    const int half = job.rotated / 2;
    const float* cosines = job.rotations + size_t(row) * job.rotated;
    const float* sines = cosines + half;
    for (int i = 0; i < half; i += kLanes) {
        Floats a = load_some(x + i, half - i);
        Floats b = load_some(x + half + i, half - i);
        Floats cosine = load_some(cosines + i, half - i);
        Floats sine = load_some(sines + i, half - i);
        store_some(out + i, half - i, (a * cosine - b * sine) * scale);
        store_some(out + half + i, half - i, (b * cosine + a * sine) * scale);
    }
    for (int i = job.rotated; i < job.dim; i += kLanes)
        store_some(out + i, job.dim - i, load_some(x + i, job.dim - i) * scale);
}

void store_row(const AttentionJob& job, int row, int kv_head) {
    const AttentionRow& place = job.rows[row];
    float key[kMaxHeadDim], normed[kMaxHeadDim];
    rotate(job, row, job.heads + kv_head, job.key_norm, 1, key);
    const float* value = job.latent ? key : qkv_head(job, row, job.heads + job.kv_heads + kv_head);
    if (job.value_norm.weight) {
        normalise(value, job.dim, job.value_norm, normed);
        value = normed;
    }
    uint16_t* keys = head_keys(job, kv_head) + key_offset(job, place.slots[place.index]);
    uint16_t* values = head_values(job, kv_head) + place.value_offsets[place.index];
    for (int i = 0; i < job.padded_dim; i += kLanes) {
        auto rounded = [&](const float* x) { return to_f16(clamp(load_some(x + i, job.dim - i), -65504, 65504)); };
        store(values + i, rounded(value));
        if (job.latent) continue;
        uint16_t halves[kLanes];
        store(halves, rounded(key));
        UNROLL
        for (int j = 0; j < kLanes; j++) keys[(i + j) * kKeyBlock] = halves[j];
    }
}

// The keys of 16 indices, transposed: in place if their slots are one block in order, else gathered into `spare`.
// Lanes from `count` on hold anything.
INLINE const uint16_t* key_block(const AttentionJob& job, const uint16_t* keys, const int32_t* slots, int count,
                                 uint16_t* spare) {
    Ints misplaced{};
    UNROLL
    for (int i = 0; i < kKeyBlock; i += kLanes) {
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

// Gathers such a block from a latent store, which has no transposed copy. Its one head's many queries share the cost.
const uint16_t* latent_block(const AttentionJob& job, const int64_t* offsets, uint16_t* spare) {
    for (int first = 0; first < kKeyBlock; first += kLanes) {
        for (int i = 0; i < job.padded_dim; i += kLanes) {
            Floats square[kLanes];
            UNROLL
            for (int j = 0; j < kLanes; j++) square[j] = from_f16(load<Halves>(job.cache + offsets[first + j] + i));
            transpose(square);
            UNROLL
            for (int j = 0; j < kLanes; j++) store(spare + (i + j) * kKeyBlock + first, to_f16(square[j]));
        }
    }
    return spare;
}

struct KeyTile {
    const uint16_t *blocks[kScoreBlocks], *upcoming[kScoreBlocks];
};

// Odd numbers of cache lines, which spread over the cache sets. Scores need room for a tree and for a last tile.
constexpr int kQueryStride = kMaxHeadDim + 16;
constexpr int kScoreStride = kSegment + kMaxTreeNodes + 48;
static_assert(kMaxQueries * (3 * kQueryStride + kScoreStride) <= kAttentionScratch);

template <int kQueries>
__attribute__((noinline)) void score_tile(KeyTile keys, int dim, const float* queries, float* scores) {
    Floats sums[kQueries][kTileVectors] = {};
    for (int i = 0; i < dim; i++) {
        Floats k[kTileVectors];
        UNROLL
        for (int b = 0; b < kScoreBlocks; b++) prefetch_stream(keys.upcoming[b] + i * kKeyBlock);
        UNROLL
        for (int v = 0; v < kTileVectors; v++)
            k[v] = from_f16(load<Halves>(keys.blocks[v * kLanes / kKeyBlock] + i * kKeyBlock + v * kLanes % kKeyBlock));
        UNROLL
        for (int q = 0; q < kQueries; q++) {
            Floats query = splat(queries[q * kQueryStride + i]);
            UNROLL
            for (int v = 0; v < kTileVectors; v++) sums[q][v] = fma(k[v], query, sums[q][v]);
        }
    }
    store_tile(scores, kScoreStride, sums);
}

// The largest score, and the sum of the unnormalised weights exp(score - peak). A total of zero means that there were
// no positions.
struct Softmax {
    float peak, total;
};

// Turns the scores in [begin, end) into weights.
Softmax softmax(float* scores, int begin, int end) {
    const int first = begin & -kLanes;
    for (int i = first; i < begin; i++) scores[i] = -kInfinity;
    store(scores + end, splat(-kInfinity));
    Floats peaks = splat(-kInfinity);
    Floats sums{};
    for (int i = first; i < end; i += kLanes) peaks = max(peaks, load<Floats>(scores + i));
    const float peak = max_lanes(peaks);
    for (int i = first; i < end; i += kLanes) {
        Floats weights = exp(load<Floats>(scores + i) - peak);
        store(scores + i, weights);
        sums += weights;
    }
    return {peak, sum_lanes(sums)};
}

// Consecutive positions for consecutive queries.
struct ValueRun {
    const uint16_t* values;
    const int64_t* offsets;  // readable kValuesAhead past the count
    int count;
    const float* weights;
    float* sums;
    int sums_stride;
};

template <int kQueries, int kVectors>
__attribute__((noinline)) void value_tile(const ValueRun& run, int first) {
    Floats sums[kQueries][kVectors];
    load_tile(sums, run.sums + first, run.sums_stride);
    const uint16_t* values = run.values + first;
    for (int i = 0; i < run.count; i++) {
        Floats value[kVectors];
        UNROLL
        for (int at = 0; at < kVectors * kLanes; at += 32) prefetch_stream(values + run.offsets[i + kValuesAhead] + at);
        UNROLL
        for (int v = 0; v < kVectors; v++) value[v] = from_f16(load<Halves>(values + run.offsets[i] + v * kLanes));
        UNROLL
        for (int q = 0; q < kQueries; q++) {
            Floats weight = splat(run.weights[q * kScoreStride + i]);
            UNROLL
            for (int v = 0; v < kVectors; v++) sums[q][v] = fma(value[v], weight, sums[q][v]);
        }
    }
    store_tile(run.sums + first, run.sums_stride, sums);
}

template <int kQueries>
void add_values(const ValueRun& run, int padded_dim) {
    constexpr int kWide = kQueries == 1 ? min(8, 64 / kLanes) : kValueVectors;
    constexpr int kNarrow = 16 / kLanes;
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

// The queries of one task. A partial result holds, per query, its weighted sums of values and then its Softmax.
class Queries {
public:
    Queries(const AttentionJob& job, AttentionTask task, float* scratch)
        : job_(job), kv_head_(task.kv_head), count_(task.queries), stride_(job.padded_dim + kPartialExtra),
          queries_(scratch), scores_(queries_ + count_ * kQueryStride), merged_(scores_ + count_ * kScoreStride) {
        const int group = job.heads / job.kv_heads;
        int row = task.first_query / group;
        int member = task.first_query % group;
        for (int q = 0; q < count_; q++) {
            const AttentionRow& place = job.rows[row];
            const int begin = max(0, place.position + 1 - job.window);
            views_[q] = {&place, row, kv_head_ * group + member, begin};
            begin_ = min(begin_, begin);
            end_ = max(end_, place.position + 1);
            index_end_ = max(index_end_, place.index + 1);
            common_begin_ = max(common_begin_, begin);
            common_end_ = min(common_end_, place.shared);
            if (++member == group) {
                row++;
                member = 0;
            }
        }
    }

    void attend_all() {
        float* partial = merged_ + count_ * stride_;
        start(begin_);
        for (int segment = begin_ / kSegment; segment * kSegment < end_; segment++) {
            const bool first = segment == begin_ / kSegment;
            compute(segment, first ? merged_ : partial);
            if (!first) merge(partial);
        }
        write();
    }

    void attend_segment(int segment, float* partial) {
        start(max(begin_, segment * kSegment));
        compute(segment, partial);
    }

    void merge_segments(Partials partials) {
        auto of = [&](int segment) { return partials.data + (segment - partials.first_segment) * partials.stride; };
        __builtin_memcpy(merged_, of(begin_ / kSegment), count_ * stride_ * sizeof(float));
        for (int segment = begin_ / kSegment + 1; segment * kSegment < end_; segment++) merge(of(segment));
        write();
    }

private:
    struct View {
        const AttentionRow* place;
        int row, head, begin;
    };

    const uint16_t* block_of(int index) const {
        return head_keys(job_, kv_head_) + key_offset(job_, views_[0].place->slots[index] & -kKeyBlock);
    }

    // Rotates the queries while the first keys and values arrive.
    void start(int first) {
        for (int i = first; i < min(first + kKeysAhead, index_end_); i += kKeyBlock)
            for (int at = 0; at < job_.dim * kKeyBlock; at += 32) __builtin_prefetch(block_of(i) + at);
        for (int q = 0; q < count_; q++) {
            const int row = views_[q].row;
            const float scale = job_.query_scales ? job_.scale * job_.query_scales[row] : job_.scale;
            rotate(job_, row, views_[q].head, job_.query_norm, scale, queries_ + q * kQueryStride);
        }
        for (int i = first; i < min(first + kValuesAhead, index_end_); i++) {
            const uint16_t* value = head_values(job_, kv_head_) + views_[0].place->value_offsets[i];
            for (int at = 0; at < job_.dim; at += 32) __builtin_prefetch(value + at);
        }
    }

    void compute(int segment, float* partial) {
        base_ = segment * kSegment;
        partial_ = partial;
        const int limit = base_ + kSegment;
        // A tree node's index may lie past the segment of its position.
        score(max(begin_, base_) & -kKeyBlock, min(index_end_, limit + (common_end_ < limit ? kMaxTreeNodes : 0)));
        const int common_begin = min(max(common_begin_, base_), limit);
        const int common_end = max(min(common_end_, limit), common_begin);
        for (int q = 0; q < count_; q++) {
            const int begin = max(views_[q].begin, base_);
            const int end = min(views_[q].place->position + 1, limit);
            for (int i = 0; i < job_.padded_dim; i += kLanes) store(partial + q * stride_ + i, Floats{});
            store(partial + q * stride_ + job_.padded_dim, begin < end ? weigh(q, begin, end) : Softmax{});
            add_alone(q, begin, common_begin);
        }
        for (int i = common_begin; i < common_end; i += kValueChunk) {
            const int64_t* offsets = views_[0].place->value_offsets + i;
            for_tiles<kValueRows>(count_, [&](int q, auto n) {
                add_values<n.value>(value_run(q, offsets, i, min(i + kValueChunk, common_end)), job_.padded_dim);
            });
        }
        for (int q = 0; q < count_; q++) add_alone(q, common_end, limit);
    }

    // Scores every query against the indices [first, end).
    void score(int first, int end) {
        alignas(64) uint16_t spare[kScoreBlocks][kMaxHeadDim * kKeyBlock];
        const AttentionRow& place = *views_[0].place;
        for (int i = first; i < end; i += kScoreKeys) {
            KeyTile tile;
            for (int b = 0, at = i; b < kScoreBlocks; b++, at += kKeyBlock) {
                tile.blocks[b] = job_.latent
                                     ? latent_block(job_, place.value_offsets + at, spare[b])
                                     : key_block(job_, head_keys(job_, kv_head_), place.slots + at, end - at, spare[b]);
                tile.upcoming[b] = block_of(at + kKeysAhead);
                __builtin_prefetch(block_of(at + kPagesAhead), 0, 2);  // starts the walk of the page table early
            }
            for_tiles<kFloatRows>(count_, [&](int q, auto n) {
                score_tile<n.value>(tile, job_.dim, queries_ + q * kQueryStride,
                                    scores_ + q * kScoreStride + (i - base_));
            });
        }
    }

    // Moves the ancestors' scores from their indices to their positions, then takes the softmax.
    Softmax weigh(int q, int begin, int end) {
        const AttentionRow& place = *views_[q].place;
        float* scores = scores_ + q * kScoreStride;
        uint64_t rest = place.ancestry;
        for (int position = place.shared; position < end; position++, rest &= rest - 1)
            if (position >= begin) scores[position - base_] = scores[place.shared + __builtin_ctzll(rest) - base_];
        return softmax(scores, begin - base_, end - base_);
    }

    ValueRun value_run(int q, const int64_t* offsets, int begin, int end) const {
        const float* weights = scores_ + q * kScoreStride + (begin - base_);
        return {head_values(job_, kv_head_), offsets, end - begin, weights, partial_ + q * stride_, stride_};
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
        int64_t offsets[kMaxTreeNodes + kValuesAhead];
        int depth = 0;
        for (uint64_t rest = place.ancestry; rest; rest &= rest - 1, depth++)
            offsets[depth] = offsets[depth + kValuesAhead] = place.value_offsets[place.shared + __builtin_ctzll(rest)];
        add_values<1>(value_run(q, offsets + (begin - place.shared), begin, end), job_.padded_dim);
    }

    void merge(const float* partial) {
        const int dim = job_.padded_dim;
        for (int q = 0; q < count_; q++) {
            float* merged = merged_ + q * stride_;
            const float* next = partial + q * stride_;
            const Softmax a = load<Softmax>(merged + dim);
            const Softmax b = load<Softmax>(next + dim);
            if (a.total == 0) __builtin_memcpy(merged, next, stride_ * sizeof(float));
            if (a.total == 0 || b.total == 0) continue;
            const float peak = max(a.peak, b.peak);
            const Floats old_share = exp(splat(a.peak - peak));
            const Floats new_share = exp(splat(b.peak - peak));
            for (int i = 0; i < dim; i += kLanes)
                store(merged + i, fma(load<Floats>(next + i), new_share, load<Floats>(merged + i) * old_share));
            store(merged + dim, Softmax{peak, a.total * old_share[0] + b.total * new_share[0]});
        }
    }

    void write() {
        for (int q = 0; q < count_; q++) {
            const float* merged = merged_ + q * stride_;
            auto [peak, total] = load<Softmax>(merged + job_.padded_dim);
            if (job_.sinks) total += exp(splat(job_.sinks[views_[q].head] - peak))[0];
            float* out = job_.out + (size_t(views_[q].row) * job_.heads + views_[q].head) * job_.dim;
            for (int i = 0; i < job_.dim; i += kLanes)
                store_some(out + i, job_.dim - i, load<Floats>(merged + i) / total);
        }
    }

    const AttentionJob& job_;
    const int kv_head_, count_, stride_;
    float *const queries_, *const scores_, *const merged_;
    View views_[kMaxQueries];
    // The positions, and the indices, that any query sees.
    int begin_ = INT32_MAX;
    int end_ = 0;
    int index_end_ = 0;
    // The positions that all queries see, at the same index.
    int common_begin_ = 0;
    int common_end_ = INT32_MAX;

    // The segment in hand: its first position, and where its result goes.
    int base_;
    float* partial_;
};

void attend(const AttentionJob& job, AttentionTask task, float* scratch) { Queries(job, task, scratch).attend_all(); }

void attend_segment(const AttentionJob& job, AttentionTask task, int segment, float* partial, float* scratch) {
    Queries(job, task, scratch).attend_segment(segment, partial);
}

void merge_segments(const AttentionJob& job, AttentionTask task, Partials partials, float* scratch) {
    Queries(job, task, scratch).merge_segments(partials);
}
