// Makes matrices: from floats, from codes, or from the bytes of an earlier one.
#pragma once

#include <span>

#include "matrix.h"

namespace tercel {

// Checkpoint rows, end to end.
struct Part {
    const void* data;
    int64_t outputs, inputs;
    Format format;
};

// The arrays of a `CodedMatrix`. Those that its coding lacks are empty.
struct CodedPart {
    int64_t outputs, inputs;
    std::span<const uint8_t> codes, scales, offsets, multipliers, minimum_multipliers;
};

// The encoding that Tercel's own quantiser writes.
Encoding own_encoding(int bits);

// Packs the stacked parts. `gains` are how large each input tends to be, about 1. They only guide the quantiser.
Matrix pack(Machine&, std::span<const Part> parts, const Encoding&, std::span<const float> bias, bool gated,
            std::span<const float> gains = {});

// Packs the stacked parts, with their values unchanged. `levels` and `order` may be empty.
Matrix pack_codes(Machine&, std::span<const CodedPart> parts, const Encoding&, std::span<const int8_t> levels,
                  std::span<const int32_t> order, std::span<const float> bias, bool gated);

// Copies the matrix whose `packed()` these bytes are. Their size tells whether it is ordered.
Matrix restore(Machine&, std::span<const std::byte> packed, MatrixShape, const Encoding&, std::span<const float> bias);

}  // namespace tercel
