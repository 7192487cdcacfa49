#include "paths.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace tercel {
namespace {

#if defined(__x86_64__)
struct Leaf {
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

// Not every compiler's __builtin_cpu_supports knows every feature.
Leaf cpuid(unsigned number, unsigned subleaf = 0) {
    Leaf leaf;
    __get_cpuid_count(number, subleaf, &leaf.eax, &leaf.ebx, &leaf.ecx, &leaf.edx);
    return leaf;
}

constexpr unsigned kAvxVnniBit = 1 << 4;
constexpr unsigned kAmxBf16Bit = 1 << 22;
constexpr unsigned kAmxTilesAndInt8Bits = 3 << 24;

// Linux lets a process use the tile registers only once it has asked.
bool may_use_amx() {
#ifdef __linux__
    constexpr int kRequestPermission = 0x1023;
    constexpr int kTileData = 18;
    return (cpuid(7).edx & kAmxTilesAndInt8Bits) == kAmxTilesAndInt8Bits &&
           syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
    return false;
#endif
}

bool is_zen5_or_later() {
    constexpr unsigned kZen5Family = 0x1a;
    const unsigned signature = cpuid(1).eax;
    const unsigned family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
    return __builtin_cpu_is("amd") && family >= kZen5Family;
}
#endif

}  // namespace

std::vector<Kernels> usable_paths() {
    std::vector<Kernels> paths;
#if defined(__x86_64__)
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (cpuid(1).ecx & bit_F16C);
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
                        __builtin_cpu_supports("avx512vnni");
    const bool bf16 = avx512 && __builtin_cpu_supports("avx512bf16");
    const bool amx = bf16 && may_use_amx();
    const Kernels with_bf16 = with_products(kAvx512, kAvx512Bf16);
    if (amx && (cpuid(7).edx & kAmxBf16Bit)) paths.push_back(with_products(kAvx512, kAmxBf16));
    if (amx) paths.push_back(with_products(kAvx512, kAmx));
    if (bf16 && is_zen5_or_later()) paths.insert(paths.end(), {kAvx512Zen5, with_bf16});
    else if (bf16) paths.insert(paths.end(), {with_bf16, kAvx512Zen5});
    if (avx512) paths.push_back(kAvx512);
    if (avx2 && (cpuid(7, 1).eax & kAvxVnniBit)) paths.push_back(kAvxVnni);
    if (avx2) paths.push_back(kAvx2);
#elif defined(__aarch64__) && defined(__linux__)
    constexpr unsigned long kI8mmBit = 1 << 13;  // older headers lack HWCAP2_I8MM
    const bool neon = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
    if (neon && (getauxval(AT_HWCAP2) & kI8mmBit)) paths.push_back(with_products(kNeon, kNeonI8mm));
    if (neon) paths.push_back(kNeon);
#elif defined(__aarch64__) && defined(__APPLE__)
    paths.push_back(kNeon);
#endif
    paths.push_back(kPortable);
    return paths;
}

}  // namespace tercel
