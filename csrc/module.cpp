// The Python bindings. src/tercel/backends/_native.pyi describes them.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "attention.h"
#include "check.h"
#include "checks/comparison.h"
#include "delta_net.h"
#include "experts.h"
#include "linear.h"
#include "lookup.h"
#include "mixed.h"
#include "packing.h"
#include "recycling.h"
#include "sampling.h"
#include "tensors.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace tercel {
namespace {

template <class T, size_t kRank>
using Array = nb::ndarray<const T, nb::ndim<kRank>, nb::c_contig, nb::device::cpu>;
using Indices = std::vector<int64_t>;
using Bias = std::optional<Array<float, 1>>;

// Multiply-adds. A shorter call keeps the GIL: winning it back from a busy thread would take milliseconds.
constexpr int64_t kLongCall = 4 << 20;

// Runs body() with the machine to itself. The mutex is never held while waiting for the GIL.
template <class Body>
auto exclusively(Machine& machine, int64_t work, Body body) {
    std::optional<nb::gil_scoped_release> release;
    if (work >= kLongCall) release.emplace();
    std::lock_guard lock(machine.mutex);
    return body();
}

// Binds an operation that is too short to release the GIL for. `Arguments` are the types that Python's values become.
template <auto operation, class... Arguments>
auto brief(Machine& machine, Arguments... arguments) {
    return exclusively(machine, 0, [&] { return operation(machine, arguments...); });
}

template <class T>
std::span<const T> span_of(const Array<T, 1>& array) {
    return {array.data(), array.size()};
}

std::span<const float> span_of(const Bias& bias) {
    require(!bias || bias->size() > 0, "the bias is empty");
    return bias ? span_of(*bias) : std::span<const float>();
}

int64_t number_in(nb::handle object, const char* name) { return nb::cast<int64_t>(object.attr(name)); }

std::vector<float> floats_of(nb::handle array) {
    const auto values = nb::cast<nb::ndarray<const float, nb::c_contig, nb::device::cpu>>(array);
    return {values.data(), values.data() + values.size()};
}

Format float_format(const std::string& name) {
    constexpr const char* names[] = {"bf16", "f16", "f32"};
    for (int i = 0; i < 3; i++)
        if (name == names[i]) return Format(i);
    throw InvariantError("unknown weight format " + name);
}

// Reads a `WeightFormat` or a `Coding`.
Encoding encoding_of(nb::handle format) {
    if (nb::isinstance<nb::str>(format)) {
        const auto name = nb::cast<std::string>(format);
        for (int bits : {4, 5, 6, 8})
            if (name == "int" + std::to_string(bits)) return own_encoding(bits);
        return {float_format(name)};
    }
    auto number = [&](const char* name) { return nb::cast<int>(format.attr(name)); };
    const auto kind = nb::cast<std::string>(format.attr("offsets"));
    const Offsets offsets = kind == "none"       ? Offsets::none
                            : kind == "minimums" ? Offsets::minimums
                                                 : Offsets::zero_points;
    const bool table = nb::len(nb::object(format.attr("levels"))) > 0;
    const bool grouped = number("group") > 0;
    require(!table || offsets == Offsets::none, "no kernel has both levels and offsets");
    require(!grouped || offsets != Offsets::zero_points, "no kernel has both multipliers and zero points");
    const Layout layout{number("bits"), number("block"), number("group"), table,
                        grouped && offsets == Offsets::minimums};
    return {Format::integer, find_layout(layout), float_format(nb::cast<std::string>(format.attr("scale_format"))),
            offsets};
}

Matrix pack_floats(Machine& machine, const std::vector<std::pair<Array<uint8_t, 2>, std::string>>& arrays,
                   nb::handle format, const Bias& bias, bool gated, const Bias& gains) {
    std::vector<Part> parts;
    for (const auto& [bytes, name] : arrays) {
        Format source = float_format(name);
        int64_t inputs = bytes.shape(1) / (source == Format::f32 ? 4 : 2);
        parts.push_back({bytes.data(), int64_t(bytes.shape(0)), inputs, source});
    }
    const Encoding encoding = encoding_of(format);
    return exclusively(machine, kLongCall,
                       [&] { return pack(machine, parts, encoding, span_of(bias), gated, span_of(gains)); });
}

Matrix pack_coded(Machine& machine, const std::vector<std::map<std::string, Array<uint8_t, 2>>>& matrices,
                  nb::handle coding, std::optional<Array<int32_t, 1>> order, const Bias& bias, bool gated) {
    std::vector<CodedPart> parts;
    for (const auto& arrays : matrices) {
        auto bytes = [&](const char* name) {
            return arrays.contains(name) ? std::span(arrays.at(name).data(), arrays.at(name).size())
                                         : std::span<const uint8_t>();
        };
        const Array<uint8_t, 2>& codes = arrays.at("codes");
        parts.push_back({int64_t(codes.shape(0)), int64_t(codes.shape(1)), bytes("codes"), bytes("scales"),
                         bytes("offsets"), bytes("multipliers"), bytes("minimum_multipliers")});
    }
    const Encoding encoding = encoding_of(coding);
    const auto levels = nb::cast<std::vector<int8_t>>(coding.attr("levels"));
    const std::span<const int32_t> inputs = order ? span_of(*order) : std::span<const int32_t>();
    return exclusively(machine, kLongCall,
                       [&] { return pack_codes(machine, parts, encoding, levels, inputs, span_of(bias), gated); });
}

Matrix from_packed(Machine& machine, Array<uint8_t, 1> packed, int64_t outputs, int64_t inputs, nb::handle format,
                   const Bias& bias, bool gated) {
    const Encoding encoding = encoding_of(format);
    return exclusively(machine, kLongCall, [&] {
        return restore(machine, std::as_bytes(span_of(packed)), {outputs, inputs, gated}, encoding, span_of(bias));
    });
}

auto packed_bytes(Machine& machine, nb::pointer_and_handle<Matrix> matrix) {
    using Bytes = nb::ndarray<nb::numpy, const uint8_t>;
    const size_t size = matrix.p->packed_size();
    if (const std::byte* in_place = matrix.p->packed_in_place()) return Bytes(in_place, {size}, matrix.h);
    auto* copy = new Mapping(size);
    const nb::capsule owner(copy, [](void* mapping) noexcept { delete static_cast<Mapping*>(mapping); });
    exclusively(machine, kLongCall, [&] { matrix.p->export_packed(machine, copy->data()); });
    return Bytes(copy->data(), {size}, owner);
}

template <class Store, class... Arguments>
std::shared_ptr<Store> make_store(Machine& machine, Arguments... arguments) {
    auto store = std::make_shared<Store>(arguments...);
    machine.spread_over_nodes(store->memory());
    return store;
}

int64_t outputs_of(const Matrix& matrix) { return matrix.panels() * kPanel; }
int64_t outputs_of(const MixedMatrix& matrix) { return matrix.width * (1 + matrix.gated); }

template <class AnyMatrix>
Tensor multiply(Machine& machine, const Tensor& x, const AnyMatrix& matrix, const Norm* norm, const Tensor* residual) {
    const int64_t work = int64_t(x.rows) * x.width * outputs_of(matrix);
    return exclusively(machine, work, [&] { return linear(machine, x, matrix, norm, residual); });
}

template <class Group>
Tensor multiply_grouped(Machine& machine, const Tensor& x, const Group& group, Array<int32_t, 1> members,
                        std::optional<Array<int32_t, 1>> rows) {
    if (rows) require_equal(members.size(), rows->size(), "the number of members");
    static constexpr int32_t kNoRows[1] = {};  // an empty array may have no address, and null means something else
    const int32_t* picked = !rows ? nullptr : rows->size() ? rows->data() : kNoRows;
    const int64_t work = int64_t(members.size()) * x.width * outputs_of(group.members[0]);
    return exclusively(machine, work, [&] { return grouped_linear(machine, x, group, span_of(members), picked); });
}

Batch prepare(Machine& machine, nb::handle step, std::shared_ptr<KVStore> store, size_t group) {
    std::vector<Span> spans;
    for (nb::handle span : step.attr("spans")) {
        auto number = [&](const char* name) { return number_in(span, name); };
        nb::object pages = span.attr("page_tables")[nb::int_(group)];
        spans.push_back({nb::cast<Indices>(pages), nb::cast<Indices>(span.attr("parents")), number("leased"),
                         number("start"), number("run"), int64_t(nb::len(nb::object(span.attr("tokens"))))});
    }
    return exclusively(machine, 0, [&] { return Batch(machine, std::move(store), spans); });
}

Attention make_attention(Machine&, nb::handle spec) {
    auto number = [&](const char* name) { return number_in(spec, name); };
    auto norm = [&](const char* name) { return nb::cast<std::optional<Norm>>(spec.attr(name)); };
    nb::object sinks = spec.attr("sinks");
    return {number("layer"),
            number("heads"),
            number("kv_heads"),
            number("head_dim"),
            floats_of(spec.attr("frequencies")),
            nb::cast<float>(spec.attr("rotary_scale")),
            nb::cast<std::optional<int64_t>>(spec.attr("window")),
            norm("query_norm"),
            norm("key_norm"),
            norm("value_norm"),
            nb::cast<std::optional<float>>(spec.attr("score_scale")),
            nb::cast<bool>(spec.attr("writes")),
            nb::cast<bool>(spec.attr("prefix_only")),
            sinks.is_none() ? std::nullopt : std::optional(floats_of(sinks)),
            nb::cast<std::optional<std::pair<float, int64_t>>>(spec.attr("query_scaling"))};
}

StateSpec state_spec(nb::handle spec) {
    return {number_in(spec, "key_heads"), number_in(spec, "value_heads"), number_in(spec, "key_dim"),
            number_in(spec, "value_dim"), number_in(spec, "taps")};
}

DeltaNet make_delta_net(Machine&, nb::handle spec) {
    const StateSpec state = state_spec(spec.attr("state"));
    const auto convolution = nb::cast<nb::ndarray<nb::ro>>(spec.attr("convolution"));
    require(convolution.ndim() == 2 && int64_t(convolution.shape(1)) == state.taps,
            "the convolution must be [channels, taps]");
    return {number_in(spec, "layer"),
            state,
            floats_of(spec.attr("convolution")),
            floats_of(spec.attr("a_log")),
            floats_of(spec.attr("dt_bias")),
            {floats_of(spec.attr("norm_weight")), nb::cast<float>(spec.attr("norm_eps"))}};
}

std::vector<Save> saves_of(nb::handle owner) {
    std::vector<Save> saves;
    for (nb::handle save : owner.attr("saves")) saves.push_back({number_in(save, "tokens"), number_in(save, "slot")});
    return saves;
}

Walks prepare_walks(Machine&, nb::handle given, std::shared_ptr<StateStore> store) {
    std::vector<Walk> walks;
    for (nb::handle walk : given) {
        walks.push_back({number_in(walk, "source"), number_in(walk, "live"), number_in(walk, "run"), saves_of(walk),
                         nb::cast<Indices>(walk.attr("parents")), number_in(walk, "new_nodes")});
    }
    return Walks(std::move(store), walks);
}

void replay_paths(Machine& machine, std::shared_ptr<StateStore> store, nb::handle given) {
    std::vector<Replay> replays;
    int64_t work = 0;
    for (nb::handle path : given) {
        replays.push_back({number_in(path, "live"), nb::cast<Indices>(path.attr("path")), saves_of(path)});
        work += replays.back().path.size() * store->slot_stride;
    }
    exclusively(machine, work, [&] { replay(machine, store, replays); });
}

auto to_python(Routes routes) {
    routes.choices.reserve(1);  // an empty array needs an address too
    const Tensor& shares = routes.shares;
    nb::ndarray<nb::numpy, int32_t> view(routes.choices.data(), {size_t(shares.rows), size_t(shares.width)});
    return std::pair(view.cast(nb::rv_policy::copy), std::move(routes.shares));
}

Tensor from_numpy(Machine&, Array<float, 2> x) {
    Tensor out = new_tensor(x.shape(0), x.shape(1));
    std::copy_n(x.data(), x.size(), out.row(0));
    return out;
}

std::vector<int> sample_array(Machine& machine, Array<float, 2> logits,
                              const std::vector<std::tuple<int64_t, float, int64_t, float, float, uint64_t>>& given) {
    constexpr int kNoiseWork = 32;  // of a logit
    std::vector<Draw> draws;
    int64_t work = 0;
    for (const auto& [row, temperature, top_k, top_p, min_p, key] : given) {
        draws.push_back({row, temperature, {top_k, top_p, min_p}, key});
        work += logits.shape(1) * (temperature > 0 ? kNoiseWork : 1);
    }
    return exclusively(machine, work,
                       [&] { return sample(machine, {logits.data(), logits.size()}, logits.shape(1), draws); });
}

Drafts rank_array(Machine& machine, Array<float, 2> logits, int64_t k, const std::vector<float>& temperatures,
                  const std::vector<uint64_t>& keys, float sharpness, std::optional<Array<int32_t, 1>> token_ids) {
    require_equal(keys.size(), logits.shape(0), "the number of keys");
    if (token_ids) require_equal(token_ids->size(), logits.shape(1), "the number of token ids");
    const int columns = bounded(logits.shape(1), 1, kSizeLimit, "the number of logits");
    DraftQuery query{logits.data(), columns, token_ids ? token_ids->data() : nullptr, temperatures, keys, k, sharpness};
    return exclusively(machine, logits.size(), [&] { return rank_drafts(machine, query); });
}

void make_machine(Machine* machine, const std::string& instruction_set,
                  const std::vector<std::pair<std::optional<int>, std::vector<int>>>& given) {
    std::vector<ThreadPlace> places;
    for (const auto& [node, cpus] : given) places.push_back({node.value_or(kAnyNode), cpus});
    new (machine) Machine(find_path(instruction_set), places);
}

std::vector<int> count_tasks(Machine& machine, nb::callable action) {
    std::vector<int> log;
    auto log_to = [&](std::vector<int>* to) { exclusively(machine, 0, [&] { machine.pool.job_log = to; }); };
    log_to(&log);
    try {
        action();
    } catch (...) {
        log_to(nullptr);
        throw;
    }
    log_to(nullptr);
    return log;
}

void translate(const std::exception_ptr& thrown, void*) {
    try {
        std::rethrow_exception(thrown);
    } catch (const InvariantError& error) {
        PyErr_SetString(nb::module_::import_("tercel.core.errors").attr("InvariantError").ptr(), error.what());
    }
}

void bind_matrices(nb::class_<Machine>& backend) {
    backend.def("_pack", pack_floats, "parts"_a, "fmt"_a, "bias"_a.none(), "gated"_a, "gains"_a.none())
        .def("_pack_codes", pack_coded, "parts"_a, "coding"_a, "order"_a.none(), "bias"_a.none(), "gated"_a)
        .def(
            "join_matrices",
            [](Machine&, std::vector<Matrix> parts, bool gated) { return MixedMatrix(std::move(parts), gated); },
            "parts"_a, "gated"_a)
        .def("_from_packed", from_packed, "packed"_a, "outputs"_a, "inputs"_a, "fmt"_a, "bias"_a.none(), "gated"_a)
        .def("packed_bytes", packed_bytes, "matrix"_a)
        .def(
            "matrix_bytes",
            [](Machine& machine, int64_t outputs, int64_t inputs, nb::handle format) {
                return Matrix::packed_size(machine, {outputs, inputs}, encoding_of(format));
            },
            "outputs"_a, "inputs"_a, "fmt"_a)
        .def(
            "make_norm",
            [](Machine&, Array<float, 1> weight, float eps) {
                return Norm{{weight.data(), weight.data() + weight.size()}, eps};
            },
            "weight"_a, "eps"_a)
        .def("embed", brief<embed, const Matrix&, const Indices&>, "matrix"_a, "token_ids"_a)
        .def("norm", brief<normalise, const Tensor&, const Norm&>, "x"_a, "norm"_a)
        .def("linear", multiply<Matrix>, "x"_a, "matrix"_a, "norm"_a.none() = nb::none(),
             "residual"_a.none() = nb::none())
        .def("linear", multiply<MixedMatrix>, "x"_a, "matrix"_a, "norm"_a.none() = nb::none(),
             "residual"_a.none() = nb::none());
}

void bind_experts(nb::class_<Machine>& backend) {
    backend
        .def(
            "make_group", [](Machine&, std::vector<Matrix> matrices) { return MatrixGroup(std::move(matrices)); },
            "matrices"_a)
        .def(
            "make_group", [](Machine&, std::vector<MixedMatrix> matrices) { return MixedGroup(std::move(matrices)); },
            "matrices"_a)
        .def(
            "route",
            [](Machine& machine, const Tensor& logits, int64_t k, bool renormalise) {
                return to_python(exclusively(machine, 0, [&] { return route(machine, logits, k, renormalise); }));
            },
            "logits"_a, "k"_a, "renormalise"_a)
        .def(
            "route_sigmoid",
            [](Machine& machine, const Tensor& logits, int64_t k, bool renormalise, Array<float, 1> bias,
               int64_t groups, int64_t best_groups, float scale) {
                const SigmoidRouting routing{span_of(bias), groups, best_groups, scale};
                return to_python(
                    exclusively(machine, 0, [&] { return route_sigmoid(machine, logits, k, renormalise, routing); }));
            },
            "logits"_a, "k"_a, "renormalise"_a, "bias"_a, "groups"_a, "best_groups"_a, "scale"_a)
        .def("grouped_linear", multiply_grouped<MatrixGroup>, "x"_a, "group"_a, "members"_a,
             "rows"_a.none() = nb::none())
        .def("grouped_linear", multiply_grouped<MixedGroup>, "x"_a, "group"_a, "members"_a,
             "rows"_a.none() = nb::none())
        .def(
            "mix",
            [](Machine& machine, const Tensor& results, const Tensor& shares, const Tensor& residual) {
                int64_t work = int64_t(results.rows) * results.width;
                return exclusively(machine, work, [&] { return mix(machine, results, shares, residual); });
            },
            "results"_a, "shares"_a, "residual"_a);
}

void bind_attention(nb::class_<Machine>& backend) {
    backend.def("make_attention", make_attention, "spec"_a)
        .def(
            "make_kv_store",
            [](Machine& machine, int64_t layers, int64_t kv_heads, int64_t head_dim, int64_t pages, int64_t page_size) {
                return make_store<KVStore>(machine, layers, kv_heads, head_dim, pages, page_size);
            },
            "layers"_a, "kv_heads"_a, "head_dim"_a, "pages"_a, "page_size"_a)
        .def(
            "make_latent_store",
            [](Machine& machine, int64_t layers, int64_t head_dim, int64_t pages, int64_t page_size) {
                return make_store<KVStore>(machine, layers, 1, head_dim, pages, page_size, true);
            },
            "layers"_a, "head_dim"_a, "pages"_a, "page_size"_a)
        .def("prepare", prepare, "step"_a, "store"_a, "group"_a = 0)
        .def(
            "attend",
            [](Machine& machine, const Tensor& qkv, const Attention& attention, Batch& batch) {
                int64_t work = batch.visible_pairs() * qkv.width;
                return exclusively(machine, work, [&] { return batch.attend(machine, qkv, attention); });
            },
            "qkv"_a, "attention"_a, "batch"_a)
        .def(
            "move_slots",
            [](Machine& machine, KVStore& store, const Indices& sources, const Indices& targets) {
                exclusively(machine, 0, [&] { store.move(machine, sources, targets); });
            },
            "store"_a, "sources"_a, "targets"_a)
        .def(
            "export_pages",
            [](Machine&, const KVStore& store, const Indices& pages,
               nb::ndarray<uint16_t, nb::ndim<1>, nb::c_contig, nb::device::cpu> out) {
                nb::gil_scoped_release release;
                store.export_pages(pages, {out.data(), out.size()});
            },
            "store"_a, "pages"_a, "out"_a.noconvert())
        .def(
            "import_pages",
            [](Machine&, KVStore& store, const Indices& pages, Array<uint16_t, 1> data) {
                nb::gil_scoped_release release;
                store.import_pages(pages, span_of(data));
            },
            "store"_a, "pages"_a, "data"_a.noconvert());
}

void bind_states(nb::class_<Machine>& backend) {
    backend.def("make_delta_net", make_delta_net, "spec"_a)
        .def(
            "make_state_store",
            [](Machine& machine, int64_t layers, nb::handle spec, int64_t slots) {
                return make_store<StateStore>(machine, layers, state_spec(spec), slots);
            },
            "layers"_a, "spec"_a, "slots"_a)
        .def("prepare_walks", prepare_walks, "walks"_a, "store"_a)
        .def(
            "delta_net",
            [](Machine& machine, const Tensor& qkvz, const Tensor& ba, const DeltaNet& layer, const Walks& batch) {
                int64_t work = 4 * batch.rows * batch.store->layer_stride;
                return exclusively(machine, work, [&] { return delta_net(machine, qkvz, ba, layer, batch); });
            },
            "qkvz"_a, "ba"_a, "layer"_a, "batch"_a)
        .def("replay", replay_paths, "store"_a, "replays"_a)
        .def(
            "export_state",
            [](Machine&, const StateStore& store, int64_t slot,
               nb::ndarray<float, nb::ndim<1>, nb::c_contig, nb::device::cpu> out) {
                nb::gil_scoped_release release;
                store.export_state(slot, {out.data(), out.size()});
            },
            "store"_a, "slot"_a, "out"_a.noconvert())
        .def(
            "import_state",
            [](Machine&, StateStore& store, int64_t slot, Array<float, 1> data) {
                nb::gil_scoped_release release;
                store.import_state(slot, span_of(data));
            },
            "store"_a, "slot"_a, "data"_a.noconvert());
}

void bind_tensors(nb::class_<Machine>& backend) {
    using X = const Tensor&;
    backend.def("take", brief<take, X, const Indices&>, "x"_a, "rows"_a)
        .def(
            "take", [](Machine&, nb::pointer_and_handle<Tensor> x, nb::none) { return nb::borrow(x.h); }, "x"_a,
            "rows"_a.none())
        .def("concat", brief<concat, const std::vector<const Tensor*>&, int64_t>, "parts"_a, "axis"_a)
        .def("split", brief<split, X, const Indices&>, "x"_a, "widths"_a)
        .def("reshape", brief<reshape, X, int64_t>, "x"_a, "width"_a)
        .def("scale", brief<scale, X, float>, "x"_a, "factor"_a)
        .def("add", brief<add, X, X>, "a"_a, "b"_a)
        .def("geglu", brief<geglu, X>, "x"_a)
        .def("clamped_swiglu", brief<clamped_swiglu, X, float, float>, "x"_a, "limit"_a, "alpha"_a)
        .def("sigmoid_gate", brief<sigmoid_gate, X, X>, "x"_a, "gates"_a)
        .def("soft_cap", brief<soft_cap, X, float>, "x"_a, "cap"_a)
        .def("from_numpy", from_numpy, "x"_a)
        .def(
            "to_numpy",
            [](Machine&, nb::pointer_and_handle<Tensor> x) {
                return nb::ndarray<nb::numpy, float>(x.p->row(0), {size_t(x.p->rows), size_t(x.p->width)}, x.h);
            },
            "x"_a);
}

void bind_sampling(nb::class_<Machine>& backend) {
    backend.def("sample", sample_array, "logits"_a, "draws"_a)
        .def(
            "top_logprobs",
            [](Machine& machine, Array<float, 1> logits, float temperature, int64_t k) {
                return top_logprobs(machine.kernels, span_of(logits), temperature, k);
            },
            "logits"_a, "temperature"_a, "k"_a)
        .def("rank_drafts", rank_array, "logits"_a, "k"_a, "temperatures"_a, "keys"_a, "sharpness"_a,
             "token_ids"_a.none() = nb::none());
}

void bind_lookup(nb::module_& module) {
    using Tokens = std::vector<int32_t>;
    nb::class_<GramIndex>(module, "GramIndex")
        .def(nb::init<int64_t>(), "capacity"_a)
        .def_ro("capacity", &GramIndex::capacity)
        .def_prop_ro("bytes", &GramIndex::bytes)
        .def("__len__", &GramIndex::size)
        .def("__getitem__", &GramIndex::at)
        .def(
            "extend", [](GramIndex& index, const Tokens& tokens) { index.extend(tokens); }, "tokens"_a)
        .def("matches", [](const GramIndex& index, const Tokens& tokens) { return index.matches(tokens); }, "tokens"_a);

    const auto learn = [](Recycler& recycler, uint64_t shared, uint64_t own, const Tokens& latest, const Tokens& tokens,
                          const Tokens& parents, int64_t last, const std::vector<Tokens>& best,
                          const std::vector<std::vector<float>>& probabilities) {
        recycler.learn({shared, own, latest}, {tokens, parents, last, best, probabilities});
    };
    const auto draft = [](const Recycler& recycler, uint64_t shared, uint64_t own, const Tokens& latest,
                          const std::vector<const GramIndex*>& indexes, int nodes, int depth, int width, float least) {
        return recycler.draft({shared, own, latest}, indexes, {nodes, depth, width, least});
    };
    nb::class_<Recycler>(module, "Recycler")
        .def(nb::init<int64_t>(), "size"_a)
        .def_ro_static("CONTEXT", &Recycler::kContext)
        .def_ro_static("FOLLOWERS", &Followers::kCount)
        .def("clear", &Recycler::clear)
        .def("learn", learn, "shared"_a, "own"_a, "latest"_a, "tokens"_a, "parents"_a, "last"_a, "best"_a,
             "probabilities"_a)
        .def("draft", draft, "shared"_a, "own"_a, "latest"_a, "indexes"_a, "nodes"_a, "depth"_a, "width"_a, "least"_a);
}

}  // namespace
}  // namespace tercel

