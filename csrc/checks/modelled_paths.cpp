// Takes the place of paths.cpp where x86's newer instructions are models, which any CPU with AVX2 runs.
#include "../paths.h"

namespace tercel {

std::vector<Kernels> usable_paths() {
    return {with_products(kAvx512, kAmxBf16), with_products(kAvx512, kAmx), kAvx512Zen5, kAvxVnni, kPortable};
}

}  // namespace tercel
