// Choosing and ranking tokens. The contracts are those of the Backend protocol.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "machine.h"

namespace tercel {

struct Filters {
    int64_t top_k;
    float top_p, min_p;
};

struct Draw {
    int64_t row;
    float temperature;
    Filters filters;
    uint64_t key;
};

// `logits` has rows of `columns`.
std::vector<int> sample(Machine&, std::span<const float> logits, int64_t columns, std::span<const Draw>);

// Returns NaN and no tokens for a row that `sample` would refuse.
std::pair<double, std::vector<int>> top_logprobs(const Kernels&, std::span<const float> logits, float temperature,
                                                 int64_t k);

struct DraftQuery {
    const float* logits;
    int columns;
    const int32_t* token_ids;  // may be null
    std::span<const float> temperatures;
    std::span<const uint64_t> keys;
    int64_t k;
    float sharpness;
};

// Tokens and probabilities per row; none for a row that `sample` would refuse.
using Drafts = std::pair<std::vector<std::vector<int>>, std::vector<std::vector<float>>>;
Drafts rank_drafts(Machine&, const DraftQuery&);

}  // namespace tercel
