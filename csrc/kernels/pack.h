// Checkpoint rows to panels and back.

// Writes one block of the kLanes outputs from `column` on. w[i] holds input i of each.
template <Format kFormat>
INLINE void write_floats(const Floats (&w)[kBlock], int column, Block block) {
    if constexpr (kFormat == Format::f32) {
        for (int i = 0; i < kBlock; i++) store(block.step(i) + 4 * column, w[i]);
    } else if constexpr (kFormat == Format::f16) {
        for (int i = 0; i < kBlock; i++) store(block.f16(i, column), to_f16(w[i]));
    } else {
        for (int i = 0; i < kBlock; i += 2)
            store(block.step(i / 2) + 4 * column, widen(to_bf16(w[i])) | widen(to_bf16(w[i + 1])) << 16);
    }
}

// Reads kBlock inputs of kLanes rows, so that w[i] holds input first + i of each.
INLINE void load_across(const Weights& weights, const SourceRow* rows, int first, Floats (&w)[kBlock]) {
    for (int i = 0; i < kBlock; i += kLanes) {
        Floats square[kLanes];
        for (int j = 0, from = first + i; j < kLanes; j++) {
            square[j] =
                weights.centre ? load_centred(rows[j], from, weights) : load_source(rows[j], from, weights.inputs);
        }
        transpose(square);
        UNROLL
        for (int j = 0; j < kLanes; j++) w[i + j] = square[j];
    }
}

// Packs rows of floats, as floats or through Tercel's own quantiser.
void pack_panel(const Weights& weights, int panel, const SourceRow* rows) {
    const Encoding& encoding = weights.encoding;
    const int steps = block_bytes(encoding).steps / kStepBytes;
    for (int index = 0; index < weights.blocks; index++) {
        const Block block = find_block(weights, panel, index, steps);
        float inverse_balance[kBlock];
        for (int i = 0; encoding.rotated && i < kBlock; i++)
            inverse_balance[i] = 1 / (kBlock * weights.balance[index * kBlock + i]);
        for (int column = 0; column < kPanel; column += kLanes) {
            Floats w[kBlock];
            load_across(weights, rows + column, index * kBlock, w);
            if (!encoding.rotated) {
                with_format(encoding.format, [&]<Format kFormat>() { write_floats<kFormat>(w, column, block); });
                continue;
            }
            with_layout(encoding.layout, [&]<int kLayout>() {
                if constexpr (Codes<kLayout>::kBlockInputs == kBlock)
                    quantise_block<Codes<kLayout>>(w, inverse_balance, column, block);
            });
        }
    }
}

// Writes one block of one output.
template <class Codes>
INLINE void copy_codes(const Weights& weights, const CodedRow& row, int index, int column, Block block) {
    const int first = index * Codes::kBlockInputs;
    uint32_t quads[Codes::kBlockInputs / 4] = {};
    if (first + Codes::kBlockInputs <= weights.inputs) __builtin_memcpy(quads, row.codes + first, sizeof quads);
    else __builtin_memcpy(quads, row.codes + first, weights.inputs - first);
    Codes::write(block, column, quads);

    for (int group = 0; group < Codes::kGroups; group++) {
        const int from = index * Codes::kGroups + group;
        std::byte* to = block.side + group * kPanel + column;
        store(to + Codes::kMultipliersAt, row.multipliers[from]);
        if constexpr (Codes::kMinimums) store(to + Codes::kMinimumMultipliersAt, row.minimum_multipliers[from]);
    }
    auto copy_number = [&](const std::byte* from, int to) INLINED {
        std::byte* numbers = block.side + Codes::kScalesAt;
        if (weights.encoding.scale_format == Format::f32) store(numbers + 4 * to, load<uint32_t>(from + 4 * index));
        else store(numbers + 2 * to, load<uint16_t>(from + 2 * index));
    };
    copy_number(row.scales, column);
    if (row.offsets) copy_number(row.offsets, kPanel + column);
}

