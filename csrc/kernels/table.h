// Every kernel, written once. A path includes this inside an unnamed namespace, after its primitives, so that nothing
// compiled for one instruction set can be linked into another. For the same reason kernels use no library templates.

// clang-format off: each builds on those before it
#include "vector.h"
#include "layout.h"
#include "quantise.h"
#include "pack.h"
#include "tile.h"
#include "float_product.h"
#include "integer_product.h"
#include "linear.h"
#include "attention.h"
#include "activations.h"
#include "delta_net.h"
#include "logits.h"
// clang-format on

template <class Body>
INLINE void with_product(const Encoding& encoding, Body body) {
    if constexpr (kNarrowSums) {
        static_assert(kLayouts[0].bits == 8 && kLayouts[0].block == kBlock);
        if (encoding.rotated && encoding.layout == 0) return body.template operator()<IntegerProduct<0, true>>();
    }
    if (encoding.format == Format::integer)
        with_layout(encoding.layout, [&]<int kLayout>() { body.template operator()<IntegerProduct<kLayout>>(); });
    else with_format(encoding.format, [&]<Format kFormat>() { body.template operator()<FloatProduct<kFormat>>(); });
}

size_t staged_bytes(const Weights& weights, int rows) {
    size_t bytes = 0;
    with_product(weights.encoding, [&]<class Product>() { bytes = staged_bytes_for<Product>(weights, rows); });
    return bytes;
}

void stage_row(const LinearJob& job, int row, const float* x) {
    with_product(job.weights.encoding, [&]<class Product>() { stage_row_for<Product>(job, row, x); });
}

void multiply(const LinearJob& job, const ProductTask& task) {
    with_product(job.weights.encoding, [&]<class Product>() { multiply_for<Product>(job, task); });
}

// Reads memory as fast as it can, in interleaved streams of whole cache lines.
uint32_t read(const std::byte* data, size_t bytes, int streams, int prefetch_distance) {
    Words seen{};
    const size_t length = bytes / streams / 128 * 128;
    for (size_t i = 0; i < length; i += 128) {
        for (const std::byte* at = data + i; at < data + streams * length; at += length) {
            if (prefetch_distance) {
                prefetch_stream(at + prefetch_distance);
                prefetch_stream(at + prefetch_distance + 64);
            }
            UNROLL
            for (size_t j = 0; j < 128; j += sizeof seen) seen |= load<Words>(at + j);
        }
    }
    return any(Ints(seen) != 0);
}

consteval Kernels table(const char* name) {
    return {
        .name = name,
        .streams = kStreams,
        .block_bytes = block_bytes,
        .add_to_columns = add_to_columns,
        .add_column_energy = add_column_energy,
        .pack_panel = pack_panel,
        .pack_codes = pack_codes,
        .unpack_row = unpack_row,
        .normalise = normalise,
        .staged_bytes = staged_bytes,
        .stage_row = stage_row,
        .multiply = multiply,
        .merge_products = merge_products,
        .store_row = store_row,
        .attend = attend,
        .attend_segment = attend_segment,
        .merge_segments = merge_segments,
        .make_records = make_records,
        .walk_block = walk_block,
        .gate_outputs = gate_outputs,
        .swiglu = swiglu,
        .geglu = geglu,
        .clamped_swiglu = clamped_swiglu,
        .sigmoid_gate = sigmoid_gate,
        .soft_cap = soft_cap,
        .maximum = maximum,
        .find_at_least = find_at_least,
        .exp_sum = exp_sum,
        .add_noise = add_noise,
        .standing = standing,
        .keep_before = keep_before,
        .read = read,
    };
}
