#include "states.h"

#include <algorithm>

#include "check.h"

namespace tercel {

constexpr int64_t kStoreFloatsLimit = int64_t(1) << 56;
constexpr int kLineFloats = 16;

DeltaShape checked_shape(const StateSpec& spec) {
    DeltaShape shape;
    shape.key_heads = bounded(spec.key_heads, 1, 1025, "the key head count");
    shape.value_heads = bounded(spec.value_heads, 1, 1025, "the value head count");
    require(shape.value_heads % shape.key_heads == 0, "the value head count must be a multiple of the key head count");
    shape.group = shape.value_heads / shape.key_heads;
    shape.key_dim = bounded(spec.key_dim, 1, 2049, "the key dimension");
    shape.value_dim = bounded(spec.value_dim, 1, 2049, "the value dimension");
    shape.taps = bounded(spec.taps, 1, 65, "the tap count");
    shape.channels = 2 * shape.key_heads * shape.key_dim + shape.value_heads * shape.value_dim;
    shape.padded_key = int(round_up(shape.key_dim, kLineFloats));
    shape.padded_value = int(round_up(shape.value_dim, kStateBlock));
    shape.record = 2 * shape.padded_key + shape.group * (shape.padded_value + kGateFloats);
    return shape;
}

std::vector<HeadChannels> head_channels(const DeltaShape& shape) {
    const int keys = shape.key_dim;
    const int values = shape.group * shape.value_dim;
    const int all_keys = shape.key_heads * keys;
    std::vector<HeadChannels> heads;
    for (int head = 0; head < shape.key_heads; head++)
        heads.push_back(
            {{{head * keys, keys}, {all_keys + head * keys, keys}, {2 * all_keys + head * values, values}}});
    return heads;
}

Node::Node(const DeltaShape& shape, int layers, int parent)
    : parent(parent), input_stride(round_up(shape.channels, kLineFloats)), layers_done(layers),
      memory_(sizeof(float) * layers * (input_stride + size_t(shape.key_heads) * shape.record)) {}

StateStore::StateStore(int64_t layers, const StateSpec& spec, int64_t slots)
    : spec(spec), shape(checked_shape(spec)), layers(bounded(layers, 1, 1024, "the layer count")),
      matrix_size_(size_t(shape.key_dim) * shape.padded_value),
      layer_stride(shape.value_heads * matrix_size_ + round_up(int64_t(shape.taps - 1) * shape.channels, kLineFloats)),
      slot_stride(layers * layer_stride),
      slots(bounded(slots, 1, std::min<int64_t>(INT32_MAX, kStoreFloatsLimit / slot_stride), "the slot count")),
      channels(head_channels(shape)), memory_(sizeof(float) * (slots + 1) * slot_stride) {}

Tree StateStore::tree(int slot) const {
    std::lock_guard lock(mutex_);
    const auto found = trees_.find(slot);
    return found == trees_.end() ? Tree() : found->second;
}

void StateStore::set_tree(int slot, Tree tree) {
    std::lock_guard lock(mutex_);
    if (tree.empty()) trees_.erase(slot);
    else trees_[slot] = std::move(tree);
}

// Calls copy(values in the store, their offset outside, their count) until a slot is covered.
template <class Copy>
void StateStore::for_each_piece(int64_t slot, size_t size, Copy copy) const {
    const size_t history_size = size_t(shape.taps - 1) * shape.channels;
    const size_t layer_size = size_t(shape.value_heads) * shape.key_dim * shape.value_dim + history_size;
    bounded(slot, 0, slots, "slot");
    require_equal(size, layers * layer_size, "the size of the state's data");
    size_t outside = 0;
    for (int layer = 0; layer < layers; layer++) {
        for (int head = 0; head < shape.value_heads; head++) {
            for (int key = 0; key < shape.key_dim; key++, outside += shape.value_dim) {
                float* row = matrix(int(slot), layer, head) + key * kStatePanel;
                for (int column = 0; column < shape.value_dim; column += kStatePanel)
                    copy(row + column * shape.key_dim, outside + column,
                         std::min(kStatePanel, shape.value_dim - column));
            }
        }
        copy(history(int(slot), layer), outside, history_size);
        outside += history_size;
    }
}

void StateStore::export_state(int64_t slot, std::span<float> out) const {
    for_each_piece(slot, out.size(),
                   [&](const float* stored, size_t at, size_t count) { std::copy_n(stored, count, out.data() + at); });
}

void StateStore::import_state(int64_t slot, std::span<const float> data) {
    for_each_piece(slot, data.size(),
                   [&](float* stored, size_t at, size_t count) { std::copy_n(data.data() + at, count, stored); });
    set_tree(int(slot), {});
}

}  // namespace tercel
