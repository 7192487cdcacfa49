// The store of recurrent states, and of the tree nodes that wait for a replay.
#pragma once

#include <mutex>
#include <span>
#include <unordered_map>
#include <vector>

#include "kernels.h"
#include "memory.h"

namespace tercel {

struct StateSpec {
    int64_t key_heads, value_heads, key_dim, value_dim, taps;
    bool operator==(const StateSpec&) const = default;
};

DeltaShape checked_shape(const StateSpec&);

// What a tree node leaves behind, in every layer: its convolution's input, and each key head's record.
class Node {
public:
    Node(const DeltaShape& shape, int layers, int parent);

    float* inputs() const { return memory_.as<float>(); }
    float* records() const { return inputs() + layers_done.size() * input_stride; }

    const int parent;
    const size_t input_stride;  // from one layer to the next
    std::vector<bool> layers_done;

private:
    Buffer memory_;
};

using Tree = std::vector<std::shared_ptr<Node>>;

// A slot holds its layers end to end. A layer is its value heads' matrices, and then the convolution's last inputs.
// A matrix is [panel of columns][key][column], so a task's columns lie together.
class StateStore {
public:
    StateStore(int64_t layers, const StateSpec& spec, int64_t slots);

    const Mapping& memory() const { return memory_; }
    int zero_slot() const { return slots; }  // an extra one, which is never written
    float* matrix(int slot, int layer, int value_head) const {
        return reinterpret_cast<float*>(memory_.data()) + slot * slot_stride + layer * layer_stride +
               value_head * matrix_size_;
    }
    float* history(int slot, int layer) const { return matrix(slot, layer, shape.value_heads); }

    // Only a slot with a tree holds nodes. Setting an empty tree frees them.
    Tree tree(int slot) const;
    void set_tree(int slot, Tree tree);

    // Copy a slot as [layer][[head, key, value], [tap, channel]]. With no need of the machine, they run beside a step.
    void export_state(int64_t slot, std::span<float> out) const;
    void import_state(int64_t slot, std::span<const float> data);

    const StateSpec spec;
    const DeltaShape shape;
    const int layers;

private:
    const size_t matrix_size_;

public:
    const size_t layer_stride, slot_stride;
    const int slots;
    const std::vector<HeadChannels> channels;  // by key head

private:
    template <class Copy>
    void for_each_piece(int64_t slot, size_t size, Copy copy) const;

    Mapping memory_;
    mutable std::mutex mutex_;  // for the trees
    std::unordered_map<int, Tree> trees_;
};

// Where each key head's q and k, and its value heads' v, lie in a row of [q | k | v].
std::vector<HeadChannels> head_channels(const DeltaShape&);

}  // namespace tercel
