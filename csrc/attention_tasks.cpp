#include "attention_tasks.h"

#include <algorithm>
#include <vector>

namespace tercel {
namespace {

constexpr size_t kWaveFloatsPerThread = 256 << 10;  // of partial results

// A task, with the segments that any of its queries sees.
struct SplitTask {
    AttentionTask task;
    int first_segment, segments;
    size_t stride;  // the floats of one segment's result
};

SplitTask split(const AttentionJob& job, AttentionTask task) {
    const int group = job.heads / job.kv_heads;
    const AttentionRow* first_row = job.rows + task.first_query / group;
    const AttentionRow* end_row = job.rows + (task.first_query + task.queries - 1) / group + 1;
    const auto [earliest, latest] = std::ranges::minmax_element(first_row, end_row, {}, &AttentionRow::position);
    const int first = std::max(0, earliest->position + 1 - job.window) / kSegment;
    return {task, first, latest->position / kSegment + 1 - first,
            size_t(task.queries) * (job.padded_dim + kPartialExtra)};
}

// Whole tasks will do if they divide evenly among the threads, or if the longest is a small part of a thread's share.
// Tasks are listed head by head, so an even division of the heads is one of the work.
bool needs_splitting(const Pool& pool, std::span<const SplitTask> tasks, int kv_heads) {
    int64_t total = 0;
    int longest = 0;
    for (const SplitTask& task : tasks) {
        total += task.segments;
        longest = std::max(longest, task.segments);
    }
    const int threads = pool.threads();
    const bool equal = total == longest * int64_t(tasks.size());
    if (longest < 2 || kv_heads % threads == 0 || (equal && pool.is_busy_with(tasks.size()))) return false;
    return total < int64_t(longest) * threads * Pool::kTasksPerThread;
}

// Computes each segment of these tasks by itself, and then merges them for each query by itself.
void run_wave(Machine& machine, const AttentionJob& job, std::span<const SplitTask> tasks, size_t floats) {
    struct Piece {
        const SplitTask* whole;
        int number;  // of the segment or the query, in its task
        float* partial;
    };
    const Buffer partials(sizeof(float) * floats);
    std::vector<Piece> segments, queries;
    float* next = partials.as<float>();
    for (const SplitTask& whole : tasks) {
        for (int query = 0; query < whole.task.queries; query++)
            queries.push_back({&whole, query, next + query * (job.padded_dim + kPartialExtra)});
        for (int segment = 0; segment < whole.segments; segment++, next += whole.stride)
            segments.push_back({&whole, segment, next});
    }
    machine.pool.run(int(segments.size()), [&](int index, int thread) {
        const auto [whole, segment, partial] = segments[index];
        machine.kernels.attend_segment(job, whole->task, whole->first_segment + segment, partial,
                                       machine.scratch.of(thread));
    });
    machine.pool.run(int(queries.size()), [&](int index, int thread) {
        const auto [whole, query, partial] = queries[index];
        const AttentionTask alone{whole->task.kv_head, whole->task.first_query + query, 1};
        machine.kernels.merge_segments(job, alone, {partial, whole->first_segment, whole->stride},
                                       machine.scratch.of(thread));
    });
}

}  // namespace

void run_attention(Machine& machine, const AttentionJob& job, std::span<const AttentionTask> tasks) {
    machine.scratch.reserve(kAttentionScratch);
    std::vector<SplitTask> splits;
    for (const AttentionTask& task : tasks) splits.push_back(split(job, task));
    if (!needs_splitting(machine.pool, splits, job.kv_heads)) {
        return machine.pool.run(int(tasks.size()), [&](int task, int thread) {
            machine.kernels.attend(job, tasks[task], machine.scratch.of(thread));
        });
    }

    // Waves bound the memory of the partial results: one ends with the task that passes the limit.
    const size_t wave_floats = kWaveFloatsPerThread * machine.pool.threads();
    for (auto first = splits.begin(); first != splits.end();) {
        size_t floats = 0;
        auto end = first;
        for (; end != splits.end() && floats < wave_floats; end++) floats += end->segments * end->stride;
        run_wave(machine, job, {first, end}, floats);
        first = end;
    }
}

}  // namespace tercel
