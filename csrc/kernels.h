// What the instruction-set paths offer to the rest of the extension.
//
// Every path includes this file with its own compiler flags, so it holds data and declarations only: the linker keeps
// one copy of an inline function, and that copy might use instructions that this CPU lacks.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tercel {

enum class Format { bf16, f16, f32, integer };
enum class Offsets { none, minimums, zero_points };

constexpr int kPanel = 32;     // outputs that are packed together; in a gated matrix, 16 gates and their 16 partners
constexpr int kBlock = 64;     // inputs that are packed together, in floats and in the formats that Tercel quantises to
constexpr int kRowBlock = 96;  // the most rows that meet a panel in one task
constexpr int kInputSegment = 1024;  // inputs with a sum of their own
constexpr int kKeyBlock = 16;        // slots whose keys are stored transposed
constexpr int kMaxHeadDim = 576;
constexpr int kMaxQueries = 36;  // in one attention task
constexpr int kMaxTreeNodes = 64;
constexpr int kSegment = 256;                // positions with a softmax of their own
constexpr int kPartialExtra = 16;            // a segment's result has padded_dim + this many floats per query
constexpr int kAttentionScratch = 76 << 10;  // floats per thread
constexpr int kLookahead = 128;              // entries past the end of a span's tables, which prefetching may read

// What an integer kernel is compiled for. backends/coded.py says how codes stand for weights.
struct Layout {
    int bits;
    int block;              // inputs that share a scale
    int group = 0;          // inputs that share a multiplier; 0 if there are no multipliers
    bool table = false;     // a code is an index into 16 levels
    bool minimums = false;  // each group has a multiplier for the block's minimum too
};

constexpr Layout kLayouts[] = {
    {8, 64},                    // int8; W8A8 and GPTQ
    {6, 64},                    // int6
    {5, 64},                    // int5
    {4, 64},                    // int4; AWQ, GPTQ and W4A16
    {8, 32},                    // Q8_0
    {5, 32},                    // Q5_0 and Q5_1
    {4, 32},                    // Q4_0 and Q4_1
    {4, 32, 0, true},           // IQ4_NL and MXFP4
    {6, 256, 16},               // Q6_K
    {5, 256, 32, false, true},  // Q5_K
    {4, 256, 32, false, true},  // Q4_K
    {4, 256, 32, true},         // IQ4_XS
    {3, 256, 16},               // Q3_K
    {2, 256, 16, false, true},  // Q2_K
};
constexpr int kLayoutCount = sizeof kLayouts / sizeof *kLayouts;
constexpr int kLongestBlock = 256;
constexpr int kTableBytes = 64;  // the 16 levels, plus 128 each, repeated to fill any vector

// How a matrix is stored. The fields after the first are for integers.
struct Encoding {
    Format format;
    int layout = 0;  // in kLayouts
    Format scale_format = Format::bf16;
    Offsets offsets = Offsets::none;
    bool rotated = false;  // by Tercel's own quantiser
};

struct SourceRow {
    const void* data;  // null for padding
    Format format;
};

// One output of a matrix that is already quantised. What its coding lacks is null, and so is everything for padding.
struct CodedRow {
    const uint8_t* codes;
    const std::byte *scales, *offsets;
    const int8_t *multipliers, *minimum_multipliers;
};

// The panels that one NUMA node holds. kernels/layout.h says how their bytes lie.
struct Shard {
    int first_panel, end_panel;
    std::byte *steps, *sides;
    size_t stream_bytes;
};

struct Weights {
    Encoding encoding;
    int inputs, blocks;
    int width;  // of the result
    bool gated;
    const Shard* shards;
    int side_bytes = 0;  // of one block of one panel
    // A rotated matrix holds (weight - centre) / balance. Both are per input, padded to whole blocks, and else null.
    float* centre = nullptr;
    float* balance = nullptr;
    uint8_t* table = nullptr;
    int32_t* order = nullptr;     // the input of each column; null if they are in order
    const float* bias = nullptr;  // in panel order; may be null
};

// Of one block of one panel.
struct BlockBytes {
    int steps, side;
};

struct NormView {
    const float* weight;  // null for no norm
    float eps;
};

struct LinearJob {
    Weights weights;
    NormView norm;
    int rows;
    const float* residual;  // may be null
    float* out;
    std::byte* staged;                  // the input's rows, in the form that the format's inner loop reads
    const int32_t* out_rows = nullptr;  // where each row goes in `out`; null if they are in order
};

// Some rows times one panel. With `partial`, only one segment of the inputs is summed, into it, as [row][kPanel].
struct ProductTask {
    int panel, first_row, rows;
    int segment = 0;
    float* partial = nullptr;
};

// A row sees the indices below `shared`, then index shared + j for every bit j of `ancestry`.
struct AttentionRow {
    const int32_t* slots;          // of its span, by index
    const int64_t* value_offsets;  // likewise
    int index, position, shared;
    uint64_t ancestry;
};

struct AttentionJob {
    int heads, kv_heads, dim, padded_dim, window;
    int row_heads;  // in a row of qkv: the queries, then the keys and the values if it has them
    int rotated;    // the first dimensions of a query or key
    float scale;    // of the scores
    bool latent;    // a key is its own value, and a head in the cache is only the values
    NormView query_norm, key_norm, value_norm;
    const AttentionRow* rows;
    const float* rotations;     // per row: rotated / 2 cosines, then as many sines
    const float* query_scales;  // per row; may be null
    const float* sinks;         // per head; may be null
    const float* qkv;
    float* out;
    uint16_t* cache;  // this layer in the first block. A head is keys [padded_dim][16], then values [16][padded_dim]
    int64_t block_stride;
};

