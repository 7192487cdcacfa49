// Which instruction-set paths this CPU can run.
#pragma once

#include <vector>

#include "kernels.h"

namespace tercel {

// Best first.
std::vector<Kernels> usable_paths();

inline Kernels with_products(Kernels kernels, const Products& products) {
    kernels.name = products.name;
    kernels.staged_bytes = products.staged_bytes;
    kernels.stage_row = products.stage_row;
    kernels.multiply = products.multiply;
    return kernels;
}

}  // namespace tercel
