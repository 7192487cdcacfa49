#include "packing.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "check.h"

namespace tercel {
namespace {

constexpr size_t kSampledRows = 2048;

// The mean, per input, of what add(row, weights, sums) adds over a sample of the rows.
std::vector<float> column_means(Machine& machine, const std::vector<SourceRow>& rows, const Weights& weights,
                                void (*add)(SourceRow, const Weights&, float*)) {
    constexpr size_t kShares = 8;  // a fixed split, so that threads do not change the sums
    const size_t padded = weights.blocks * kBlock;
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
    std::vector<float> centre(weights.blocks * kBlock);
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

template <class Part>
void check_parts(std::span<const Part> parts, bool gated) {
    require(!parts.empty(), "a matrix needs at least one part");
    require(!gated || (parts.size() == 2 && parts[0].outputs == parts[1].outputs),
            "a gated matrix needs two equal parts");
    for (const Part& part : parts) {
        require_equal(part.inputs, parts[0].inputs, "a part's input count");
        bounded(part.outputs, 0, kSizeLimit, "the output count");
    }
}

template <class Row>
void pack_panels(Machine& machine, const Matrix& matrix, const std::vector<Row>& rows,
                 void (*pack_panel)(const Weights&, int, const Row*)) {
    machine.pool.run(matrix.panels(), [&](int panel, int) {
        Row sources[kPanel] = {};
        for (int column = 0; column < kPanel; column++)
            if (int output = matrix.output_at(panel * kPanel + column); output >= 0) sources[column] = rows[output];
        pack_panel(matrix.weights(), panel, sources);
    });
}

// Points one field of each row into an array, which has `row_bytes` for each.
template <class Value>
void share_out(std::span<const uint8_t> array, int64_t row_bytes, std::span<CodedRow> rows,
               const Value* CodedRow::* field, const char* what) {
    require_equal(array.size(), rows.size() * row_bytes, what);
    for (size_t row = 0; row_bytes && row < rows.size(); row++)
        rows[row].*field = reinterpret_cast<const Value*>(&array[row * row_bytes]);
}

void check_order(const Weights& weights) {
    std::vector<bool> seen(weights.inputs);
    for (int column = 0; weights.order && column < weights.inputs; column++) {
        const int input = bounded(weights.order[column], 0, weights.inputs, "a column's input");
        require(!seen[input], "two columns have the same input");
        seen[input] = true;
    }
}

}  // namespace

Encoding own_encoding(int bits) {
    return {.format = Format::integer, .layout = find_layout({bits, kBlock}), .rotated = true};
}

Matrix pack(Machine& machine, std::span<const Part> parts, const Encoding& encoding, std::span<const float> bias,
            bool gated, std::span<const float> gains) {
    check_parts(parts, gated);
    require(encoding.format != Format::integer || encoding.rotated, "floats cannot be packed in a file's coding");
    std::vector<SourceRow> rows;
    for (const Part& part : parts) {
        size_t row_bytes = part.inputs * (part.format == Format::f32 ? 4 : 2);
        for (int64_t row = 0; row < part.outputs; row++)
            rows.push_back({static_cast<const std::byte*>(part.data) + row * row_bytes, part.format});
    }
    Matrix matrix(machine, {int64_t(rows.size()), parts[0].inputs, gated}, encoding, bias);
    if (!gains.empty()) require_equal(gains.size(), parts[0].inputs, "the number of gains");
    if (encoding.rotated) centre_and_balance(machine, rows, matrix.weights(), gains);
    pack_panels(machine, matrix, rows, machine.kernels.pack_panel);
    return matrix;
}

Matrix pack_codes(Machine& machine, std::span<const CodedPart> parts, const Encoding& encoding,
                  std::span<const int8_t> levels, std::span<const int32_t> order, std::span<const float> bias,
                  bool gated) {
    check_parts(parts, gated);
    require(encoding.format == Format::integer && !encoding.rotated, "codes need a coding");
    const Layout& layout = kLayouts[encoding.layout];
    const int64_t inputs = parts[0].inputs;
    const int64_t scale_bytes = ceil_div(inputs, layout.block) * (encoding.scale_format == Format::f32 ? 4 : 2);
    const int64_t groups = layout.group ? round_up(inputs, layout.block) / layout.group : 0;
    std::vector<CodedRow> rows;
    for (const CodedPart& part : parts) {
        rows.resize(rows.size() + part.outputs);
        const std::span<CodedRow> added = std::span(rows).last(part.outputs);
        share_out(part.codes, inputs, added, &CodedRow::codes, "the number of codes");
        share_out(part.scales, scale_bytes, added, &CodedRow::scales, "the size of the scales");
        share_out(part.offsets, encoding.offsets == Offsets::none ? 0 : scale_bytes, added, &CodedRow::offsets,
                  "the size of the offsets");
        share_out(part.multipliers, groups, added, &CodedRow::multipliers, "the number of multipliers");
        share_out(part.minimum_multipliers, layout.minimums ? groups : 0, added, &CodedRow::minimum_multipliers,
                  "the number of minimum multipliers");
        if (layout.minimums && !part.multipliers.empty())
            require(std::ranges::max(part.multipliers) < 64, "beside minimums, multipliers must be from 0 to 63");
    }

    Matrix matrix(machine, {int64_t(rows.size()), inputs, gated, !order.empty()}, encoding, bias);
    const Weights& weights = matrix.weights();
    require_equal(levels.size(), layout.table ? 16 : 0, "the number of levels");
    for (int i = 0; layout.table && i < kTableBytes; i++) weights.table[i] = uint8_t(levels[i % 16] + 128);
    if (!order.empty()) require_equal(order.size(), inputs, "the length of the order");
    std::ranges::copy(order, weights.order);
    check_order(weights);
    pack_panels(machine, matrix, rows, machine.kernels.pack_codes);
    return matrix;
}

Matrix restore(Machine& machine, std::span<const std::byte> packed, MatrixShape shape, const Encoding& encoding,
               std::span<const float> bias) {
    const bool coded = encoding.format == Format::integer && !encoding.rotated;
    shape.ordered = coded && packed.size() > Matrix::packed_size(machine, shape, encoding);
    Matrix matrix(machine, shape, encoding, bias);
    require_equal(packed.size(), matrix.packed_size(), "the size of the packed matrix");
    matrix.import_packed(machine, packed.data());
    check_order(matrix.weights());
    return matrix;
}

}  // namespace tercel
