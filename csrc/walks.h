// Checks a step's walks, or its replays, and turns them into the moves that every layer and head then makes.
#pragma once

#include "states.h"

namespace tercel {

constexpr int64_t kNoState = -1;

struct Save {
    int64_t tokens, slot;
};

struct Walk {
    int64_t source, live, run;
    std::vector<Save> saves = {};
    std::vector<int64_t> parents = {};
    int64_t new_nodes = 0;
};

struct Replay {
    int64_t live;
    std::vector<int64_t> path;
    std::vector<Save> saves = {};
};

// One token's input to the convolution: in a slot's history, in a node, or else a row of this pass.
struct Input {
    float* stored;  // in the first layer
    size_t layer_stride;
    int row = 0;

    float* in_layer(int layer) const { return stored + layer * layer_stride; }
};

// What one walk does to the matrices, and to the convolution's inputs. Both lists run in order.
struct Itinerary {
    struct Copy {
        Input from, to;
    };
    std::vector<StateMove> moves;
    std::vector<Copy> copies;
};

class Walks {
public:
    // Both change the store's trees, but only once every check has passed.
    Walks(std::shared_ptr<StateStore> store, std::span<const Walk> walks);
    Walks(std::shared_ptr<StateStore> store, std::span<const Replay> replays);

    const std::shared_ptr<StateStore> store;
    int rows = 0;
    std::vector<float*> kept_records;    // by token: the rows, and then nodes of earlier passes
    std::vector<Input> windows;          // for each row, the input of each tap
    std::vector<Itinerary> itineraries;  // of the walks that have anything to do
    int scratch_states = 0;
    Tree old_nodes, new_nodes;

private:
    // A walk's tokens, with the inputs of its source's history before theirs.
    struct Text {
        std::vector<int> tokens;
        std::vector<Input> inputs;
    };

    void check_slots(std::span<const Walk>) const;
    Tree grown_tree(const Walk&) const;
    void set_trees(const Walk&, Tree);
    Text text_after(int slot) const;
    int add_old_node(const std::shared_ptr<Node>&);
    void plan_run(const Walk&, const Text&, bool reads, Itinerary&) const;
    void plan_tree(const Walk&, const Tree&, const Text& run, int first_row, Itinerary&);
};

}  // namespace tercel
