// Packed matrices and norms.
#pragma once

#include <span>
#include <utility>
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
    std::span<const Shard> shards() const { return storage_->shards; }

    // The packed form is everything but the bias, laid out as in a matrix with one shard, however many this one has.
    size_t packed_size() const { return size_; }
    const std::byte* packed_in_place() const { return shards().size() == 1 ? shards()[0].steps : nullptr; }
    void export_packed(Machine&, std::byte* packed) const;
    void import_packed(Machine&, const std::byte* packed);

    // Numbers the tasks of a product with `groups` groups of rows, so that each team's come together: (group, panel).
    std::pair<int, int> task_at(int index, int groups) const;

    // The stacked output in a column of the panels, or -1 for padding.
    int output_at(int column) const;

private:
    struct Storage {
        std::vector<Shard> shards;  // by team
        std::vector<std::shared_ptr<std::byte>> memory;
    };

    template <class Copy>
    void for_each_piece(Machine&, Copy copy) const;

    size_t size_;
    int panels_;
    size_t step_bytes_, side_bytes_;  // of a panel
    std::shared_ptr<Storage> storage_;
    std::span<std::byte> extras_;  // what belongs to no panel
    Weights weights_;
};

Tensor embed(Machine&, const Matrix&, std::span<const int64_t> tokens);
Tensor normalise(Machine&, const Tensor& x, const Norm&);

}  // namespace tercel
