#include "attention.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "attention_tasks.h"
#include "check.h"

namespace tercel {

constexpr int64_t kSlotLimit = int64_t(1) << 30;

KVStore::KVStore(int64_t layers, int64_t kv_heads, int64_t head_dim, int64_t pages, int64_t page_size, bool latent)
    : layers(bounded(layers, 1, 1024, "the layer count")), kv_heads(bounded(kv_heads, 1, 1024, "the KV head count")),
      head_dim(bounded(head_dim, 2, kMaxHeadDim + 1, "the head dimension")), padded_dim(int(round_up(head_dim, 16))),
      page_size(bounded(page_size, 1, kSizeLimit, "the page size")),
      pages(bounded(pages, 1, kSlotLimit / page_size, "the page count")), latent(latent),
      keys_size_(latent ? 0 : kKeyBlock * padded_dim), head_size_(keys_size_ + kKeyBlock * padded_dim),
      // An odd number of heads, so that the blocks of one head do not all fall in the same cache sets.
      block_stride((layers * kv_heads | 1) * head_size_),
      memory_(ceil_div(pages * page_size, kKeyBlock) * block_stride * sizeof(uint16_t)) {
    require(head_dim % 2 == 0, "the head dimension must be even");
    require(!latent || kv_heads == 1, "a latent store has one head");
}

void KVStore::move(Machine& machine, std::span<const int64_t> sources, std::span<const int64_t> targets) {
    require_equal(targets.size(), sources.size(), "the number of targets");
    for (auto slots : {sources, targets})
        for (int64_t slot : slots) bounded(slot, 0, int64_t(pages) * page_size, "slot");
    machine.pool.run(sources.empty() ? 0 : layers * kv_heads, [&](int head, int) {
        uint16_t* keys = layer(0) + head * head_size_;
        uint16_t* values = keys + keys_size_;
        auto key = [&](int64_t slot) { return keys + slot / kKeyBlock * block_stride + slot % kKeyBlock; };
        for (size_t pair = 0; pair < sources.size(); pair++) {
            int source = int(sources[pair]);
            int target = int(targets[pair]);
            if (source == target) continue;
            uint16_t* from = key(source);
            uint16_t* to = key(target);
            for (int i = 0; !latent && i < head_dim * kKeyBlock; i += kKeyBlock) to[i] = from[i];
            std::memcpy(values + value_offset(target), values + value_offset(source), padded_dim * sizeof(uint16_t));
        }
    });
}

// Calls copy(key, value, the key's offset outside, the value's offset outside) for every slot, layer and head.
template <class Copy>
void KVStore::for_each_head(std::span<const int64_t> numbers, size_t size, Copy copy) const {
    const int64_t width = int64_t(kv_heads) * head_dim;
    const int64_t value_at = latent ? 0 : width;
    const int64_t layer_size = value_at + width;
    const int64_t slot_size = layers * layer_size;
    require_equal(size, numbers.size() * page_size * slot_size, "the size of the pages' data");
    for (int64_t page : numbers) bounded(page, 0, pages, "page");
    for (size_t index = 0; index < numbers.size(); index++) {
        for (int head = 0; head < layers * kv_heads; head++) {
            uint16_t* keys = layer(0) + head * head_size_;
            uint16_t* values = keys + keys_size_;
            int64_t outside = index * page_size * slot_size + head / kv_heads * layer_size + head % kv_heads * head_dim;
            const int first = int(numbers[index]) * page_size;
            const int end = first + page_size;
            for (int slot = first; slot < end; slot++) {
                uint16_t* key = keys + slot / kKeyBlock * block_stride + slot % kKeyBlock;
                copy(key, values + value_offset(slot), outside, outside + value_at);
                outside += slot_size;
            }
        }
    }
}

void KVStore::export_pages(std::span<const int64_t> numbers, std::span<uint16_t> out) const {
    for_each_head(numbers, out.size(),
                  [&](const uint16_t* key, const uint16_t* value, int64_t key_at, int64_t value_at) {
                      for (int i = 0; !latent && i < head_dim; i++) out[key_at + i] = key[i * kKeyBlock];
                      std::copy_n(value, head_dim, &out[value_at]);
                  });
}

void KVStore::import_pages(std::span<const int64_t> numbers, std::span<const uint16_t> data) {
    for_each_head(numbers, data.size(), [&](uint16_t* key, uint16_t* value, int64_t key_at, int64_t value_at) {
        for (int i = 0; !latent && i < head_dim; i++) key[i * kKeyBlock] = data[key_at + i];
        std::copy_n(&data[value_at], head_dim, value);
    });
}

Batch::Batch(Machine& machine, std::shared_ptr<KVStore> store, std::span<const Span> spans) : store_(std::move(store)) {
    spans_.reserve(spans.size());
    for (const Span& span : spans) add(span);
    fill_tables(machine, spans);
}

void Batch::add(const Span& span) {
    const int start = bounded(span.start, 0, kSizeLimit, "the start");
    const int run = bounded(span.run, 0, kSizeLimit, "the run");
    const int nodes = bounded(span.parents.size(), 0, kMaxTreeNodes + 1, "the tree size");
    const int page_size = store_->page_size;
    const int rows = bounded(span.rows, run, run + nodes + 1, "the token count");
    const int shared = start + run;
    const int end = bounded(shared + nodes, 0, std::min<int64_t>(span.leased, span.pages.size() * page_size) + 1,
                            "the span's length");
    bounded(rows_.size() + rows, 0, kSizeLimit, "the row count");
    uint64_t ancestry[kMaxTreeNodes];
    for (int node = 0; node < nodes; node++) {
        int parent = bounded(span.parents[node], -1, node, "parent");
        ancestry[node] = (parent < 0 ? 0 : ancestry[parent]) | uint64_t(1) << node;
    }

    for (int page = 0; page < ceil_div(end, page_size); page++) bounded(span.pages[page], 0, store_->pages, "page");

    const size_t entries = end + kLookahead;
    const SpanTables& tables = spans_.emplace_back(SpanTables{
        Buffer(entries * sizeof(int32_t)), Buffer(entries * sizeof(int64_t)), int(rows_.size()), rows, start, end});
    const int32_t* slots = tables.slots.as<int32_t>();
    const int64_t* offsets = tables.value_offsets.as<int64_t>();
    for (int index = start; index < shared; index++) rows_.push_back({slots, offsets, index, index, index + 1, 0});
    for (int node = nodes - (rows - run); node < nodes; node++)
        rows_.push_back(
            {slots, offsets, shared + node, shared + std::popcount(ancestry[node]) - 1, shared, ancestry[node]});
    visible_pairs_ += int64_t(rows) * end;
}

// The entries past a span's end repeat its last.
void Batch::fill_tables(Machine& machine, std::span<const Span> spans) {
    constexpr int kTaskEntries = 4096;
    std::vector<std::pair<int, int>> pieces;  // a span, and a first index
    for (int span = 0; span < int(spans.size()); span++) {
        for (int first = 0; spans_[span].rows > 0 && first < spans_[span].end + kLookahead; first += kTaskEntries)
            pieces.emplace_back(span, first);
    }
    const uint32_t page_size = store_->page_size;
    machine.pool.run(int(pieces.size()), [&](int piece, int) {
        const auto [span, first] = pieces[piece];
        const SpanTables& tables = spans_[span];
        for (int index = first; index < std::min(first + kTaskEntries, tables.end + kLookahead); index++) {
            const uint32_t real = std::min(index, tables.end - 1);
            const int slot = int(spans[span].pages[real / page_size] * page_size + real % page_size);
            tables.slots.as<int32_t>()[index] = slot;
            tables.value_offsets.as<int64_t>()[index] = store_->value_offset(slot);
        }
    });
}

// Puts every row in the place of its prefix's last token. A row with no prefix reads index 0, and is zeroed later.
std::vector<AttentionRow> Batch::rows_over_prefixes() const {
    std::vector<AttentionRow> rows;
    for (const SpanTables& span : spans_) {
        const int last = std::max(span.start - 1, 0);
        rows.insert(rows.end(), span.rows,
                    {span.slots.as<int32_t>(), span.value_offsets.as<int64_t>(), last, last, last + 1, 0});
    }
    return rows;
}

std::vector<float> Batch::query_scales(float beta, int64_t length) const {
    std::vector<float> scales;
    for (const AttentionRow& row : rows_) scales.push_back(1 + beta * std::log(float(1 + row.position / length)));
    return scales;
}

void Batch::plan_rotations(Machine& machine, const Attention& attention) {
    frequencies_ = attention.frequencies;
    rotary_scale_ = attention.rotary_scale;
    const size_t half = frequencies_.size();
    rotations_.resize(rows_.size() * 2 * half);
    constexpr int kAngleCost = 32;  // of a sine and a cosine, in floats that a vector loop would handle meanwhile
    machine.for_rows(int(rows_.size()), kAngleCost * half, [&](size_t row, int) {
        for (size_t i = 0; i < half; i++) {
            float angle = float(rows_[row].position) * frequencies_[i];
            rotations_[2 * row * half + i] = std::cos(angle) * rotary_scale_;
            rotations_[(2 * row + 1) * half + i] = std::sin(angle) * rotary_scale_;
        }
    });
}

// Lists the tasks head by head, so that a thread's range is a fair share, and reuses the keys and values in its cache.
void Batch::plan_tasks(int group) {
    group_ = group;
    tasks_.clear();
    const int kv_heads = store_->kv_heads;
    for (int kv_head = 0; kv_head < kv_heads; kv_head++) {
        for (const SpanTables& span : spans_) {
            const int queries = span.rows * group;
            const int tiles = int(ceil_div(queries, kMaxQueries));
            for (int tile = 0, first = 0; tile < tiles; tile++) {
                int count = (queries - first) / (tiles - tile);
                tasks_.push_back({kv_head, span.first_row * group + first, count});
                first += count;
            }
        }
    }
}

void Batch::check(const Tensor& qkv, const Attention& attention, int row_heads) const {
    const KVStore& store = *store_;
    bounded(attention.layer, 0, store.layers, "layer");
    require_equal(attention.kv_heads, store.kv_heads, "the KV head count");
    require_equal(attention.head_dim, store.head_dim, "the head dimension");
    bounded(attention.frequencies.size(), 1, store.head_dim / 2 + 1, "the number of frequencies");
    require(attention.heads % store.kv_heads == 0, "the head count must be a multiple of the KV head count");
    require(attention.window.value_or(1) > 0, "the window must be positive");
    require(!(attention.prefix_only && attention.writes), "a layer that sees only the prefix writes no KV");
    require(!(store.latent && attention.value_norm), "a latent store has no values of their own to normalise");
    if (attention.sinks) require_equal(attention.sinks->size(), attention.heads, "the number of sinks");
    require(!attention.query_scaling || attention.query_scaling->second > 0, "the original context must be positive");
    require_equal(qkv.rows, rows_.size(), "the row count");
    require_equal(qkv.width, row_heads * store.head_dim, "the width of qkv");
    bounded(qkv.rows * attention.heads, 0, kSlotLimit, "the query count");
}

Tensor Batch::attend(Machine& machine, const Tensor& qkv, const Attention& attention) {
    const KVStore& store = *store_;
    const int heads = bounded(attention.heads, 1, 1024, "the head count");
    const int kv_heads = store.kv_heads;
    const int dim = store.head_dim;
    const int rows = int(rows_.size());
    const int stored_heads = store.latent ? 1 : 2 * kv_heads;
    const int row_heads = heads + (attention.writes ? stored_heads : 0);
    check(qkv, attention, row_heads);

    if (attention.frequencies != frequencies_ || attention.rotary_scale != rotary_scale_)
        plan_rotations(machine, attention);
    if (heads / kv_heads != group_) plan_tasks(heads / kv_heads);
    const auto prefix_rows = attention.prefix_only ? rows_over_prefixes() : std::vector<AttentionRow>();
    const auto& scaling = attention.query_scaling;
    const auto scales = scaling ? query_scales(scaling->first, scaling->second) : std::vector<float>();
    auto view = [&](const std::optional<Norm>& norm) { return view_of(norm ? &*norm : nullptr, dim); };
    Tensor out(rows, heads * dim);
    const AttentionJob job{
        .heads = heads,
        .kv_heads = kv_heads,
        .dim = dim,
        .padded_dim = store.padded_dim,
        .window = int(std::min(attention.window.value_or(kSlotLimit), kSlotLimit)),
        .row_heads = row_heads,
        .rotated = 2 * int(frequencies_.size()),
        .scale = attention.score_scale.value_or(1 / std::sqrt(float(dim))),
        .latent = store.latent,
        .query_norm = view(attention.query_norm),
        .key_norm = view(attention.key_norm),
        .value_norm = view(attention.value_norm),
        .rows = (attention.prefix_only ? prefix_rows : rows_).data(),
        .rotations = rotations_.data(),
        .query_scales = scaling ? scales.data() : nullptr,
        .sinks = attention.sinks ? attention.sinks->data() : nullptr,
        .qkv = qkv.row(0),
        .out = out.row(0),
        .cache = store.layer(int(attention.layer)),
        .block_stride = store.block_stride,
    };

    // Every row is stored before any attends, because spans may share pages.
    const Kernels& kernels = machine.kernels;
    const int chunks = attention.writes ? int(ceil_div(rows, kKeyBlock)) : 0;
    machine.pool.run(kv_heads * chunks, [&](int task, int) {
        for (int row = task % chunks * kKeyBlock, end = std::min(rows, row + kKeyBlock); row < end; row++)
            kernels.store_row(job, row, task / chunks);
    });
    run_attention(machine, job, tasks_);
    if (attention.prefix_only) {
        for (const SpanTables& span : spans_)
            if (span.start == 0) std::fill(out.row(span.first_row), out.row(span.first_row + span.rows), 0.f);
    }
    return out;
}

}  // namespace tercel
