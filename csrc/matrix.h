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

// Checkpoint rows, end to end.
struct Part {
    const void* data;
    int64_t outputs, inputs;
    Format format;
};

class Matrix {
public:
    // Leaves the panels unwritten. `outputs` counts both halves of a gated matrix, and an empty bias is none.
    Matrix(Machine& machine, int64_t outputs, int64_t inputs, Format format, std::span<const float> bias, bool gated);

    static size_t packed_size(int64_t outputs, int64_t inputs, Format format, bool gated);

    const Weights& weights() const { return weights_; }
    int panels() const { return panels_; }
    std::span<std::byte> packed() const { return {memory_.get(), size_}; }  // panels, scales, centre, balance

    // The stacked output in a column of the panels, or -1 for padding.
    int output_at(int column) const;

private:
    size_t size_;
    int panels_;
    std::shared_ptr<std::byte> memory_, bias_;
    Weights weights_;
};

// Packs the stacked parts. `gains` are how large each input tends to be, about 1. They only guide the integer formats.
Matrix pack(Machine&, std::span<const Part> parts, Format, std::span<const float> bias, bool gated,
            std::span<const float> gains = {});
void fill(Machine&, Matrix&, std::span<const std::byte> packed);

Tensor embed(Machine&, const Matrix&, std::span<const int64_t> tokens);
Tensor normalise(Machine&, const Tensor& x, const Norm&);
Tensor linear(Machine&, const Tensor& x, const Matrix&, const Norm*, const Tensor* residual);

}  // namespace tercel
