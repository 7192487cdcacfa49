// Compares every path that this CPU runs with the portable one, without Python, so that it also runs under an emulator.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <functional>
#include <numeric>
#include <random>

#include "attention.h"
#include "delta_net.h"
#include "packing.h"
#include "sampling.h"
#include "tensors.h"

namespace tercel {
namespace {

using Values = std::vector<float>;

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

// The results of step(first row, row count) over all rows, `chunk` at a time.
Values in_chunks(int rows, int chunk, const std::function<Tensor(int, int)>& step) {
    Values results;
    for (int first = 0; first < rows; first += chunk) {
        Tensor y = step(first, std::min(chunk, rows - first));
        results.insert(results.end(), y.row(0), y.row(y.rows));
    }
    return results;
}

Values products(Machine& machine, int chunk, Encoding encoding, bool gated) {
    constexpr int kRows = 29;
    constexpr int kHalf = 37;
    constexpr int kInputs = 600;
    const Values w = normal(2 * kHalf * kInputs, 1);
    const Values x = normal(kRows * kInputs, 2);
    const Values bias = normal(2 * kHalf, 3);
    const Part parts[] = {{&w[0], kHalf, kInputs, Format::f32}, {&w[kHalf * kInputs], kHalf, kInputs, Format::f32}};
    const Matrix matrix = pack(machine, parts, encoding, bias, gated);
    const Norm norm{normal(kInputs, 4), 1e-5f};
    return in_chunks(kRows, chunk, [&](int first, int count) {
        return linear(machine, tensor_of(&x[first * kInputs], count, kInputs), matrix, &norm, nullptr);
    });
}

// Any bytes are valid codes, since packing keeps only their low bits.
Values coded_products(Machine& machine, int chunk, int index) {
    constexpr int kRows = 29;
    constexpr int kOutputs = 40;
    constexpr int kInputs = 768;
    const Layout& layout = kLayouts[index];
    const bool offsets = layout.group ? layout.minimums : !layout.table;
    std::vector<uint8_t> bytes(kOutputs * kInputs);
    std::ranges::generate(bytes, std::mt19937(16));
    const Values numbers = normal(kOutputs * kInputs / layout.block, 17);
    const std::span<const uint8_t> scales(reinterpret_cast<const uint8_t*>(numbers.data()), 4 * numbers.size());
    const auto multipliers = std::span(bytes).last(layout.group ? bytes.size() / layout.group : 0);
    for (uint8_t& multiplier : multipliers) multiplier %= layout.minimums ? 64 : 256;
    const CodedPart part{kOutputs,
                         kInputs,
                         bytes,
                         scales,
                         scales.first(offsets * scales.size()),
                         multipliers,
                         multipliers.first(layout.minimums * multipliers.size())};
    const std::span<const int8_t> levels(reinterpret_cast<const int8_t*>(bytes.data()), layout.table * 16);
    const Encoding encoding{Format::integer, index, Format::f32, offsets ? Offsets::minimums : Offsets::none};
    const Matrix matrix = pack_codes(machine, {&part, 1}, encoding, levels, {}, {}, false);
    const Values x = normal(kRows * kInputs, 2);
    return in_chunks(kRows, chunk, [&](int first, int count) {
        return linear(machine, tensor_of(&x[first * kInputs], count, kInputs), matrix, nullptr, nullptr);
    });
}

Values embeddings(Machine& machine, int chunk, Encoding encoding) {
    const Values w = normal(40 * 100, 5);
    const Part part{w.data(), 40, 100, Format::f32};
    const Matrix matrix = pack(machine, {&part, 1}, encoding, {}, false);
    std::vector<int64_t> tokens(40);
    std::iota(tokens.begin(), tokens.end(), 0);
    return in_chunks(40, chunk,
                     [&](int first, int count) { return embed(machine, matrix, {&tokens[first], size_t(count)}); });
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
        return Batch(store, {&span, 1}).attend(machine, tensor_of(&qkv[first * width], count, width), layer);
    });
}

