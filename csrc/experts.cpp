#include "experts.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "check.h"

namespace tercel {
namespace {

constexpr int kScalarCost = 4;  // of a step of routing, in floats that a vector loop would handle meanwhile

// The pairs in the order of their members, and where each member's pairs begin.
struct SortedPairs {
    std::vector<int32_t> order, starts;
};

SortedPairs sort_by_member(std::span<const int32_t> members, int count) {
    std::vector<int32_t> order(members.size());
    std::vector<int32_t> starts(count + 1);
    for (int32_t member : members) starts[bounded(member, 0, count, "member")]++;
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (int pair = int(members.size()); pair--;) order[--starts[members[pair]]] = pair;
    return {std::move(order), std::move(starts)};
}

enum class Mark : char { open, chosen, barred };

// Marks the `count` best of the open scores, of which there are enough. Unlike a sort, this survives a NaN.
void choose_best(const float* scores, std::span<Mark> marks, int count) {
    while (count--) {
        int best = -1;
        for (int i = 0; i < int(marks.size()); i++)
            if (marks[i] == Mark::open && (best < 0 || scores[i] > scores[best])) best = i;
        marks[best] = Mark::chosen;
    }
}

float sum_of_best_two(std::span<const float> scores) {
    float first = -INFINITY;
    float second = -INFINITY;
    for (float score : scores) {
        second = std::max(second, std::min(first, score));
        first = std::max(first, score);
    }
    return first + second;
}

}  // namespace

MatrixGroup::MatrixGroup(std::vector<Matrix> matrices) : members(std::move(matrices)) {
    require(!members.empty(), "a group needs at least one matrix");
    for (const Matrix& member : members) {
        const Weights& a = member.weights();
        const Weights& b = members[0].weights();
        require(a.inputs == b.inputs && a.width == b.width && a.gated == b.gated,
                "the matrices of a group must have one shape");
    }
}

Routes route(Machine& machine, const Tensor& logits, int64_t k, bool renormalise) {
    const int columns = logits.width;
    const int active = bounded(k, 1, columns + 1, "the number of choices");
    Routes routes{std::vector<int32_t>(size_t(logits.rows) * active), Tensor(logits.rows, active)};
    machine.scratch.reserve(columns);
    machine.for_rows(logits.rows, int64_t(kScalarCost) * columns * active, [&](int row, int thread) {
        const std::span marks(reinterpret_cast<Mark*>(machine.scratch.of(thread)), columns);
        const float* scores = logits.row(row);
        std::ranges::fill(marks, Mark::open);
        choose_best(scores, marks, active);
        const float peak = *std::max_element(scores, scores + columns);
        float total = 0;
        float* shares = routes.shares.row(row);
        for (int column = 0, place = 0; column < columns; column++) {
            const bool chosen = marks[column] == Mark::chosen;
            if (renormalise && !chosen) continue;
            const float weight = std::exp(scores[column] - peak);
            total += weight;
            if (!chosen) continue;
            routes.choices[size_t(row) * active + place] = column;
            shares[place++] = weight;
        }
        for (int place = 0; place < active; place++) shares[place] /= total;
    });
    return routes;
}

Routes route_sigmoid(Machine& machine, const Tensor& logits, int64_t k, bool renormalise,
                     const SigmoidRouting& routing) {
    const int columns = logits.width;
    const int groups = bounded(routing.groups, 1, columns + 1, "the number of groups");
    const int size = columns / groups;
    const int best_groups = bounded(routing.best_groups, 1, groups + 1, "the best groups");
    require(columns % groups == 0 && (size > 1 || best_groups == groups), "groups need equal sizes of 2 or more");
    require_equal(routing.bias.size(), columns, "the length of the bias");
    const int active = bounded(k, 1, best_groups * size + 1, "the number of choices");

    Routes routes{std::vector<int32_t>(size_t(logits.rows) * active), Tensor(logits.rows, active)};
    machine.scratch.reserve(3 * columns + 2 * groups);
    machine.for_rows(logits.rows, int64_t(kScalarCost) * columns * active, [&](int row, int thread) {
        float* scores = machine.scratch.of(thread);
        float* biased = scores + columns;
        float* group_scores = biased + columns;
        const std::span marks(reinterpret_cast<Mark*>(group_scores + groups), columns);
        const std::span group_marks(marks.data() + columns, groups);
        for (int column = 0; column < columns; column++) {
            scores[column] = 1 / (1 + std::exp(-logits.row(row)[column]));
            biased[column] = scores[column] + routing.bias[column];
        }
        for (int group = 0; group < groups; group++)
            group_scores[group] = sum_of_best_two(std::span(biased + group * size, size));
        std::ranges::fill(group_marks, Mark::open);
        choose_best(group_scores, group_marks, best_groups);
        for (int column = 0; column < columns; column++)
            marks[column] = group_marks[column / size] == Mark::chosen ? Mark::open : Mark::barred;
        choose_best(biased, marks, active);

        float total = 1e-20f;
        float* shares = routes.shares.row(row);
        for (int column = 0, place = 0; column < columns; column++) {
            if (marks[column] != Mark::chosen) continue;
            routes.choices[size_t(row) * active + place] = column;
            shares[place++] = scores[column];
            total += scores[column];
        }
        for (int place = 0; place < active; place++)
            shares[place] = shares[place] / (renormalise ? total : 1) * routing.scale;
    });
    return routes;
}

Tensor grouped_linear(Machine& machine, const Tensor& x, const MatrixGroup& group, std::span<const int32_t> members,
                      const int32_t* rows) {
    const Kernels& kernels = machine.kernels;
    const Weights& shape = group.members[0].weights();
    const int pairs = bounded(members.size(), 0, kSizeLimit, "the number of members");
    require_equal(x.width, shape.inputs, "the input's width");
    if (!rows) require_equal(pairs, x.rows, "the number of members");
    for (int pair = 0; rows && pair < pairs; pair++) bounded(rows[pair], 0, x.rows, "row");

    const SortedPairs sorted = sort_by_member(members, int(group.members.size()));
    const std::vector<int32_t>& order = sorted.order;
    Tensor out(pairs, shape.width);
    // A job is up to a block of the pairs that chose one matrix. The dense kernels run it, so a row has their bits.
    std::vector<LinearJob> jobs;
    std::vector<size_t> staged_at{0};
    std::vector<int> job_of;  // by place in `order`
    for (size_t member = 0; member < group.members.size(); member++) {
        const Weights& weights = group.members[member].weights();
        for (int at = sorted.starts[member], end = sorted.starts[member + 1]; at < end; at = int(job_of.size())) {
            const int count = int(ceil_div(end - at, ceil_div(end - at, kRowBlock)));
            job_of.insert(job_of.end(), count, int(jobs.size()));
            jobs.push_back({weights, {}, count, nullptr, out.row(0), nullptr, &order[at]});
            staged_at.push_back(staged_at.back() + round_up(kernels.staged_bytes(weights, count), 128));
        }
    }
    const Buffer staged(staged_at.back());
    for (size_t job = 0; job < jobs.size(); job++) jobs[job].staged = staged.as<std::byte>() + staged_at[job];
    machine.for_rows(pairs, x.width, [&](int place, int) {
        const LinearJob& job = jobs[job_of[place]];
        const int pair = order[place];
        kernels.stage_row(job, int(&order[place] - job.out_rows), x.row(rows ? rows[pair] : pair));
    });

    const Matrix& first = group.members[0];
    machine.pool.run(int(jobs.size()) * first.panels(), [&](int task, int) {
        const auto [job, panel] = first.task_at(task, int(jobs.size()));
        kernels.multiply(jobs[job], {panel, 0, jobs[job].rows});
    });
    return out;
}

Tensor mix(Machine& machine, const Tensor& results, const Tensor& shares, const Tensor& residual) {
    const int k = shares.width;
    const int width = residual.width;
    require_equal(shares.rows, residual.rows, "the shares' row count");
    require_equal(results.rows, int64_t(residual.rows) * k, "the results' row count");
    require_equal(results.width, width, "the results' width");
    Tensor out(residual.rows, width);
    machine.for_rows(out.rows, int64_t(k) * width / 2, [&](int row, int) {
        float* sums = out.row(row);
        std::fill_n(sums, width, 0.f);
        for (int place = 0; place < k; place++) {
            const float share = shares.row(row)[place];
            const float* result = results.row(row * k + place);
            for (int i = 0; i < width; i++) sums[i] += share * result[i];
        }
        const float* base = residual.row(row);
        for (int i = 0; i < width; i++) sums[i] += base[i];
    });
    return out;
}

}  // namespace tercel
