#include "sampling.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "check.h"

namespace tercel {
namespace {

// Returns the temperature, bounded so that temperature * noise stays finite.
float checked_temperature(float temperature) {
    require(temperature >= 0, "the temperature must not be negative");
    return std::min(temperature, 1e30f);
}

float inverse(float temperature) { return std::min(1 / temperature, FLT_MAX); }

int checked_size(size_t size) { return bounded(size, 1, kSizeLimit, "the number of logits"); }

// Writes the columns of the k largest values to `best`, which has room for 2k. Ties go to the lowest id.
void select(const Kernels& kernels, const float* x, int n, const int32_t* ids, int k, int* best) {
    if (k == 0) return;
    auto before = [&](int a, int b) {
        if (x[a] != x[b]) return x[a] > x[b];
        return ids ? ids[a] < ids[b] : a < b;
    };
    int count = 0;
    float threshold = -INFINITY;
    for (int i = 0; (i = kernels.find_at_least(x, i, n, threshold)) < n; i++) {
        best[count++] = i;
        if (count < 2 * k) continue;
        std::nth_element(best, best + k - 1, best + count, before);
        count = k;
        // A later equal cannot win, unless ids are out of order.
        threshold = ids && x[best[k - 1]] > -INFINITY ? x[best[k - 1]] : std::nextafter(x[best[k - 1]], INFINITY);
    }
    std::sort(best, best + count, before);
}

// Every filter keeps a prefix of the ranking. So take the noisy winner; if it fails a filter, so does everything ranked
// after it, and the next try looks only before it. Nothing is sorted, and one or two tries are usual.
int sample_row(const Kernels& kernels, const float* logits, int n, const Draw& draw, float* scores) {
    const Filters& filters = draw.filters;
    const float temperature = checked_temperature(draw.temperature);
    const float peak = kernels.maximum(logits, n);
    if (!std::isfinite(peak)) return -1;
    const int first = kernels.find_at_least(logits, 0, n, peak);
    if (temperature == 0 || filters.top_k == 1) return first;

    kernels.add_noise(logits, nullptr, n, temperature, draw.key, scores);
    const float scale = inverse(temperature);
    const bool ranked = filters.top_k > 0 || filters.top_p < 1;
    for (float total = 0;;) {
        int token = kernels.find_at_least(scores, 0, n, kernels.maximum(scores, n));
        if (token == first) return token;
        bool passes = std::exp((logits[token] - peak) * scale) >= filters.min_p;
        if (passes && ranked) {
            Standing standing = kernels.standing(logits, n, token, peak, scale);
            passes = filters.top_k <= 0 || standing.count < filters.top_k;
            if (passes && filters.top_p < 1) {
                if (total == 0) total = kernels.exp_sum(logits, n, peak, scale);
                passes = standing.mass < filters.top_p * total;
            }
        }
        if (passes) return token;
        kernels.keep_before(logits, n, token, scores);
    }
}

}  // namespace

std::vector<int> sample(Machine& machine, std::span<const float> logits, int64_t columns, std::span<const Draw> draws) {
    const int n = checked_size(columns);
    for (const Draw& draw : draws) {
        bounded(draw.row, 0, logits.size() / n, "row");
        checked_temperature(draw.temperature);
    }
    std::vector<int> tokens(draws.size());
    machine.scratch.reserve(n);
    machine.for_rows(int(draws.size()), n, [&](int index, int thread) {
        const Draw& draw = draws[index];
        tokens[index] = sample_row(machine.kernels, &logits[draw.row * n], n, draw, machine.scratch.of(thread));
    });
    return tokens;
}

std::pair<double, std::vector<int>> top_logprobs(const Kernels& kernels, std::span<const float> row, float temperature,
                                                 int64_t k) {
    const int n = checked_size(row.size());
    const int count = bounded(std::min<int64_t>(k, n), 0, n + 1, "k");
    require(temperature > 0, "logprobs need a positive temperature");
    const float peak = kernels.maximum(row.data(), n);
    if (!std::isfinite(peak)) return {NAN, {}};
    std::vector<int> best(2 * count);
    select(kernels, row.data(), n, nullptr, count, best.data());
    best.resize(count);
    const float total = kernels.exp_sum(row.data(), n, peak, inverse(checked_temperature(temperature)));
    return {double(peak) / temperature + std::log(double(total)), std::move(best)};
}

Drafts rank_drafts(Machine& machine, const DraftQuery& query) {
    const Kernels& kernels = machine.kernels;
    const int rows = int(query.keys.size());
    const int n = checked_size(query.columns);
    const int k = bounded(std::min<int64_t>(query.k, n), 0, n + 1, "k");
    require_equal(query.temperatures.size(), rows, "the number of temperatures");
    require(query.sharpness > 0 && std::isfinite(query.sharpness), "the sharpness must be positive");
    for (float temperature : query.temperatures) checked_temperature(temperature);

    Drafts drafts{std::vector(rows, std::vector<int>(2 * k)), std::vector(rows, std::vector<float>(k))};
    machine.scratch.reserve(n);
    machine.pool.run(rows, [&](int row, int thread) {
        const float* scores = query.logits + size_t(row) * n;
        if (float temperature = checked_temperature(query.temperatures[row]); temperature > 0) {
            float* noisy = machine.scratch.of(thread);
            kernels.add_noise(scores, query.token_ids, n, temperature, query.keys[row], noisy);
            scores = noisy;
        }
        std::vector<int>& tokens = drafts.first[row];
        std::vector<float>& probabilities = drafts.second[row];
        const float peak = kernels.maximum(scores, n);
        if (!std::isfinite(peak)) {
            tokens.clear();
            probabilities.clear();
            return;
        }
        select(kernels, scores, n, query.token_ids, k, tokens.data());
        tokens.resize(k);
        const float total = kernels.exp_sum(scores, n, peak, query.sharpness);
        for (int i = 0; i < k; i++) {
            probabilities[i] = std::exp((scores[tokens[i]] - peak) * query.sharpness) / total;
            if (query.token_ids) tokens[i] = query.token_ids[tokens[i]];
        }
    });
    return drafts;
}

}  // namespace tercel
