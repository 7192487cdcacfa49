// Packed matrices, and the operations that read them.
#pragma once

#include <span>
#include <vector>

#include "machine.h"

namespace tercel {

struct Norm {
    std::vector<float> weight;
    float eps;
};

// Checks the norm against rows of `width`, and returns what a kernel reads. A null norm is none.
NormView view_of(const Norm* norm, int width);

// Returns the layout's index in kLayouts, or throws.
int find_layout(const Layout& wanted);

struct MatrixShape {
    int64_t outputs, inputs;  // `outputs` counts both halves of a gated matrix
    bool gated = false;
    bool ordered = false;  // its columns are in an order of their own
};

class Matrix {
public:
    // Leaves the panels zero. An empty bias is none.
    Matrix(Machine& machine, const MatrixShape&, const Encoding&, std::span<const float> bias);

    static size_t packed_size(const Machine&, const MatrixShape&, const Encoding&);

    const Weights& weights() const { return weights_; }
    int panels() const { return panels_; }
    std::span<std::byte> packed() const { return {memory_.get(), size_}; }  // everything but the bias

    // The stacked output in a column of the panels, or -1 for padding.
    int output_at(int column) const;

private:
    size_t size_;
    int panels_;
    std::shared_ptr<std::byte> memory_, bias_;
    Weights weights_;
};

Tensor embed(Machine&, const Matrix&, std::span<const int64_t> tokens);
Tensor normalise(Machine&, const Tensor& x, const Norm&);
Tensor linear(Machine&, const Tensor& x, const Matrix&, const Norm*, const Tensor* residual);

}  // namespace tercel
