#include "delta_net.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "check.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace tercel {
namespace {

constexpr int kRowChunk = 32;                  // rows in one task, before and after the recurrence
constexpr int64_t kSharedStateFloats = 32768;  // less than this is quicker on one thread

// While it lives, this thread takes denormals for zero. A decaying state is full of them, and some CPUs take a hundred
// times as long over each. Every move is made under it, so the bits do not depend on the thread's own mode.
class FlushDenormals {
public:
    FlushDenormals() : saved_(mode()) { set_mode(saved_ | kFlush); }
    ~FlushDenormals() { set_mode(saved_); }

private:
#if defined(__x86_64__)
    static constexpr uint64_t kFlush = 0x8040;  // results and operands
    static uint64_t mode() { return _mm_getcsr(); }
    static void set_mode(uint64_t mode) { _mm_setcsr(unsigned(mode)); }
#elif defined(__aarch64__)
    static constexpr uint64_t kFlush = 1 << 24;
    static uint64_t mode() {
        uint64_t mode;
        asm volatile("mrs %0, fpcr" : "=r"(mode));
        return mode;
    }
    static void set_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
    static constexpr uint64_t kFlush = 0;
    static uint64_t mode() { return 0; }
    static void set_mode(uint64_t) {}
#endif

    const uint64_t saved_;
};

// The recurrence in consecutive layers. Its tasks go by layer, key head, walk, value head and block of columns.
class Recurrence {
public:
    Recurrence(Machine& machine, const Walks& walks, const DeltaJob& job, int first_layer, int layers)
        : kernels_(machine.kernels), walks_(walks), store_(*walks.store), job_(job), first_layer_(first_layer),
          blocks_(job.shape.padded_value / kStateBlock), walk_tasks_(job.shape.group * blocks_),
          scratch_(machine.scratch), scratch_floats(size_t(walks.scratch_states) * job.shape.key_dim * kStateBlock),
          head_tasks(bounded(walk_tasks_ * walks.itineraries.size(), 0, INT32_MAX, "the task count")),
          tasks(bounded(int64_t(head_tasks) * job.shape.key_heads * layers, 0, INT32_MAX, "the task count")) {}

    bool worth_sharing() const {
        int64_t moves = 0;
        for (const Itinerary& itinerary : walks_.itineraries) moves += itinerary.moves.size();
        return moves * job_.shape.value_heads * job_.shape.key_dim * job_.shape.value_dim >= kSharedStateFloats;
    }

    void run(int index, float* records, int thread) const {
        StateTask task = task_at(index);
        const StateTask next = task_at(std::min(index + 1, tasks - 1));
        task.head.records = records;
        task.upcoming = next.matrix + next.moves[0].from * job_.slot_stride + size_t(next.column) * job_.shape.key_dim;
        {
            const FlushDenormals flush;
            kernels_.walk_block(job_, task, scratch_.of(thread));
        }
        if (index % walk_tasks_ == 0) copy_inputs(itinerary_at(index), task.head);
    }

private:
    const Itinerary& itinerary_at(int index) const { return walks_.itineraries[index % head_tasks / walk_tasks_]; }

    StateTask task_at(int index) const {
        const DeltaShape& shape = job_.shape;
        const std::vector<StateMove>& moves = itinerary_at(index).moves;
        const int heads_before = index / head_tasks;
        const KeyHead head{first_layer_ + heads_before / shape.key_heads, heads_before % shape.key_heads, nullptr};
        const int member = index % walk_tasks_ / blocks_;
        float* matrix = store_.matrix(0, head.layer, head.index * shape.group + member);
        return {head, member, index % blocks_ * kStateBlock, matrix, moves.data(), int(moves.size()), nullptr};
    }

    void copy_inputs(const Itinerary& itinerary, KeyHead head) const {
        const size_t width = job_.shape.channels + size_t(job_.shape.value_heads) * job_.shape.value_dim;
        for (const auto& [from, to] : itinerary.copies) {
            const float* source = from.stored ? from.in_layer(head.layer) : job_.qkvz + from.row * width;
            for (auto [first, count] : store_.channels[head.index].ranges)
                std::memcpy(to.in_layer(head.layer) + first, source + first, sizeof(float) * count);
        }
    }

