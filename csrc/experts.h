// The operations of a mixture of experts: choose, multiply by each row's own matrices, and add up.
#pragma once

#include <span>
#include <vector>

#include "matrix.h"

namespace tercel {

// Matrices of one shape. They share their memory with the originals.
struct MatrixGroup {
    explicit MatrixGroup(std::vector<Matrix> matrices);

    std::vector<Matrix> members;
};

struct Routes {
    std::vector<int32_t> choices;  // [rows][k]
    Tensor shares;
};

struct SigmoidRouting {
    std::span<const float> bias;
    int64_t groups, best_groups;
    float scale;
};

Routes route(Machine&, const Tensor& logits, int64_t k, bool renormalise);
Routes route_sigmoid(Machine&, const Tensor& logits, int64_t k, bool renormalise, const SigmoidRouting&);

// Pair i is the matrix members[i] and the row rows[i], or row i if `rows` is null.
Tensor grouped_linear(Machine&, const Tensor& x, const MatrixGroup&, std::span<const int32_t> members,
                      const int32_t* rows);

Tensor mix(Machine&, const Tensor& results, const Tensor& shares, const Tensor& residual);

}  // namespace tercel
