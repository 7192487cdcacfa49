// The KV store, a step's view of it, and attention over that view.
#pragma once

#include <optional>

#include "matrix.h"

namespace tercel {

// Blocks of 16 slots, each holding all layers and heads, so that memory is touched in the order of the slots.
// A latent store has one head and no keys: its values serve as both.
class KVStore {
public:
    KVStore(int64_t layers, int64_t kv_heads, int64_t head_dim, int64_t pages, int64_t page_size, bool latent = false);

    const Mapping& memory() const { return memory_; }
    uint16_t* layer(int index) const {
        return reinterpret_cast<uint16_t*>(memory_.data()) + index * kv_heads * head_size_;
    }
    int64_t value_offset(int slot) const { return slot / kKeyBlock * block_stride + slot % kKeyBlock * padded_dim; }
    void move(Machine&, std::span<const int64_t> sources, std::span<const int64_t> targets);
    // Copy pages as [slot, layer, key or value, head, dimension]. With no need of the machine, they run beside a step.
    void export_pages(std::span<const int64_t> numbers, std::span<uint16_t> out) const;
    void import_pages(std::span<const int64_t> numbers, std::span<const uint16_t> data);

    const int layers, kv_heads, head_dim, padded_dim, page_size, pages;
    const bool latent;

private:
    const int64_t keys_size_, head_size_;

public:
    const int64_t block_stride;

private:
    template <class Copy>
    void for_each_head(std::span<const int64_t> numbers, size_t size, Copy copy) const;

    Mapping memory_;
};

struct Span {
    std::vector<int64_t> pages;
    std::vector<int64_t> parents;
    int64_t leased, start, run, rows;
};

struct Attention {
    int64_t layer, heads, kv_heads, head_dim;
    std::vector<float> frequencies;
    float rotary_scale;
    std::optional<int64_t> window;
    std::optional<Norm> query_norm, key_norm;
    std::optional<Norm> value_norm = {};
    std::optional<float> score_scale = {};
    bool writes = true;
    bool prefix_only = false;
    std::optional<std::vector<float>> sinks = {};
    std::optional<std::pair<float, int64_t>> query_scaling = {};  // beta, and the original context length
};

// The slots, positions and ancestry of a step's rows, all checked against the store.
class Batch {
public:
    Batch(Machine&, std::shared_ptr<KVStore> store, std::span<const Span> spans);
    Batch(Batch&&) = default;

    Tensor attend(Machine&, const Tensor& qkv, const Attention&);
    int64_t visible_pairs() const { return visible_pairs_; }

private:
    struct SpanTables {
        Buffer slots, value_offsets;  // as in `AttentionRow`
        int first_row, rows, start, end;
    };

    void add(const Span&);
    void fill_tables(Machine&, std::span<const Span>);
    void check(const Tensor& qkv, const Attention&, int row_heads) const;
    std::vector<AttentionRow> rows_over_prefixes() const;
    std::vector<float> query_scales(float beta, int64_t length) const;
    void plan_rotations(Machine&, const Attention&);
    void plan_tasks(int group);

    std::shared_ptr<KVStore> store_;
    std::vector<SpanTables> spans_;
    std::vector<AttentionRow> rows_;
    int64_t visible_pairs_ = 0;

    // Worked out for the first layer, and again only for a layer that differs.
    std::vector<float> frequencies_, rotations_;
    float rotary_scale_ = 0;
    std::vector<AttentionTask> tasks_;
    int group_ = 0;
};

}  // namespace tercel