    const Kernels& kernels_;
    const Walks& walks_;
    const StateStore& store_;
    const DeltaJob& job_;
    const int first_layer_, blocks_, walk_tasks_;
    const Scratch& scratch_;

public:
    const size_t scratch_floats;  // what `run` needs at the start of a thread's scratch
    const int head_tasks, tasks;
};

DeltaJob job_of(const Walks& walks) {
    DeltaJob job{};
    job.shape = walks.store->shape;
    job.channels = walks.store->channels.data();
    job.slot_stride = walks.store->slot_stride;
    job.kept_records = walks.kept_records.data();
    return job;
}

void check(const Tensor& qkvz, const Tensor& ba, const DeltaNet& net, const Walks& walks) {
    const DeltaShape& shape = walks.store->shape;
    bounded(net.layer, 0, walks.store->layers, "layer");
    require(net.spec == walks.store->spec, "the layer's state does not have the shape of the store's");
    require_equal(qkvz.rows, walks.rows, "the row count of qkvz");
    require_equal(qkvz.width, shape.channels + shape.value_heads * shape.value_dim, "the width of qkvz");
    require_equal(ba.rows, walks.rows, "the row count of ba");
    require_equal(ba.width, 2 * shape.value_heads, "the width of ba");
    for (const auto& node : walks.old_nodes)
        require(node->layers_done[net.layer], "a tree node has not been through every layer");
}

void run_layer(Machine& machine, const Walks& walks, const DeltaJob& job, int layer) {
    const Kernels& kernels = machine.kernels;
    const Recurrence recurrence(machine, walks, job, layer, 1);
    const bool shared = recurrence.worth_sharing();
    const int heads = job.shape.key_heads;
    const int rows = walks.rows;

    // With enough key heads, a thread takes each through all three phases, and its records stay in that core's cache.
    const size_t head_records = size_t(rows) * job.shape.record;
    if (!shared || machine.pool.is_busy_with(heads)) {
        machine.scratch.reserve(recurrence.scratch_floats + head_records);
        auto whole_head = [&](int head, int thread) {
            float* records = machine.scratch.of(thread) + recurrence.scratch_floats;
            if (rows) kernels.make_records(job, {layer, head, records}, 0, rows);
            for (int task = 0; task < recurrence.head_tasks; task++)
                recurrence.run(head * recurrence.head_tasks + task, records, thread);
            kernels.gate_outputs(job, head, 0, rows);
        };
        return machine.pool.run(heads, whole_head, shared);
    }

    machine.scratch.reserve(recurrence.scratch_floats);
    const Buffer buffer(sizeof(float) * head_records * heads);
    auto records = [&](int head) { return buffer.as<float>() + head * head_records; };
    const int chunks = int(ceil_div(rows, kRowChunk));
    auto for_chunks = [&](auto body) {
        machine.pool.run(heads * chunks, [&](int task, int) {
            const int first = task % chunks * kRowChunk;
            body(task / chunks, first, std::min(rows, first + kRowChunk));
        });
    };
    for_chunks(
        [&](int head, int first, int end) { kernels.make_records(job, {layer, head, records(head)}, first, end); });
    machine.pool.run(recurrence.tasks, [&](int task, int thread) {
        recurrence.run(task, records(task / recurrence.head_tasks), thread);
    });
    for_chunks([&](int head, int first, int end) { kernels.gate_outputs(job, head, first, end); });
}

}  // namespace

DeltaNet::DeltaNet(int64_t layer, const StateSpec& spec, std::span<const float> weights, std::span<const float> a_log,
                   std::vector<float> dt_bias, Norm norm)
    : layer(layer), spec(spec), dt_bias(std::move(dt_bias)), norm(std::move(norm)) {
    const DeltaShape shape = checked_shape(spec);
    require_equal(weights.size(), int64_t(shape.channels) * shape.taps, "the size of the convolution");
    require_equal(a_log.size(), shape.value_heads, "the length of a_log");
    require_equal(this->dt_bias.size(), shape.value_heads, "the length of dt_bias");
    require_equal(this->norm.weight.size(), shape.value_dim, "the length of the norm's weight");
    for (float value : a_log) rates.push_back(std::exp(value));
    auto add = [&](size_t first, int count) {
        for (int tap = 0; tap < shape.taps; tap++)
            for (int i = 0; i < count; i++) convolution.push_back(weights[(first + i) * shape.taps + tap]);
    };
    for (const HeadChannels& head : head_channels(shape)) {
        const auto& [q, k, v] = head.ranges;
        add(q.first, q.count);
        add(k.first, k.count);
        for (int first = v.first; first < v.first + v.count; first += shape.value_dim) add(first, shape.value_dim);
    }
}

Tensor delta_net(Machine& machine, const Tensor& qkvz, const Tensor& ba, const DeltaNet& net, const Walks& walks) {
    check(qkvz, ba, net, walks);
    const int layer = int(net.layer);
    std::vector<const float*> windows;
    windows.reserve(walks.windows.size());
    for (const Input& input : walks.windows)
        windows.push_back(input.stored ? input.in_layer(layer) : qkvz.row(input.row));

    DeltaJob job = job_of(walks);
    Tensor out(walks.rows, job.shape.value_heads * job.shape.value_dim);
    job.convolution = net.convolution.data();
    job.rates = net.rates.data();
    job.dt_bias = net.dt_bias.data();
    job.norm = view_of(&net.norm, job.shape.value_dim);
    job.windows = windows.data();
    job.qkvz = qkvz.row(0);
    job.ba = ba.row(0);
    job.out = out.row(0);
    run_layer(machine, walks, job, layer);
    for (const auto& node : walks.new_nodes) node->layers_done[layer] = true;
    return out;
}

void replay(Machine& machine, std::shared_ptr<StateStore> store, std::span<const Replay> replays) {
    const Walks walks(std::move(store), replays);
    const DeltaJob job = job_of(walks);
    const Recurrence recurrence(machine, walks, job, 0, walks.store->layers);
    machine.scratch.reserve(recurrence.scratch_floats);
    machine.pool.run(
        recurrence.tasks, [&](int task, int thread) { recurrence.run(task, nullptr, thread); },
        recurrence.worth_sharing());
}

}  // namespace tercel
