#include "matrix.h"

#include <algorithm>
#include <utility>

#include "check.h"

namespace tercel {
namespace {

constexpr int64_t kSharedFloats = 8192;  // less than this is quicker on one thread

int64_t panel_count(int64_t outputs, bool gated) {
    return gated ? ceil_div(outputs / 2, kPanel / 2) : ceil_div(outputs, kPanel);
}

int block_inputs(const Encoding& encoding) {
    return encoding.format == Format::integer ? kLayouts[encoding.layout].block : kBlock;
}

bool has_table(const Encoding& encoding) {
    return encoding.format == Format::integer && kLayouts[encoding.layout].table;
}

}  // namespace

int find_layout(const Layout& wanted) {
    for (int index = 0; index < kLayoutCount; index++) {
        const Layout& layout = kLayouts[index];
        if (layout.bits == wanted.bits && layout.block == wanted.block && layout.group == wanted.group &&
            layout.table == wanted.table && layout.minimums == wanted.minimums)
            return index;
    }
    throw InvariantError("no kernel has codes of " + std::to_string(wanted.bits) + " bits in this layout");
}

NormView view_of(const Norm* norm, int width) {
    if (!norm) return {};
    require_equal(norm->weight.size(), width, "the norm's width");
    return {norm->weight.data(), norm->eps};
}

size_t Matrix::packed_size(const Machine& machine, const MatrixShape& shape, const Encoding& encoding) {
    bounded(shape.outputs, 1, kSizeLimit, "the output count");
    bounded(shape.inputs, 1, kSizeLimit, "the input count");
    require(!shape.gated || shape.outputs % 2 == 0, "a gated matrix needs two equal parts");
    const BlockBytes bytes = machine.kernels.block_bytes(encoding);
    const size_t blocks = ceil_div(shape.inputs, block_inputs(encoding));
    size_t size = panel_count(shape.outputs, shape.gated) * blocks * (bytes.steps + bytes.side);
    if (encoding.rotated) size += 2 * blocks * kBlock * sizeof(float);
    if (has_table(encoding)) size += kTableBytes;
    return shape.ordered ? size + shape.inputs * sizeof(int32_t) : size;
}

Matrix::Matrix(Machine& machine, const MatrixShape& shape, const Encoding& encoding, std::span<const float> bias)
    : size_(packed_size(machine, shape, encoding)), panels_(int(panel_count(shape.outputs, shape.gated))),
      memory_(machine.arena.allocate(size_)) {
    const int blocks = int(ceil_div(shape.inputs, block_inputs(encoding)));
    const int width = int(shape.gated ? shape.outputs / 2 : shape.outputs);
    const BlockBytes bytes = machine.kernels.block_bytes(encoding);
    std::byte* next = memory_.get();
    auto take = [&](size_t size) { return std::exchange(next, next + size); };
    const size_t step_bytes = size_t(panels_) * blocks * bytes.steps;
    weights_ = {encoding, int(shape.inputs), blocks, width, shape.gated, take(step_bytes)};
    weights_.stream_bytes = step_bytes / machine.kernels.streams;
    weights_.sides = take(size_t(panels_) * blocks * bytes.side);
    weights_.side_bytes = bytes.side;
    if (encoding.rotated) {
        weights_.centre = reinterpret_cast<float*>(take(blocks * kBlock * sizeof(float)));
        weights_.balance = reinterpret_cast<float*>(take(blocks * kBlock * sizeof(float)));
    }
    if (has_table(encoding)) weights_.table = reinterpret_cast<uint8_t*>(take(kTableBytes));
    if (shape.ordered) weights_.order = reinterpret_cast<int32_t*>(next);
    if (bias.empty()) return;
    require_equal(bias.size(), shape.outputs, "the length of the bias");
    bias_ = machine.arena.allocate(sizeof(float) * panels_ * kPanel);
    float* arranged = reinterpret_cast<float*>(bias_.get());
    for (int column = 0; column < panels_ * kPanel; column++)
        arranged[column] = output_at(column) < 0 ? 0 : bias[output_at(column)];
    weights_.bias = arranged;
}

int Matrix::output_at(int column) const {
    if (!weights_.gated) return column < weights_.width ? column : -1;
    constexpr int kHalf = kPanel / 2;
    int output = column / kPanel * kHalf + column % kHalf;
    return output < weights_.width ? output + column % kPanel / kHalf * weights_.width : -1;
}

Tensor embed(Machine& machine, const Matrix& matrix, std::span<const int64_t> tokens) {
    const Weights& weights = matrix.weights();
    require(!weights.gated, "a gated matrix has no rows to embed");
    for (int64_t token : tokens) bounded(token, 0, weights.width, "token");
    Tensor out(bounded(tokens.size(), 0, kSizeLimit, "the row count"), weights.inputs);
    machine.pool.run(out.rows,
                     [&](int row, int) { machine.kernels.unpack_row(weights, int(tokens[row]), out.row(row)); });
    return out;
}

Tensor normalise(Machine& machine, const Tensor& x, const Norm& norm) {
    const NormView view = view_of(&norm, x.width);
    Tensor out(x.rows, x.width);
    auto normalise_row = [&](int row, int) { machine.kernels.normalise(x.row(row), x.width, view, out.row(row)); };
    machine.pool.run(x.rows, normalise_row, int64_t(x.rows) * x.width >= kSharedFloats);
    return out;
}

Tensor linear(Machine& machine, const Tensor& x, const Matrix& matrix, const Norm* norm, const Tensor* residual) {
    const Weights& weights = matrix.weights();
    const Kernels& kernels = machine.kernels;
    require_equal(x.width, weights.inputs, "the input's width");
    if (residual) {
        require_equal(residual->rows, x.rows, "the residual's row count");
        require_equal(residual->width, weights.width, "the residual's width");
    }
    const NormView view = view_of(norm, x.width);
    Tensor out(x.rows, weights.width);
    if (x.rows == 0) return out;

    Buffer staged(kernels.staged_bytes(weights, x.rows));
    const float* base = residual ? residual->row(0) : nullptr;
    const LinearJob job{weights, view, x.rows, x.row(0), base, out.row(0), staged.as<std::byte>()};
    machine.pool.run(
        x.rows, [&](int row, int) { kernels.stage_row(job, row); }, int64_t(x.rows) * x.width >= kSharedFloats);

    machine.successors[std::exchange(machine.last_matrix, weights.panels)] = {weights.panels, weights.stream_bytes};
    const std::span<const std::byte> next = machine.successors[weights.panels];
    machine.pool.expect(next.data(), next.size(), kernels.streams);

    // About equal blocks, in whole AMX tiles.
    const int block_rows = int(round_up(ceil_div(x.rows, ceil_div(x.rows, kRowBlock)), 16));
    const int panels = matrix.panels();
    machine.pool.run(int(ceil_div(x.rows, block_rows)) * panels, [&](int task, int) {
        int first_row = task / panels * block_rows;
        kernels.multiply(job, task % panels, first_row, std::min(block_rows, x.rows - first_row));
    });
    return out;
}

}  // namespace tercel
