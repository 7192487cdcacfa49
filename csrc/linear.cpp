#include "linear.h"

#include <algorithm>
#include <utility>

#include "check.h"

namespace tercel {
namespace {

constexpr int kRowUnit = 16;         // an AMX tile
constexpr int kLeastBlockRows = 32;  // with fewer, a task would spend much of its time on reading weights

// About equal blocks: the largest that give the threads enough tasks.
int rows_in_a_block(const Pool& pool, int rows, int panels) {
    for (int blocks = int(ceil_div(rows, kRowBlock));; blocks++) {
        const int size = int(round_up(ceil_div(rows, blocks), kRowUnit));
        if (size <= kLeastBlockRows || pool.is_busy_with(ceil_div(rows, size) * panels)) return size;
    }
}

// Lets waiting threads prefetch the matrix that followed this one last time.
void expect_successor(Machine& machine, const Matrix& matrix) {
    const std::span<const Shard> shards = matrix.shards();
    machine.successors[std::exchange(machine.last_matrix, shards[0].steps)].assign(shards.begin(), shards.end());
    const std::vector<Shard>& next = machine.successors[shards[0].steps];
    for (size_t team = 0; team < std::min(next.size(), machine.pool.teams().size()); team++)
        machine.pool.expect(int(team), {next[team].steps, next[team].stream_bytes}, machine.kernels.streams);
}

void multiply(Machine& machine, const Matrix& matrix, const LinearJob& job) {
    const Kernels& kernels = machine.kernels;
    const int block_rows = rows_in_a_block(machine.pool, job.rows, matrix.panels());
    const int blocks = int(ceil_div(job.rows, block_rows));
    const int tasks = blocks * matrix.panels();
    auto task_at = [&](int index) {
        const auto [block, panel] = matrix.task_at(index, blocks);
        return ProductTask{panel, block * block_rows, std::min(block_rows, job.rows - block * block_rows)};
    };
    const int segments = int(ceil_div(job.weights.inputs, kInputSegment));
    if (segments == 1 || machine.pool.is_busy_with(tasks))
        return machine.pool.run(tasks, [&](int index, int) { kernels.multiply(job, task_at(index)); });

    // Too few tasks are split by segment. Whoever sums a task's last segment merges them, which saves a second job.
    const size_t stride = std::min(block_rows, job.rows) * kPanel;
    const Buffer partials(sizeof(float) * stride * segments * tasks);
    std::vector<std::atomic<int>> summed(tasks);
    machine.pool.run(tasks * segments, [&](int part, int) {
        const int index = part / segments;
        ProductTask task = task_at(index);
        task.segment = part % segments;
        task.partial = partials.as<float>() + part * stride;
        kernels.multiply(job, task);
        if (summed[index].fetch_add(1, std::memory_order_acq_rel) < segments - 1) return;
        task.partial -= task.segment * stride;
        kernels.merge_products(job, task, segments, stride);
    });
}

}  // namespace

Tensor linear(Machine& machine, const Tensor& x, const Matrix& matrix, const Norm* norm, const Tensor* residual) {
    const Weights& weights = matrix.weights();
    require_equal(x.width, weights.inputs, "the input's width");
    if (residual) {
        require_equal(residual->rows, x.rows, "the residual's row count");
        require_equal(residual->width, weights.width, "the residual's width");
    }
    const NormView view = view_of(norm, x.width);
    Tensor out(x.rows, weights.width);
    if (x.rows == 0) return out;

    const Buffer staged(machine.kernels.staged_bytes(weights, x.rows));
    const float* base = residual ? residual->row(0) : nullptr;
    const LinearJob job{weights, view, x.rows, base, out.row(0), staged.as<std::byte>()};
    machine.for_rows(x.rows, x.width, [&](int row, int) { machine.kernels.stage_row(job, row, x.row(row)); });
    expect_successor(machine, matrix);
    multiply(machine, matrix, job);
    return out;
}

}  // namespace tercel
