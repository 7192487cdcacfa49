// AMX's tile registers. Two paths include this, after avx512.h.

constexpr int kTileRows = 16;

// Four registers are for sums, then two for activations and two for weights. They are not renamed, so neighbouring
// products use different ones.
constexpr int kActivationTile = 4;
constexpr int kWeightTile = 6;

struct alignas(64) RegisterShapes {
    uint8_t palette = 1, reserved[15] = {};
    uint16_t row_bytes[16] = {};
    uint8_t rows[16] = {};
};

#include "instructions/amx.h"

// Shapes the registers for products over so many bytes of a row of activations, and clears them.
INLINE void shape_registers(int depth) {
    RegisterShapes shapes;
    UNROLL
    for (int tile = 0; tile < 8; tile++) {
        shapes.row_bytes[tile] = tile >= kActivationTile && tile < kWeightTile ? depth : sizeof(Ints);
        shapes.rows[tile] = tile >= kWeightTile ? depth / 4 : kTileRows;
    }
    configure_registers(shapes);
}
