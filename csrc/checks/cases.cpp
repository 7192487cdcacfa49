#include "cases.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>

#include "../attention.h"
#include "../check.h"
#include "../delta_net.h"
#include "../experts.h"
#include "../linear.h"
#include "../mixed.h"
#include "../packing.h"
#include "../sampling.h"
#include "../tensors.h"

namespace tercel {
namespace {

Values normal(size_t count, unsigned seed) {
    std::mt19937 generator(seed);
    std::normal_distribution<float> distribution;
    Values values(count);
    for (float& value : values) value = distribution(generator);
    return values;
}

Tensor tensor_of(const float* values, int rows, int width) {
    Tensor x(rows, width);
    std::memcpy(x.row(0), values, sizeof(float) * rows * width);
    return x;
}

void append(Values& results, const Tensor& x) { results.insert(results.end(), x.row(0), x.row(x.rows)); }

// The results of step(first row, row count) over all rows, `chunk` at a time.
Values in_chunks(int rows, int chunk, const std::function<Tensor(int, int)>& step) {
    Values results;
    for (int first = 0; first < rows; first += chunk) append(results, step(first, std::min(chunk, rows - first)));
    return results;
}

template <class Number>
std::vector<Number> counting_down(int count) {
    std::vector<Number> numbers(count);
    std::iota(numbers.rbegin(), numbers.rend(), 0);
    return numbers;
}

struct ProductShape {
    int rows, half, inputs;  // `half` is half of the outputs
};

// The matrix is two parts, and goes through its packed bytes.
Values products(Machine& machine, int chunk, Encoding encoding, ProductShape shape, bool gated) {
    const int rows = shape.rows;
    const int inputs = shape.inputs;
    const int half = shape.half;
    const Values first_part = normal(half * inputs, 1);
    std::vector<uint16_t> second_part(half * inputs);
    // Any of these is a number of moderate size, both as bf16 and as f16.
    std::ranges::generate(second_part, [bits = std::mt19937(18)]() mutable { return 0x3e00 | (bits() & 0x81ff); });
    const Part parts[] = {{first_part.data(), half, inputs, Format::f32},
                          {second_part.data(), half, inputs, gated ? Format::bf16 : Format::f16}};
    const Values bias = normal(2 * half, 3);
    const Matrix packed = pack(machine, parts, encoding, bias, gated, Values(gated ? inputs : 0, 1.5f));
    std::vector<std::byte> bytes(packed.packed_size());
    packed.export_packed(machine, bytes.data());
    const Matrix matrix = restore(machine, bytes, {2 * half, inputs, gated}, encoding, bias);
    const Values x = normal(rows * inputs, 2);
    const Norm norm{normal(inputs, 4), 1e-5f};
    return in_chunks(rows, chunk, [&](int first, int count) {
        const Tensor given = tensor_of(&x[first * inputs], count, inputs);
        const Tensor y = linear(machine, given, matrix, &norm, nullptr);
        return linear(machine, given, matrix, nullptr, &y);
    });
}

// Any bytes are valid codes, since packing keeps only their low bits.
Values coded_products(Machine& machine, int chunk, int index, ProductShape shape, bool ordered) {
    const int rows = shape.rows;
    const int inputs = shape.inputs;
    const int half = shape.half;
    const int outputs = 2 * half;
    const Layout& layout = kLayouts[index];
    const bool has_offsets = layout.group ? layout.minimums : !layout.table;
    const Offsets offsets = !has_offsets               ? Offsets::none
                            : ordered && !layout.group ? Offsets::zero_points
                                                       : Offsets::minimums;
    const int blocks = int(ceil_div(inputs, layout.block));
    std::vector<uint8_t> codes(outputs * inputs);
    std::ranges::generate(codes, std::mt19937(16));
    const Values numbers = normal(outputs * blocks, 17);
    const std::span<const uint8_t> scales(reinterpret_cast<const uint8_t*>(numbers.data()), 4 * numbers.size());
    std::vector<uint8_t> multipliers(layout.group ? outputs * blocks * layout.block / layout.group : 0);
    std::ranges::generate(multipliers, std::mt19937(19));
    for (uint8_t& multiplier : multipliers) multiplier %= layout.minimums ? 64 : 256;
    const CodedPart part{outputs,
                         inputs,
                         codes,
                         scales,
                         scales.first(has_offsets * scales.size()),
                         multipliers,
                         std::span(multipliers).first(layout.minimums * multipliers.size())};
    const std::vector<int8_t> levels(codes.begin(), codes.begin() + layout.table * 16);
    const Encoding encoding{Format::integer, index, Format::f32, offsets};
    const Matrix matrix =
        pack_codes(machine, {&part, 1}, encoding, levels, counting_down<int32_t>(ordered * inputs), {}, false);
    const Values x = normal(rows * inputs, 2);
    Values results = in_chunks(rows, chunk, [&](int first, int count) {
        return linear(machine, tensor_of(&x[first * inputs], count, inputs), matrix, nullptr, nullptr);
    });
    const int64_t ends[] = {0, outputs - 1};
    append(results, embed(machine, matrix, ends));
    return results;
}

Matrix matrix_of(Machine& machine, int outputs, int inputs, Encoding encoding, unsigned seed) {
    const Values w = normal(outputs * inputs, seed);
    const Part part{w.data(), outputs, inputs, Format::f32};
    return pack(machine, {&part, 1}, encoding, {}, false);
}

Values embeddings(Machine& machine, int chunk, Encoding encoding, int outputs, int inputs) {
    const Matrix matrix = matrix_of(machine, outputs, inputs, encoding, 5);
    std::vector<int64_t> tokens = counting_down<int64_t>(outputs);
    return in_chunks(40, chunk,
                     [&](int first, int count) { return embed(machine, matrix, {&tokens[first], size_t(count)}); });
}

// Routing, a product with each chosen matrix, and the mix. A mixed matrix is a gate in one format and a partner in
// another.
Values experts(Machine& machine, int chunk, bool mixed) {
    constexpr int kRows = 151;  // so many that an expert has more than one block of rows
    constexpr int kExperts = 4;
    constexpr int kActive = 3;
    constexpr int kWidth = 37;
    std::vector<Matrix> matrices;
    std::vector<MixedMatrix> pairs;
    for (unsigned expert = 0; expert < kExperts; expert++) {
        matrices.push_back(
            matrix_of(machine, kWidth, kWidth, expert % 2 ? own_encoding(8) : Encoding{Format::f32}, expert));
        pairs.push_back({{matrices.back(), matrices.front()}, true});
    }
    const Values x = normal(kRows * kWidth, 20);
    const Values logits = normal(kRows * kExperts, 21);
    const Values bias = normal(kExperts, 22);
    return in_chunks(kRows, chunk, [&](int first, int count) {
        const Tensor given = tensor_of(&x[first * kWidth], count, kWidth);
        const Tensor scores = tensor_of(&logits[first * kExperts], count, kExperts);
        const Routes routes = mixed ? route_sigmoid(machine, scores, kActive, true, {bias, 2, 2, 1.5f})
                                    : route(machine, scores, kActive, true);
        std::vector<int32_t> rows;
        for (int pair = 0; pair < count * kActive; pair++) rows.push_back(pair / kActive);
        const Tensor results = mixed
                                   ? grouped_linear(machine, given, MixedGroup(pairs), routes.choices, rows.data())
                                   : grouped_linear(machine, given, MatrixGroup(matrices), routes.choices, rows.data());
        return mix(machine, results, routes.shares, given);
    });
}

// A causal run, then a binary tree. The page size changes with the chunk.
Values attention(Machine& machine, int chunk, int dim, std::optional<int64_t> window, bool latent) {
    constexpr int kRun = 253;
    constexpr int kRows = kRun + 20;
    constexpr int kHeads = 6;
    const int kv_heads = latent ? 1 : 2;
    const int width = (kHeads + (latent ? 1 : 2 * kv_heads)) * dim;
    const Values qkv = normal(kRows * width, 6);
    const Norm norm{normal(dim, 7), 1e-6f};
    Attention layer{0, kHeads, kv_heads, dim, normal(latent ? 3 : dim / 2, 8), 1, window, norm, norm};
    if (window) {
        layer.sinks = normal(kHeads, 10);
        layer.query_scaling = {0.1f, 50};
    }
    auto store = std::make_shared<KVStore>(1, kv_heads, dim, kRows, chunk > 16 ? 16 : chunk, latent);
    return in_chunks(kRows, chunk, [&](int first, int count) {
        const int start = std::min(first, kRun);
        const int shared = std::min(first + count, kRun);
        Span span{{}, {}, kRows, start, shared - start, count};
        for (int page = kRows; page--;) span.pages.push_back(page);
        for (int node = 0; node < first + count - kRun; node++) span.parents.push_back(node / 2 - 1);
        return Batch(machine, store, {&span, 1}).attend(machine, tensor_of(&qkv[first * width], count, width), layer);
    });
}

// Two requests of the widest heads write their KV, which is then moved and copied. They read it as an assistant does.
Values cached_heads(Machine& machine, int) {
    constexpr int kDim = kMaxHeadDim;
    constexpr int kPageSize = 3;
    constexpr int kPages = 7;
    constexpr int kRows = kMaxQueries / 2;
    const auto store = std::make_shared<KVStore>(2, 1, kDim, kPages, kPageSize);
    Attention layer{1, 2, 1, kDim, normal(5, 8), 1, {}, {}, {}, Norm{normal(kDim, 7), 1e-6f}};
    const Span writing[] = {{{6, 5, 4, 3, 2, 1}, {}, kRows, 0, kRows, kRows}, {{0}, {}, 1, 0, 1, 1}};
    const Values qkv = normal((kRows + 1) * 4 * kDim, 6);
    Values results;
    append(results, Batch(machine, store, writing).attend(machine, tensor_of(qkv.data(), kRows + 1, 4 * kDim), layer));

    const int64_t sources[] = {kPages * kPageSize - 1, 0};
    const int64_t targets[] = {1, kPages * kPageSize - 1};
    store->move(machine, sources, targets);
    const int64_t exported[] = {kPages - 1, 0};
    const int64_t imported[] = {0, kPages - 1};
    std::vector<uint16_t> data(2 * kPageSize * store->layers * 2 * kDim);
    store->export_pages(exported, data);
    store->import_pages(imported, data);

    layer.writes = false;
    layer.prefix_only = true;
    const Span reading[] = {{{6, 0}, {-1}, 6, 4, 1, 2}, {{1}, {}, 1, 0, 1, 1}};
    append(results, Batch(machine, store, reading).attend(machine, tensor_of(qkv.data(), 3, 2 * kDim), layer));
    return results;
}

// A run, a binary tree, and then the states after a path through that tree, and half of it.
Values recurrence(Machine& machine, int chunk, StateSpec spec) {
    constexpr int kRun = 40;
    constexpr int kRows = kRun + 20;
    const DeltaShape shape = checked_shape(spec);
    const int heads = shape.value_heads;
    const int width = shape.channels + heads * shape.value_dim;
    const Values qkvz = normal(kRows * width, 11);
    const Values ba = normal(kRows * 2 * heads, 12);
    const DeltaNet layer(0, spec, normal(shape.channels * shape.taps, 13), Values(heads, -2), normal(heads, 14),
                         {normal(shape.value_dim, 15), 1e-6f});
    auto store = std::make_shared<StateStore>(1, spec, 2);
    Values results = in_chunks(kRows, chunk, [&](int first, int count) {
        Walk walk{first ? 0 : kNoState, 0, std::min(first + count, kRun) - std::min(first, kRun)};
        for (int node = 0; node < first + count - kRun; node++) walk.parents.push_back(node / 2 - 1);
        walk.new_nodes = count - walk.run;
        return delta_net(machine, tensor_of(&qkvz[first * width], count, width),
                         tensor_of(&ba[first * 2 * heads], count, 2 * heads), layer, Walks(store, {&walk, 1}));
    });
    const Replay path{0, {0, 3, 8, 19}, {{2, 1}}};
    replay(machine, store, {&path, 1});
    Values state(heads * shape.key_dim * shape.value_dim + (shape.taps - 1) * shape.channels);
    for (int slot : {0, 1}) {
        store->export_state(slot, state);
        store->import_state(slot, state);
        results.insert(results.end(), state.begin(), state.end());
    }
    return results;
}

// Wide enough for the threads to share the rows.
Values activations(Machine& machine, int chunk) {
    constexpr int kWidth = 838;
    const Values x = normal(20 * kWidth, 9);
    const Norm norm{normal(kWidth, 4), 1e-5f};
    return in_chunks(20, chunk, [&](int first, int count) {
        const Tensor rows = normalise(machine, tensor_of(&x[first * kWidth], count, kWidth), norm);
        const Tensor gated = sigmoid_gate(machine, soft_cap(machine, geglu(machine, rows), 1.5f),
                                          clamped_swiglu(machine, rows, 1, 1.7f));
        return sigmoid_gate(machine, swiglu(machine, gated, gated), tensor_of(&x[first], count, 1));
    });
}

Values rearrangements(Machine& machine, int chunk) {
    const Values x = normal(13 * 21, 23);
    return in_chunks(13, chunk, [&](int first, int count) {
        const int64_t widths[] = {5, 0, 16};
        const std::vector<Tensor> parts = split(machine, tensor_of(&x[first * 21], count, 21), widths);
        const Tensor* swapped[] = {&parts[2], &parts[1], &parts[0]};
        const Tensor rows = concat(machine, swapped, 1);
        const Tensor* twice[] = {&rows, &rows};
        const Tensor reversed = take(machine, concat(machine, twice, 0), counting_down<int64_t>(count));
        return reshape(machine,
                       add(machine, take(machine, reversed, counting_down<int64_t>(count)), scale(machine, rows, 0.5f)),
                       7);
    });
}

Values choices(Machine& machine, int, int columns) {
    constexpr int kRows = 20;
    const Values logits = normal(kRows * columns, 24);
    const Values temperatures(kRows, 0.8f);
    const std::vector<uint64_t> keys = counting_down<uint64_t>(kRows);
    std::vector<Draw> draws;
    for (uint64_t key : keys) draws.push_back({int64_t(key), 0.8f, {200, 0.6f, 0.01f}, key});
    const std::vector<int> sampled = sample(machine, logits, columns, draws);
    Values results(sampled.begin(), sampled.end());
    for (uint64_t key : keys) {
        const std::span row = std::span(logits).subspan(key * columns, columns);
        const auto [total, best] = top_logprobs(machine.kernels, row, 0.8f, key);
        results.push_back(float(total));
        results.insert(results.end(), best.begin(), best.end());
    }
    const std::vector<int32_t> token_ids = counting_down<int32_t>(columns);
    for (const int32_t* ids : {token_ids.data(), static_cast<const int32_t*>(nullptr)}) {
        const auto [tokens, probabilities] =
            rank_drafts(machine, {logits.data(), columns, ids, temperatures, keys, 4, 1});
        for (int row = 0; row < kRows; row++) {
            results.insert(results.end(), tokens[row].begin(), tokens[row].end());
            for (float probability : probabilities[row]) results.push_back(columns * probability);
        }
    }
    return results;
}

}  // namespace

std::vector<Case> all_cases() {
    std::vector<Case> cases;
    auto add = [&](std::string name, double tolerance, auto compute, auto... arguments) {
        cases.push_back(
            {name, tolerance, [=](Machine& machine, int chunk) { return compute(machine, chunk, arguments...); }});
    };
    auto add_encoding = [&](std::string name, Encoding encoding, double tolerance) {
        add(name + " linear", tolerance, products, encoding, ProductShape{15, 19, kInputSegment + 30}, false);
        add(name + " gated linear", tolerance, products, encoding, ProductShape{13, 19, 71}, true);
        add(name + " embed", tolerance, embeddings, encoding, 40, 100);
    };
    add_encoding("f16", {Format::f16}, 1e-6);
    add_encoding("f32", {Format::f32}, 1e-6);
    // Some paths round the activations to bf16, and some leave more room in a byte than others.
    add_encoding("bf16", {Format::bf16}, 4e-3);
    for (int bits : {4, 5, 6, 8}) add_encoding("int" + std::to_string(bits), own_encoding(bits), 2e-2);
    add("float prefill", 1e-6, products, Encoding{Format::f32}, ProductShape{101, 3, 83}, false);
    add("bf16 prefill", 4e-3, products, Encoding{Format::bf16}, ProductShape{101, 3, 83}, false);
    add("long bf16", 4e-3, products, Encoding{Format::bf16}, ProductShape{35, 3, 2 * kInputSegment + 128}, false);
    add("long integer", 2e-2, products, own_encoding(4), ProductShape{19, 3, 3 * kInputSegment}, false);
    add("integer prefill", 2e-2, products, own_encoding(8), ProductShape{101, 3, 83}, false);
    add("centred embed", 2e-2, embeddings, own_encoding(8), 2049, 7);
    for (int layout = 0; layout < kLayoutCount; layout++) {
        const std::string name = "layout " + std::to_string(layout);
        add(name, 2e-2, coded_products, layout, ProductShape{15, 20, kInputSegment + 256}, false);
        add(name + " reordered", 2e-2, coded_products, layout, ProductShape{19, 3, 277}, true);
    }
    add("experts", 2e-2, experts, false);
    add("mixed experts", 2e-2, experts, true);
    add("attention", 1e-4, attention, 64, std::nullopt, false);
    add("windowed attention", 1e-4, attention, 22, 19, false);
    add("latent attention", 1e-4, attention, 38, std::nullopt, true);
    add("cached heads", 1e-4, cached_heads);
    add("delta net", 1e-5, recurrence, StateSpec{2, 4, 32, 64, 4});
    add("odd delta net", 1e-5, recurrence, StateSpec{3, 3, 13, 37, 3});
    add("activations", 1e-6, activations);
    add("rearrangements", 0, rearrangements);
    for (int columns : {3, 1003}) add("sampling of " + std::to_string(columns), 1e-6, choices, columns);
    return cases;
}

}  // namespace tercel
