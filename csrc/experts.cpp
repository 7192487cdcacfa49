#include "experts.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "check.h"

namespace tercel {
namespace {

constexpr int64_t kSharedFloats = 16384;  // less than this is quicker on one thread

// Up to a block of the pairs that chose one matrix. The dense kernels compute it, so a row has the bits of `linear`.
struct Bundle {
    LinearJob job;
    const int* pairs;
    size_t staged_at;
};

// Returns the pairs in the order of their members, and where each member's pairs begin.
std::pair<std::vector<int>, std::vector<int>> sort_by_member(std::span<const int32_t> members, int count) {
    std::vector<int> order(members.size());
    std::vector<int> starts(count + 1);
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

Routes route(const Tensor& logits, int64_t k, bool renormalise) {
    const int columns = logits.width;
    const int active = bounded(k, 1, columns + 1, "the number of choices");
    Routes routes{{}, Tensor(logits.rows, active)};
    std::vector<Mark> marks(columns);
    for (int row = 0; row < logits.rows; row++) {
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
            shares[place++] = weight;
            routes.choices.push_back(column);
        }
        for (int place = 0; place < active; place++) shares[place] /= total;
    }
    return routes;
}

Routes route_sigmoid(const Tensor& logits, int64_t k, bool renormalise, const SigmoidRouting& routing) {
    const int columns = logits.width;
    const int groups = bounded(routing.groups, 1, columns + 1, "the number of groups");
    const int size = columns / groups;
    const int best_groups = bounded(routing.best_groups, 1, groups + 1, "the best groups");
    require(columns % groups == 0 && (size > 1 || best_groups == groups), "groups need equal sizes of 2 or more");
    require_equal(routing.bias.size(), columns, "the length of the bias");
    const int active = bounded(k, 1, best_groups * size + 1, "the number of choices");

    Routes routes{{}, Tensor(logits.rows, active)};
    std::vector<float> scores(columns);
    std::vector<float> biased(columns);
    std::vector<float> group_scores(groups);
    std::vector<Mark> marks(columns);
    std::vector<Mark> group_marks(groups);
    for (int row = 0; row < logits.rows; row++) {
        for (int column = 0; column < columns; column++) {
            scores[column] = 1 / (1 + std::exp(-logits.row(row)[column]));
            biased[column] = scores[column] + routing.bias[column];
        }
        for (int group = 0; group < groups; group++)
            group_scores[group] = sum_of_best_two(std::span(biased).subspan(group * size, size));
        std::ranges::fill(group_marks, Mark::open);
        choose_best(group_scores.data(), group_marks, best_groups);
        for (int column = 0; column < columns; column++)
            marks[column] = group_marks[column / size] == Mark::chosen ? Mark::open : Mark::barred;
        choose_best(biased.data(), marks, active);

        float total = 1e-20f;
        float* shares = routes.shares.row(row);
        for (int column = 0, place = 0; column < columns; column++) {
            if (marks[column] != Mark::chosen) continue;
            shares[place++] = scores[column];
            total += scores[column];
            routes.choices.push_back(column);
        }
        for (int place = 0; place < active; place++)
            shares[place] = shares[place] / (renormalise ? total : 1) * routing.scale;
    }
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

    const auto [order, starts] = sort_by_member(members, int(group.members.size()));
    std::vector<Bundle> bundles;
    size_t staged_bytes = 0;
    int most_rows = 0;
    for (size_t member = 0; member < group.members.size(); member++) {
        for (int at = starts[member], end = starts[member + 1]; at < end;) {
            Bundle& bundle = bundles.emplace_back(Bundle{{}, &order[at], staged_bytes});
            bundle.job.weights = group.members[member].weights();
            bundle.job.rows = int(ceil_div(end - at, ceil_div(end - at, kRowBlock)));
            staged_bytes += round_up(kernels.staged_bytes(bundle.job.weights, bundle.job.rows), 128);
            most_rows = std::max(most_rows, bundle.job.rows);
            at += bundle.job.rows;
        }
    }
    const Buffer staged(staged_bytes);
    for (Bundle& bundle : bundles) bundle.job.staged = staged.as<std::byte>() + bundle.staged_at;

    // The kernels read and write consecutive rows, so each thread passes them through a scratch block of its own.
    const size_t scratch_floats = round_up(int64_t(most_rows) * std::max(shape.inputs, shape.width), 32);
    const Buffer scratch(sizeof(float) * scratch_floats * machine.pool.threads());
    auto stage = [&](int index, int thread) {
        LinearJob job = bundles[index].job;
        float* block = scratch.as<float>() + scratch_floats * thread;
        job.x = block;
        for (int row = 0; row < job.rows; row++) {
            const int pair = bundles[index].pairs[row];
            std::copy_n(x.row(rows ? rows[pair] : pair), x.width, block + size_t(row) * x.width);
            kernels.stage_row(job, row);
        }
    };
    machine.pool.run(int(bundles.size()), stage, int64_t(pairs) * x.width >= kSharedFloats);

    Tensor out(pairs, shape.width);
    const int panels = group.members[0].panels();
    const int columns = shape.gated ? kPanel / 2 : kPanel;
    machine.pool.run(int(bundles.size()) * panels, [&](int task, int thread) {
        const Bundle& bundle = bundles[task / panels];
        const int panel = task % panels;
        const int first = panel * columns;
        const int count = std::min(columns, out.width - first);
        LinearJob job = bundle.job;
        job.out = job.rows == 1 ? out.row(bundle.pairs[0]) : scratch.as<float>() + scratch_floats * thread;
        kernels.multiply(job, panel, 0, job.rows);
        for (int row = 0; job.rows > 1 && row < job.rows; row++)
            std::copy_n(job.out + size_t(row) * out.width + first, count, out.row(bundle.pairs[row]) + first);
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
    auto mix_row = [&](int row, int) {
        float* sums = out.row(row);
        std::fill_n(sums, width, 0.f);
        for (int place = 0; place < k; place++) {
            const float share = shares.row(row)[place];
            const float* result = results.row(row * k + place);
            for (int i = 0; i < width; i++) sums[i] += share * result[i];
        }
        const float* base = residual.row(row);
        for (int i = 0; i < width; i++) sums[i] += base[i];
    };
    machine.pool.run(out.rows, mix_row, int64_t(results.rows) * width >= kSharedFloats);
    return out;
}

}  // namespace tercel
