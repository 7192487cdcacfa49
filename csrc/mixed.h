// Stacked matrices whose parts differ in format, as the queries and the values of a Q4_K_M file do.
#pragma once

#include <span>
#include <vector>

#include "matrix.h"

namespace tercel {

// Each part has a product of its own, and their results are joined.
struct MixedMatrix {
    MixedMatrix(std::vector<Matrix> matrices, bool gated);
    MixedMatrix(const Matrix& matrix) : MixedMatrix({matrix}, false) {}

    std::vector<Matrix> parts;
    bool gated;
    int inputs, width;
};

// A group of which some members are mixed. It takes them one after another, which is slower than a `MatrixGroup`.
struct MixedGroup {
    explicit MixedGroup(std::vector<MixedMatrix> matrices);

    std::vector<MixedMatrix> members;
};

Tensor linear(Machine&, const Tensor& x, const MixedMatrix&, const Norm*, const Tensor* residual);
Tensor grouped_linear(Machine&, const Tensor& x, const MixedGroup&, std::span<const int32_t> members,
                      const int32_t* rows);

}  // namespace tercel