// Packs rows that are already quantised. Padding keeps the zeros of new memory.
void pack_codes(const Weights& weights, int panel, const CodedRow* rows) {
    with_layout(weights.encoding.layout, [&]<int kLayout>() {
        for (int index = 0; index < weights.blocks; index++) {
            const Block block = find_block(weights, panel, index, Codes<kLayout>::kSteps);
            for (int column = 0; column < kPanel; column++)
                if (rows[column].codes) copy_codes<Codes<kLayout>>(weights, rows[column], index, column, block);
        }
    });
}

INLINE float read_number(Format format, const std::byte* at) {
    if (format == Format::f32) return load<float>(at);
    const Halves halves{load<uint16_t>(at)};
    return (format == Format::bf16 ? from_bf16(halves) : from_f16(halves))[0];
}

INLINE void read_floats(Format format, Block block, int column, float* values) {
    for (int i = 0; i < kBlock; i++) {
        if (format == Format::f32) values[i] = read_number(format, block.step(i) + 4 * column);
        else if (format == Format::f16) values[i] = read_number(format, block.f16(i, column));
        else values[i] = read_number(format, block.step(i / 2) + 4 * column + i % 2 * 2);
    }
}

// Rounds as `CodedMatrix.widen` does.
template <class Codes>
INLINE void read_codes(const Weights& weights, Block block, int column, float* values) {
    const Encoding& encoding = weights.encoding;
    auto number = [&](int index) {
        const int at = Codes::kScalesAt + index * float_bytes(encoding.scale_format);
        return read_number(encoding.scale_format, block.side + at);
    };
    const float scale = number(column);
    const float offset = encoding.offsets == Offsets::none ? 0 : number(kPanel + column);
    const float zero = encoding.offsets == Offsets::none       ? Codes::kZero
                       : encoding.offsets == Offsets::minimums ? 0
                                                               : offset;
    for (int i = 0; i < Codes::kBlockInputs; i++) {
        auto multiplier = [&](int at) {
            if constexpr (Codes::kGroups == 0) return 1.f;
            else return float(load<int8_t>(block.side + at + i / Codes::kGroupInputs * kPanel + column));
        };
        const std::byte* step = block.step(i / 4 / Codes::kStepQuads) + 4 * column;
        const int code = Codes::template read<uint32_t>(step, block.side + 4 * column, i / 4) >> (i % 4 * 8) & 255;
        const float level = float(Codes::kTable ? weights.table[code] : code) - zero;
        values[i] = level * (scale * multiplier(Codes::kMultipliersAt));
        if (encoding.offsets == Offsets::minimums) values[i] += offset * multiplier(Codes::kMinimumMultipliersAt);
    }
}

// Undoes what Tercel's own quantiser did to one block of a row.
INLINE void unrotate(const Weights& weights, int first, float* values) {
    Floats w[kBlockVectors];
    __builtin_memcpy(w, values, sizeof w);
    hadamard(w);
    for (int v = 0, i = first; v < kBlockVectors; v++, i += kLanes)
        store(values + v * kLanes, fma(w[v], load<Floats>(weights.balance + i), load<Floats>(weights.centre + i)));
}

void unpack_row(const Weights& weights, int row, float* out) {
    const Encoding& encoding = weights.encoding;
    const bool integer = encoding.format == Format::integer;
    const int block_inputs = integer ? kLayouts[encoding.layout].block : kBlock;
    const int steps = block_bytes(encoding).steps / kStepBytes;
    const int column = row % kPanel;
    for (int first = 0; first < weights.inputs; first += block_inputs) {
        const Block block = find_block(weights, row / kPanel, first / block_inputs, steps);
        float values[kLongestBlock];
        if (!integer) read_floats(encoding.format, block, column, values);
        else
            with_layout(encoding.layout,
                        [&]<int kLayout>() { read_codes<Codes<kLayout>>(weights, block, column, values); });
        if (encoding.rotated) unrotate(weights, first, values);
        for (int i = first; i < min(first + block_inputs, weights.inputs); i++)
            out[weights.order ? weights.order[i] : i] = values[i - first];
    }
}
