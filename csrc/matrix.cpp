#include "matrix.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "check.h"

namespace tercel {
namespace {

int64_t panel_count(int64_t outputs, bool gated) {
    return gated ? ceil_div(outputs / 2, kPanel / 2) : ceil_div(outputs, kPanel);
}

int block_inputs(const Encoding& encoding) {
    return encoding.format == Format::integer ? kLayouts[encoding.layout].block : kBlock;
}

// From one stream's start to the next. Long streams that lay whole pages apart would compete for the same cache sets.
// For short ones, a gap is not worth its memory.
size_t stream_stride(size_t step_bytes, int streams) {
    constexpr size_t kPage = 4096;
    const size_t length = step_bytes / streams;
    const bool collide = streams > 1 && length >= 64 * kPage && length % kPage == 0;
    return collide ? length + kPage / streams : length;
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
    const size_t all_blocks = panel_count(shape.outputs, shape.gated) * blocks;
    const int streams = machine.kernels.streams;
    size_t size = streams * stream_stride(all_blocks * bytes.steps, streams) + all_blocks * bytes.side;
    if (encoding.rotated) size += 2 * blocks * kBlock * sizeof(float);
    if (has_table(encoding)) size += kTableBytes;
    return shape.ordered ? size + shape.inputs * sizeof(int32_t) : size;
}

Matrix::Matrix(Machine& machine, const MatrixShape& shape, const Encoding& encoding, std::span<const float> bias)
    : size_(packed_size(machine, shape, encoding)), panels_(int(panel_count(shape.outputs, shape.gated))),
      storage_(std::make_shared<Storage>()) {
    const int blocks = int(ceil_div(shape.inputs, block_inputs(encoding)));
    const int width = int(shape.gated ? shape.outputs / 2 : shape.outputs);
    const BlockBytes bytes = machine.kernels.block_bytes(encoding);
    step_bytes_ = size_t(blocks) * bytes.steps;
    side_bytes_ = size_t(blocks) * bytes.side;
    const int streams = machine.kernels.streams;
    const size_t extra_bytes = size_ - streams * stream_stride(panels_ * step_bytes_, streams) - panels_ * side_bytes_;
    std::byte* next = nullptr;
    auto take = [&](size_t size) { return std::exchange(next, next + size); };
    const Pool& pool = machine.pool;
    for (size_t team = 0; team < pool.teams().size(); team++) {
        const int first = pool.share_start(panels_, pool.teams()[team].first);
        const int end = pool.share_start(panels_, pool.teams()[team].end);
        const size_t stride = stream_stride((end - first) * step_bytes_, streams);
        const size_t steps = streams * stride;
        const size_t sides = (end - first) * side_bytes_;
        const size_t extras = team + 1 == pool.teams().size() ? extra_bytes : 0;
        next = storage_->memory.emplace_back(machine.arenas[team].allocate(steps + sides + extras)).get();
        storage_->shards.push_back({first, end, take(steps), take(sides), stride});
    }
    extras_ = {next, extra_bytes};
    weights_ = {encoding, int(shape.inputs), blocks, width, shape.gated, storage_->shards.data(), bytes.side};
    if (encoding.rotated) {
        weights_.centre = reinterpret_cast<float*>(take(blocks * kBlock * sizeof(float)));
        weights_.balance = reinterpret_cast<float*>(take(blocks * kBlock * sizeof(float)));
    }
    if (has_table(encoding)) weights_.table = reinterpret_cast<uint8_t*>(take(kTableBytes));
    if (shape.ordered) weights_.order = reinterpret_cast<int32_t*>(next);
    if (bias.empty()) return;
    require_equal(bias.size(), shape.outputs, "the length of the bias");
    storage_->memory.push_back(machine.arenas[0].allocate(sizeof(float) * panels_ * kPanel));
    float* arranged = reinterpret_cast<float*>(storage_->memory.back().get());
    for (int column = 0; column < panels_ * kPanel; column++)
        arranged[column] = output_at(column) < 0 ? 0 : bias[output_at(column)];
    weights_.bias = arranged;
}

// Calls copy(memory, offset in the packed form, bytes). A panel goes to the thread that will multiply by it.
template <class Copy>
void Matrix::for_each_piece(Machine& machine, Copy copy) const {
    const int streams = machine.kernels.streams;
    const size_t length = step_bytes_ / streams;
    const size_t stride = stream_stride(panels_ * step_bytes_, streams);
    machine.pool.run(panels_, [&](int panel, int) {
        const Shard& shard = *std::ranges::upper_bound(storage_->shards, panel, {}, &Shard::end_panel);
        const size_t own = panel - shard.first_panel;
        for (size_t stream = 0; stream < size_t(streams); stream++)
            copy(shard.steps + stream * shard.stream_bytes + own * length, stream * stride + panel * length, length);
        copy(shard.sides + own * side_bytes_, streams * stride + panel * side_bytes_, side_bytes_);
    });
    copy(extras_.data(), size_ - extras_.size(), extras_.size());
}

void Matrix::export_packed(Machine& machine, std::byte* packed) const {
    for_each_piece(machine, [&](std::byte* memory, size_t at, size_t size) { std::memcpy(packed + at, memory, size); });
}

void Matrix::import_packed(Machine& machine, const std::byte* packed) {
    for_each_piece(machine, [&](std::byte* memory, size_t at, size_t size) { std::memcpy(memory, packed + at, size); });
}

std::pair<int, int> Matrix::task_at(int index, int groups) const {
    const Shard& shard = *std::ranges::upper_bound(storage_->shards, index / groups, {}, &Shard::end_panel);
    const int panels = shard.end_panel - shard.first_panel;
    const int own = index - shard.first_panel * groups;
    return {own / panels, shard.first_panel + own % panels};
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
    machine.for_rows(x.rows, x.width,
                     [&](int row, int) { machine.kernels.normalise(x.row(row), x.width, view, out.row(row)); });
    return out;
}

}  // namespace tercel
