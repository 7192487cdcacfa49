#include "machine.h"

#include <algorithm>
#include <chrono>
#include <cstring>

#include "check.h"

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
Kernels avx512_with(const Products& products) {
    Kernels kernels = kAvx512;
    kernels.name = products.name;
    kernels.staged_bytes = products.staged_bytes;
    kernels.stage_row = products.stage_row;
    kernels.multiply = products.multiply;
    return kernels;
}

// Linux lets a process use the tile registers only once it has asked.
bool may_use_amx() {
#ifdef __linux__
    constexpr unsigned kTilesAndInt8 = 3 << 24;
    constexpr int kRequestPermission = 0x1023;
    constexpr int kTileData = 18;
    unsigned eax, ebx, ecx;
    unsigned edx = 0;
    __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx);
    return (edx & kTilesAndInt8) == kTilesAndInt8 && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
    return false;
#endif
}

bool is_zen5_or_later() {
    constexpr unsigned kZen5Family = 0x1a;
    unsigned ebx, ecx, edx;
    unsigned eax = 0;
    __get_cpuid(1, &eax, &ebx, &ecx, &edx);
    const unsigned family = (eax >> 8 & 0xf) + (eax >> 20 & 0xff);
    return __builtin_cpu_is("amd") && family >= kZen5Family;
}
#endif

std::vector<const Kernels*> usable_paths() {
    std::vector<const Kernels*> paths;
#if defined(__x86_64__)
    unsigned eax, ebx, edx;
    unsigned ecx = 0;
    __get_cpuid(1, &eax, &ebx, &ecx, &edx);
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (ecx & bit_F16C);
    bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                  __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
                  __builtin_cpu_supports("avx512vnni");
    bool bf16 = avx512 && __builtin_cpu_supports("avx512bf16");
    static const Kernels with_amx = avx512_with(kAmx);
    static const Kernels with_bf16 = avx512_with(kAvx512Bf16);
    if (bf16 && may_use_amx()) paths.push_back(&with_amx);
    if (bf16 && is_zen5_or_later()) paths.insert(paths.end(), {&kAvx512Zen5, &with_bf16});
    else if (bf16) paths.insert(paths.end(), {&with_bf16, &kAvx512Zen5});
    if (avx512) paths.push_back(&kAvx512);
    if (avx2) paths.push_back(&kAvx2);
#elif defined(__aarch64__) && defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) paths.push_back(&kNeon);
#elif defined(__aarch64__) && defined(__APPLE__)
    paths.push_back(&kNeon);
#endif
    paths.push_back(&kPortable);
    return paths;
}

const Kernels& find_path(const std::string& name) {
    for (const Kernels* path : usable_paths())
        if (name == path->name) return *path;
    throw InvariantError("this CPU cannot run the instruction set " + name);
}

}  // namespace

std::vector<std::string> instruction_sets() {
    std::vector<std::string> names;
    for (const Kernels* path : usable_paths()) names.push_back(path->name);
    return names;
}

Machine::Machine(int threads, const std::string& instruction_set)
    : kernels(find_path(instruction_set)), pool(bounded(threads, 1, 4097, "the thread count")) {}

double read_rate(Machine& machine) {
    constexpr size_t kChunk = 2 << 20;
    constexpr size_t kChunks = 512;
    Mapping memory(kChunk * kChunks);
    machine.pool.run(kChunks, [&](int chunk, int) { std::memset(memory.data() + chunk * kChunk, 1, kChunk); });
    double best = 0;
    // Many short trials, so that some meet no other load. Each reads the quarter that was read longest ago.
    constexpr size_t kTrialChunks = kChunks / 4;
    for (size_t repeat = 0, trial = 0; repeat < 6; repeat++) {
        for (int streams : {1, 2, 4}) {
            for (int distance : {0, 512, 2048, 8192}) {
                const std::byte* quarter = memory.data() + trial++ % 4 * kTrialChunks * kChunk;
                auto start = std::chrono::steady_clock::now();
                machine.pool.run(kTrialChunks, [&](int chunk, int) {
                    machine.kernels.read(quarter + chunk * kChunk, kChunk, streams, distance);
                });
                std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
                best = std::max(best, double(kTrialChunks * kChunk) / time.count());
            }
        }
    }
    return best;
}

}  // namespace tercel