// A run, a binary tree, and then the state after a path through that tree.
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
    auto store = std::make_shared<StateStore>(1, spec, 1);
    Values results = in_chunks(kRows, chunk, [&](int first, int count) {
        Walk walk{first ? 0 : kNoState, 0, std::min(first + count, kRun) - std::min(first, kRun)};
        for (int node = 0; node < first + count - kRun; node++) walk.parents.push_back(node / 2 - 1);
        walk.new_nodes = count - walk.run;
        return delta_net(machine, tensor_of(&qkvz[first * width], count, width),
                         tensor_of(&ba[first * 2 * heads], count, 2 * heads), layer, Walks(store, {&walk, 1}));
    });
    const Replay path{0, {0, 3, 8, 19}};
    replay(machine, store, {&path, 1});
    Values state(heads * shape.key_dim * shape.value_dim + (shape.taps - 1) * shape.channels);
    store->export_state(0, state);
    results.insert(results.end(), state.begin(), state.end());
    return results;
}

Values activations(Machine& machine, int chunk) {
    const Values x = normal(20 * 74, 9);
    return in_chunks(20, chunk, [&](int first, int count) {
        const Tensor rows = tensor_of(&x[first * 74], count, 74);
        return sigmoid_gate(machine, soft_cap(machine, geglu(machine, rows), 1.5f),
                            clamped_swiglu(machine, rows, 1, 1.7f));
    });
}

Values choices(Machine& machine, int) {
    Values results;
    for (uint64_t key = 0; key < 40; key++) {
        const Values logits = normal(1003, unsigned(key));
        const float temperature = 0.8f;
        results.push_back(float(sample(machine.kernels, logits, temperature, {200, 0.6f, 0.01f}, key)));
        results.push_back(float(top_logprobs(machine.kernels, logits, temperature, 0).first));
        auto [tokens, probabilities] =
            rank_drafts(machine, {logits.data(), 1003, nullptr, {&temperature, 1}, {&key, 1}, 4, 1});
        results.insert(results.end(), tokens[0].begin(), tokens[0].end());
        for (float probability : probabilities[0]) results.push_back(1000 * probability);
    }
    return results;
}

bool check_path(const std::string& path) {
    Machine machine(2, path);
    Machine portable(1, "portable");
    bool passed = true;
    auto check = [&](const char* name, double tolerance, auto compute, auto... arguments) {
        const Values actual = compute(machine, 1000, arguments...);
        const Values expected = compute(portable, 1000, arguments...);
        double error = 0;
        double size = 0;
        for (size_t i = 0; i < actual.size(); i++) {
            error += std::pow(actual[i] - expected[i], 2);
            size += std::pow(expected[i], 2);
        }
        bool invariant = true;
        for (int chunk : {1, 2, 3, 4, 7, 11}) invariant &= compute(machine, chunk, arguments...) == actual;
        if (invariant && std::sqrt(error / size) <= tolerance) return;
        std::printf("%s %s: error %g, invariant %d\n", path.c_str(), name, std::sqrt(error / size), invariant);
        passed = false;
    };
    auto check_encoding = [&](Encoding encoding, double tolerance) {
        for (bool gated : {false, true}) check("linear", tolerance, products, encoding, gated);
        check("embed", tolerance, embeddings, encoding);
    };
    check_encoding({Format::f16}, 1e-6);
    check_encoding({Format::f32}, 1e-6);
    // Some paths round the activations to bf16, and some leave more room in a byte than others.
    check_encoding({Format::bf16}, 4e-3);
    for (int bits : {4, 5, 6, 8}) check_encoding(own_encoding(bits), 2e-2);
    for (int layout = 0; layout < kLayoutCount; layout++) check("coded linear", 2e-2, coded_products, layout);
    check("attention", 1e-4, attention, 64, std::nullopt, false);
    check("windowed attention", 1e-4, attention, 22, 19, false);
    check("latent attention", 1e-4, attention, 38, std::nullopt, true);
    check("delta net", 1e-5, recurrence, StateSpec{2, 4, 32, 64, 4});
    check("odd delta net", 1e-5, recurrence, StateSpec{3, 3, 13, 37, 3});
    check("activations", 1e-6, activations);
    check("sampling", 1e-6, choices);
    if (passed) std::printf("%s agrees\n", path.c_str());
    return passed;
}

}  // namespace
}  // namespace tercel

int main() {
    bool passed = true;
    for (const std::string& path : tercel::instruction_sets()) passed &= tercel::check_path(path);
    return !passed;
}
