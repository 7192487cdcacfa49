// A model of AMX, after the pseudocode in Intel's manual. It traps where the hardware would fault.

thread_local struct {
    bool configured = false;
    RegisterShapes shapes;
    Words rows[8][16];
} registers;

INLINE void fault_unless(bool allowed) {
    if (!allowed) __builtin_trap();
}

INLINE int rows_of(int tile) {
    fault_unless(registers.configured && registers.shapes.rows[tile] > 0);
    return registers.shapes.rows[tile];
}

INLINE int row_bytes_of(int tile) { return registers.shapes.row_bytes[tile]; }

INLINE void configure_registers(const RegisterShapes& shapes) {
    fault_unless(shapes.palette == 1);
    for (int tile = 0; tile < 16; tile++) {
        fault_unless(shapes.rows[tile] <= (tile < 8 ? 16 : 0) && shapes.row_bytes[tile] <= 64);
        fault_unless((shapes.rows[tile] == 0) == (shapes.row_bytes[tile] == 0) && shapes.row_bytes[tile] % 4 == 0);
    }
    registers = {true, shapes, {}};
}

INLINE void release_registers() { registers.configured = false; }

template <int kTile>
INLINE void load_register(const void* from, ptrdiff_t stride) {
    for (int row = 0; row < rows_of(kTile); row++)
        __builtin_memcpy(&registers.rows[kTile][row], static_cast<const char*>(from) + row * stride,
                         row_bytes_of(kTile));
}

template <int kTile>
INLINE void store_and_clear(void* to, ptrdiff_t stride) {
    for (int row = 0; row < rows_of(kTile); row++) {
        __builtin_memcpy(static_cast<char*>(to) + row * stride, &registers.rows[kTile][row], row_bytes_of(kTile));
        registers.rows[kTile][row] = Words{};
    }
}

// Replaces each word of the sums by add(word, the row of activations, the word's column, the weights).
template <int kSums, int kActivations, int kWeights, class Add>
INLINE void for_each_word(Add add) {
    static_assert(kSums != kActivations && kSums != kWeights && kActivations != kWeights);
    fault_unless(rows_of(kSums) == rows_of(kActivations) && row_bytes_of(kSums) == row_bytes_of(kWeights));
    fault_unless(row_bytes_of(kActivations) == 4 * rows_of(kWeights));
    for (int row = 0; row < rows_of(kSums); row++) {
        Words& sums = registers.rows[kSums][row];
        for (int column = 0; column < row_bytes_of(kSums) / 4; column++)
            sums[column] = add(sums[column], registers.rows[kActivations][row], column, registers.rows[kWeights]);
    }
}

template <int kSums, int kActivations, int kWeights, bool kSignedWeights>
INLINE void multiply_bytes() {
    for_each_word<kSums, kActivations, kWeights>([](uint32_t sum, const Words& x, int column, const Words* weights) {
        for (int i = 0; i < row_bytes_of(kActivations); i++) {
            const uint8_t weight = element<uint8_t>(weights[i / 4], 4 * column + i % 4);
            sum += element<int8_t>(x, i) * (kSignedWeights ? int8_t(weight) : weight);
        }
        return sum;
    });
}

// Even and odd inputs have sums of their own, which are then added to the word.
template <int kSums, int kActivations, int kWeights>
INLINE void multiply_bf16() {
    for_each_word<kSums, kActivations, kWeights>([](uint32_t word, const Words& x, int column, const Words* weights) {
        float sums[2] = {};
        for (int i = 0; i < row_bytes_of(kActivations) / 2; i++) {
            const uint16_t weight = element<uint16_t>(weights[i / 2], 2 * column + i % 2);
            sums[i % 2] = add_bf16_product(sums[i % 2], element<uint16_t>(x, i), weight);
        }
        const float total = flushed(__builtin_bit_cast(float, word)) + flushed(sums[0] + sums[1]);
        return __builtin_bit_cast(uint32_t, flushed(total));
    });
}