NB_MODULE(_native, module) {
    using namespace tercel;
    nb::set_leak_warnings(false);  // a daemon thread may still hold a backend at exit
    nb::register_exception_translator(translate);
    module.attr("SOURCE_HASH") = TERCEL_SOURCE_HASH;
    module.def("instruction_sets", instruction_sets);
    module.def(
        "check_path", [](const std::string& instruction_set) { return quick_differences(find_path(instruction_set)); },
        "instruction_set"_a);

    nb::class_<Tensor>(module, "Tensor").def_prop_ro("shape", [](const Tensor& x) {
        return std::pair(x.rows, x.width);
    });
    nb::class_<Matrix>(module, "Matrix");
    nb::class_<MatrixGroup>(module, "MatrixGroup");
    nb::class_<MixedMatrix>(module, "MixedMatrix").def(nb::init_implicit<Matrix>());
    nb::class_<MixedGroup>(module, "MixedGroup");
    nb::class_<Norm>(module, "Norm");
    nb::class_<Attention>(module, "Attention");
    nb::class_<KVStore>(module, "KVStore");
    nb::class_<Batch>(module, "Batch");
    nb::class_<StateStore>(module, "StateStore");
    nb::class_<DeltaNet>(module, "DeltaNet");
    nb::class_<Walks>(module, "Walks");

    nb::class_<Machine> backend(module, "Backend");
    backend.def("__init__", make_machine, "instruction_set"_a, "places"_a)
        .def("count_tasks", count_tasks, "action"_a)
        .def("read_rates",
             [](Machine& machine) { return exclusively(machine, kLongCall, [&] { return read_rates(machine); }); });
    bind_matrices(backend);
    bind_experts(backend);
    bind_attention(backend);
    bind_states(backend);
    bind_tensors(backend);
    bind_sampling(backend);
    bind_lookup(module);
}
