#include "walks.h"

#include <algorithm>

#include "check.h"

namespace tercel {
namespace {

constexpr int kRoot = -1;

Input input_of(const Node& node) { return {node.inputs(), node.input_stride}; }
Input input_of_row(int row) { return {nullptr, 0, row}; }

// A read joins the pass of the update that has just made its state.
void add_read(std::vector<StateMove>& moves, int place, int token) {
    if (!moves.empty() && moves.back().to == place && moves.back().update != kNoToken && moves.back().read == kNoToken)
        moves.back().read = token;
    else moves.push_back({place, place, kNoToken, token});
}

// A depth-first walk that reads each new node, and updates a state only for the nodes that have a new one below them.
struct TreeWalk {
    const Tree& tree;
    const int old;
    const std::vector<int>& tokens;  // by node
    std::vector<StateMove>& moves;
    uint64_t ancestors = 0;
    int scratch_states = 0;

    void start(int live) {
        for (int node = int(tree.size()); node--;)
            if (tree[node]->parent != kRoot && (node >= old || ancestors >> node & 1))
                ancestors |= uint64_t(1) << tree[node]->parent;
        visit(kRoot, live, 0);
    }

    // `place` has the state after `parent`, and the scratch states from `spare` on are free.
    void visit(int parent, int place, int spare) {
        std::vector<int> branches;
        for (int node = parent + 1; node < int(tree.size()); node++) {
            if (tree[node]->parent != parent) continue;
            if (node >= old) add_read(moves, place, tokens[node]);
            if (ancestors >> node & 1) branches.push_back(node);
        }
        for (int node : branches) {
            const bool in_place = parent != kRoot && node == branches.back();
            const int target = in_place ? place : ~spare;
            scratch_states = std::max(scratch_states, ~target + 1);
            moves.push_back({place, target, tokens[node], kNoToken});
            visit(node, target, ~target + 1);
        }
    }
};

}  // namespace

Walks::Walks(std::shared_ptr<StateStore> states, std::span<const Walk> walks) : store(std::move(states)) {
    check_slots(walks);
    std::vector<Tree> trees;
    for (const Walk& walk : walks) {
        trees.push_back(grown_tree(walk));
        rows = bounded(rows + walk.run + walk.new_nodes, 0, kSizeLimit, "the row count");
    }
    kept_records.resize(rows);
    const int taps = store->shape.taps;
    int row = 0;
    for (size_t index = 0; index < walks.size(); index++) {
        Walk walk = walks[index];
        if (walk.source == kNoState) walk.source = store->zero_slot();
        Text run = text_after(int(walk.source));
        for (const int end = row + int(walk.run); row < end; row++) {
            run.tokens.push_back(row);
            run.inputs.push_back(input_of_row(row));
            windows.insert(windows.end(), run.inputs.end() - taps, run.inputs.end());
        }
        Itinerary itinerary;
        plan_run(walk, run, true, itinerary);
        plan_tree(walk, trees[index], run, row, itinerary);
        row += int(walk.new_nodes);
        if (!itinerary.moves.empty()) itineraries.push_back(std::move(itinerary));
    }
    for (size_t index = 0; index < walks.size(); index++) set_trees(walks[index], std::move(trees[index]));
}

Walks::Walks(std::shared_ptr<StateStore> states, std::span<const Replay> replays) : store(std::move(states)) {
    std::vector<Walk> walks;
    for (const Replay& replay : replays)
        walks.push_back({replay.live, replay.live, int64_t(replay.path.size()), replay.saves});
    check_slots(walks);
    for (size_t index = 0; index < walks.size(); index++) {
        const int live = int(walks[index].live);
        const Tree tree = store->tree(live);
        Text path = text_after(live);
        int parent = kRoot;
        for (int64_t number : replays[index].path) {
            const std::shared_ptr<Node>& node = tree[bounded(number, 0, tree.size(), "node")];
            require(node->parent == parent, "a path must go from the root through each node's child");
            parent = int(number);
            path.tokens.push_back(add_old_node(node));
            path.inputs.push_back(input_of(*node));
        }
        if (!path.tokens.empty()) plan_run(walks[index], path, false, itineraries.emplace_back());
    }
    for (const auto& node : old_nodes)
        require(std::ranges::count(node->layers_done, false) == 0, "a tree node has not been through every layer");
    for (const Walk& walk : walks) set_trees(walk, {});
}

void Walks::check_slots(std::span<const Walk> walks) const {
    auto shared = [](int64_t slot) {
        return InvariantError("slot " + std::to_string(slot) + " is written, and has a second user");
    };
    std::unordered_map<int64_t, const Walk*> writers;
    for (const Walk& walk : walks) {
        auto claim = [&](int64_t slot) {
            if (!writers.emplace(bounded(slot, 0, store->slots, "slot"), &walk).second) throw shared(slot);
        };
        claim(walk.live);
        const int run = bounded(walk.run, 0, kSizeLimit, "the run");
        int earliest = 1;
        for (const Save& save : walk.saves) {
            earliest = bounded(save.tokens, earliest, run + 1, "a save's token count");
            claim(save.slot);
        }
    }
    for (const Walk& walk : walks) {
        const auto writer = writers.find(bounded(walk.source, kNoState, store->slots, "slot"));
        if (writer != writers.end() && writer->second != &walk) throw shared(walk.source);
    }
}

Tree Walks::grown_tree(const Walk& walk) const {
    const int nodes = bounded(walk.parents.size(), 0, kMaxTreeNodes + 1, "the tree size");
    const int old = nodes - bounded(walk.new_nodes, 0, nodes + 1, "the new node count");
    const Tree earlier = walk.run || !old ? Tree() : store->tree(int(walk.live));
    Tree tree;
    for (int node = 0; node < nodes; node++) {
        const int parent = bounded(walk.parents[node], kRoot, node, "parent");
        require(node >= old || (node < int(earlier.size()) && earlier[node]->parent == parent),
                "a tree's older nodes are not those that its slot was given since its last run");
        tree.push_back(node < old ? earlier[node] : std::make_shared<Node>(store->shape, store->layers, parent));
    }
    return tree;
}

void Walks::set_trees(const Walk& walk, Tree tree) {
    store->set_tree(int(walk.live), std::move(tree));
    for (const Save& save : walk.saves) store->set_tree(int(save.slot), {});
}

Walks::Text Walks::text_after(int slot) const {
    Text text;
    for (size_t tap = 0; tap + 1 < size_t(store->shape.taps); tap++)
        text.inputs.push_back({store->history(slot, 0) + tap * store->shape.channels, store->layer_stride});
    return text;
}

int Walks::add_old_node(const std::shared_ptr<Node>& node) {
    old_nodes.push_back(node);
    kept_records.push_back(node->records());
    return int(kept_records.size()) - 1;
}

void Walks::plan_run(const Walk& walk, const Text& text, bool reads, Itinerary& itinerary) const {
    const int live = int(walk.live);
    int place = int(walk.source);
    auto save = walk.saves.begin();
    for (int count = 1; count <= walk.run; count++) {
        if (reads) add_read(itinerary.moves, place, text.tokens[count - 1]);
        itinerary.moves.push_back({place, live, text.tokens[count - 1], kNoToken});
        place = live;
        for (; save != walk.saves.end() && save->tokens == count; ++save)
            itinerary.moves.push_back({live, int(save->slot), kNoToken, kNoToken});
    }
    if (place != live) itinerary.moves.push_back({place, live, kNoToken, kNoToken});
    if (walk.run == 0 && walk.source == live) return;

    // Each history is made from the one before it, because the source's may have been overwritten by then.
    std::vector<Input> inputs = text.inputs;
    auto write_history = [&](Save stop) {
        size_t at = stop.tokens;
        for (const Input& target : text_after(int(stop.slot)).inputs) {
            itinerary.copies.push_back({inputs[at], target});
            inputs[at++] = target;
        }
    };
    std::ranges::for_each(walk.saves, write_history);
    write_history({walk.run, live});
}

void Walks::plan_tree(const Walk& walk, const Tree& tree, const Text& run, int first_row, Itinerary& itinerary) {
    const int old = int(tree.size() - walk.new_nodes);
    const int taps = store->shape.taps;
    std::vector<int> node_tokens;
    std::vector<Input> inputs;
    for (int node = 0; node < int(tree.size()); node++) {
        const int row = first_row + node - old;
        node_tokens.push_back(node < old ? add_old_node(tree[node]) : row);
        inputs.push_back(node < old ? input_of(*tree[node]) : input_of_row(row));
        if (node < old) continue;
        kept_records[row] = tree[node]->records();
        new_nodes.push_back(tree[node]);
        itinerary.copies.push_back({inputs[node], input_of(*tree[node])});

        // The window is the node, its ancestors, and then the end of the run, newest first.
        auto before_tree = run.inputs.rbegin();
        for (int tap = 0, at = node; tap < taps; tap++) {
            windows.push_back(at == kRoot ? *before_tree++ : inputs[at]);
            if (at != kRoot) at = tree[at]->parent;
        }
        std::reverse(windows.end() - taps, windows.end());
    }
    TreeWalk tree_walk{tree, old, node_tokens, itinerary.moves};
    tree_walk.start(int(walk.live));
    scratch_states = std::max(scratch_states, tree_walk.scratch_states);
}

}  // namespace tercel
