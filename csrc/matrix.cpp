#include "matrix.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

#include "check.h"

namespace tercel {
namespace {

constexpr int64_t kSharedFloats = 8192;  // less than this is quicker on one thread

bool is_integer(Format format) { return format == Format::int8 || format == Format::int4; }

int64_t panel_count(int64_t outputs, bool gated) {
    return gated ? ceil_div(outputs / 2, kPanel / 2) : ceil_div(outputs, kPanel);
}

constexpr size_t kSampledRows = 2048;

// The mean, per input, of what add(row, weights, sums) adds over a sample of the rows.
std::vector<float> column_means(Machine& machine, const std::vector<SourceRow>& rows, const Weights& weights,
                                void (*add)(SourceRow, const Weights&, float*)) {
    constexpr size_t kShares = 8;  // a fixed split, so that threads do not change the sums
    const size_t padded = weights.groups * kGroup;
    const size_t stride = ceil_div(rows.size(), kSampledRows);
    std::vector<float> sums(kShares * padded);
    machine.pool.run(kShares, [&](int share, int) {
        for (size_t row = share * stride; row < rows.size(); row += kShares * stride)
            add(rows[row], weights, &sums[share * padded]);
    });
    for (size_t i = padded; i < sums.size(); i++) sums[i % padded] += sums[i];
    sums.resize(padded);
    for (float& sum : sums) sum /= float(ceil_div(rows.size(), stride));
    return sums;
}

// Sets the centre and the balance, which spend the bits better with no calibration data. The centre is what the rows
// have in common, as in an embedding, and is kept exactly. The balance divides a column by
// sqrt(its spread / its input's size), which makes the error least. Without gains, that size is taken to be 1 / spread,
// because trained models pair small columns with large activations.
void centre_and_balance(Machine& machine, const std::vector<SourceRow>& rows, const Weights& weights,
                        std::span<const float> gains) {
    std::vector<float> centre(weights.groups * kGroup);
    if (rows.size() >= kSampledRows) centre = column_means(machine, rows, weights, machine.kernels.add_to_columns);
    std::ranges::transform(centre, weights.centre, [](float mean) { return std::isfinite(mean) ? mean : 0; });

    const std::vector<float> energy = column_means(machine, rows, weights, machine.kernels.add_column_energy);
    const double mean = std::accumulate(energy.begin(), energy.end(), 0.0) / weights.inputs;
    for (size_t i = 0; i < energy.size(); i++) {
        const double spread = std::sqrt(energy[i] / mean);
        const double balance = i < gains.size() ? std::sqrt(spread / gains[i]) : spread;
        weights.balance[i] = std::isnan(balance) ? 1 : float(std::clamp(balance, 1 / 16., 16.));
    }
}

}  // namespace

NormView view_of(const Norm* norm, int width) {
    if (!norm) return {};
    require_equal(norm->weight.size(), width, "the norm's width");
    return {norm->weight.data(), norm->eps};
}

size_t Matrix::packed_size(int64_t outputs, int64_t inputs, Format format, bool gated) {
    bounded(outputs, 1, kSizeLimit, "the output count");
    bounded(inputs, 1, kSizeLimit, "the input count");
    require(!gated || outputs % 2 == 0, "a gated matrix needs two equal parts");
    const size_t panels = panel_count(outputs, gated);
    const size_t scaling = is_integer(format) ? panels * kScaleBytes + 2 * kGroup * sizeof(float) : 0;
    return ceil_div(inputs, kGroup) * (panels * kGroupBytes[int(format)] + scaling);
}

Matrix::Matrix(Machine& machine, int64_t outputs, int64_t inputs, Format format, std::span<const float> bias,
               bool gated)
    : size_(packed_size(outputs, inputs, format, gated)), panels_(int(panel_count(outputs, gated))),
      memory_(machine.arena.allocate(size_)) {
    const int groups = int(ceil_div(inputs, kGroup));
    const size_t panel_bytes = size_t(panels_) * groups * kGroupBytes[int(format)];
    weights_ = {format, int(inputs), groups, int(gated ? outputs / 2 : outputs), gated, memory_.get()};
    weights_.stream_bytes = panel_bytes / machine.kernels.streams;
    if (is_integer(format)) {
        weights_.scales = weights_.panels + panel_bytes;
        weights_.balance = reinterpret_cast<float*>(memory_.get() + size_) - groups * kGroup;
        weights_.centre = weights_.balance - groups * kGroup;
    }
    if (bias.empty()) return;
    require_equal(bias.size(), outputs, "the length of the bias");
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

Matrix pack(Machine& machine, std::span<const Part> parts, Format format, std::span<const float> bias, bool gated,
            std::span<const float> gains) {
    require(!parts.empty(), "a matrix needs at least one part");
    require(!gated || (parts.size() == 2 && parts[0].outputs == parts[1].outputs),
            "a gated matrix needs two equal parts");
    std::vector<SourceRow> rows;
    for (const Part& part : parts) {
        require_equal(part.inputs, parts[0].inputs, "a part's input count");
        bounded(part.outputs, 0, kSizeLimit, "the output count");
        size_t row_bytes = part.inputs * (part.format == Format::f32 ? 4 : 2);
        for (int64_t row = 0; row < part.outputs; row++)
            rows.push_back({static_cast<const std::byte*>(part.data) + row * row_bytes, part.format});
    }
    Matrix matrix(machine, rows.size(), parts[0].inputs, format, bias, gated);
    if (!gains.empty()) require_equal(gains.size(), parts[0].inputs, "the number of gains");
    if (is_integer(format)) centre_and_balance(machine, rows, matrix.weights(), gains);
    machine.pool.run(matrix.panels(), [&](int panel, int) {
        SourceRow sources[kPanel] = {};
        for (int column = 0; column < kPanel; column++)
            if (int output = matrix.output_at(panel * kPanel + column); output >= 0) sources[column] = rows[output];
        machine.kernels.pack_panel(matrix.weights(), panel, sources);
    });
    return matrix;
}

void fill(Machine& machine, Matrix& matrix, std::span<const std::byte> packed) {
    constexpr size_t kChunk = 256 << 10;
    require_equal(packed.size(), matrix.packed().size(), "the size of the packed matrix");
    machine.pool.run(int(ceil_div(packed.size(), kChunk)), [&](int chunk, int) {
        size_t at = chunk * kChunk;
        std::memcpy(&matrix.packed()[at], &packed[at], std::min(kChunk, packed.size() - at));
    });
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

    const int block_rows = int(ceil_div(x.rows, ceil_div(x.rows, kRowBlock)));
    const int panels = matrix.panels();
    machine.pool.run(int(ceil_div(x.rows, block_rows)) * panels, [&](int task, int) {
        int first_row = task / panels * block_rows;
        kernels.multiply(job, task % panels, first_row, std::min(block_rows, x.rows - first_row));
    });
    return out;
}

}  // namespace tercel