// Query q is member q % group of row q / group. All of a task's queries belong to one span.
struct AttentionTask {
    int kv_head, first_query, queries;
};

// The results of a task's segments.
struct Partials {
    const float* data;
    int first_segment;
    size_t stride;
};

constexpr int kStatePanel = 16;  // columns of a recurrent state that lie together
constexpr int kStateBlock = 32;  // columns in one task
constexpr int kGateFloats = 16;  // the room for a `Gates`: one cache line
constexpr int kNoToken = -1;

// A record is what the recurrence reads of one token in one key head: q, k, and then v and `Gates` for each value head.
// Reading the token replaces v with u.
struct DeltaShape {
    int key_heads, value_heads, group, key_dim, value_dim, taps, channels;
    int padded_key, padded_value, record;
};

struct Gates {
    float decay, beta;
    float overlap;  // k . q
};

struct ChannelRange {
    int first, count;
};

struct HeadChannels {
    ChannelRange ranges[3];  // q, k and v
};

// One pass over a state: an update by one token, a read of the result by another, both, or else a copy.
struct StateMove {
    int from, to;      // a slot, or ~n for scratch state n
    int update, read;  // tokens. One that is read is a row of the pass, and has that row's number
};

struct DeltaJob {
    DeltaShape shape;
    const HeadChannels* channels;
    size_t slot_stride;
    float* const* kept_records;  // by token: a tree node's records, by layer and key head, or null for a run's token
    // A replay has none of the rest.
    const float *convolution, *rates, *dt_bias;
    NormView norm;
    const float* const* windows;  // for each row, the input of each tap
    const float *qkvz, *ba;
    float* out;
};

struct KeyHead {
    int layer, index;
    float* records;  // of the runs' tokens, by row
};

// One walk's moves on one block of one value head's columns.
struct StateTask {
    KeyHead head;
    int member, column;
    float* matrix;  // in slot 0
    const StateMove* moves;
    int count;
    const float* upcoming;  // the block that the next task starts from
};

// The tokens that rank before one token.
struct Standing {
    float mass;  // their sum of exp((logit - peak) * scale)
    int count;
};

struct Kernels {
    const char* name;
    int streams;

    BlockBytes (*block_bytes)(const Encoding&);
    void (*add_to_columns)(SourceRow row, const Weights&, float* sums);
    void (*add_column_energy)(SourceRow row, const Weights&, float* energy);
    void (*pack_panel)(const Weights&, int panel, const SourceRow* rows);
    void (*pack_codes)(const Weights&, int panel, const CodedRow* rows);
    void (*unpack_row)(const Weights&, int row, float* out);

    void (*normalise)(const float* x, int width, NormView, float* out);
    size_t (*staged_bytes)(const Weights&, int rows);
    void (*stage_row)(const LinearJob&, int row, const float* x);
    void (*multiply)(const LinearJob&, const ProductTask&);
    // Gives the same bits from a task's partial sums, which lie `stride` apart from task.partial on.
    void (*merge_products)(const LinearJob&, const ProductTask&, int segments, size_t stride);

    void (*store_row)(const AttentionJob&, int row, int kv_head);
    void (*attend)(const AttentionJob&, AttentionTask, float* scratch);
    // The same bits in two phases, for when there are too few tasks.
    void (*attend_segment)(const AttentionJob&, AttentionTask, int segment, float* partial, float* scratch);
    void (*merge_segments)(const AttentionJob&, AttentionTask, Partials, float* scratch);

    void (*make_records)(const DeltaJob&, KeyHead, int first_row, int end_row);
    void (*walk_block)(const DeltaJob&, const StateTask&, float* scratch);
    void (*gate_outputs)(const DeltaJob&, int key_head, int first_row, int end_row);

    void (*swiglu)(const float* gates, const float* partners, int n, float* out);
    void (*geglu)(const float* gates, const float* partners, int n, float* out);
    void (*clamped_swiglu)(const float* gates, const float* partners, int n, float limit, float alpha, float* out);
    void (*sigmoid_gate)(const float* x, int n, const float* gates, bool one_gate, float* out);
    void (*soft_cap)(const float* x, int n, float cap, float* out);

    float (*maximum)(const float* x, int n);                                 // NaN if any is
    int (*find_at_least)(const float* x, int from, int n, float threshold);  // n if there is none
    float (*exp_sum)(const float* x, int n, float peak, float scale);
    void (*add_noise)(const float* logits, const int32_t* ids, int n, float temperature, uint64_t key, float* scores);
    Standing (*standing)(const float* logits, int n, int token, float peak, float scale);
    void (*keep_before)(const float* logits, int n, int token, float* scores);

    uint32_t (*read)(const std::byte* data, size_t bytes, int streams, int prefetch_distance);
};

// A path that differs from another only in its matrix products.
struct Products {
    const char* name;
    size_t (*staged_bytes)(const Weights&, int rows);
    void (*stage_row)(const LinearJob&, int row, const float* x);
    void (*multiply)(const LinearJob&, const ProductTask&);
};

extern const Kernels kPortable, kAvx2, kAvxVnni, kAvx512, kAvx512Zen5, kNeon;
extern const Products kAvx512Bf16, kAmx, kAmxBf16, kNeonI8mm;

}  // namespace tercel
