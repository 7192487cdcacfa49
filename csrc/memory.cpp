#include "memory.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <mutex>
#include <vector>

#include "check.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace tercel {
namespace {

constexpr size_t kHugePage = 2 << 20;
constexpr size_t kChunkBytes = 256 << 20;
constexpr size_t kLargestRecycled = 256 << 20;
constexpr size_t kRecycledBytes = 96 << 20;     // holds the activations of a long prefill chunk
constexpr size_t kRecycledPerThread = 8 << 20;  // more threads serve larger models and batches

// AddressSanitizer knows only where malloc's blocks end, so it is told which other bytes nobody may touch.
#ifdef __SANITIZE_ADDRESS__
constexpr bool kSanitized = true;
void poison(const void* data, size_t bytes) { ASAN_POISON_MEMORY_REGION(data, bytes); }
void unpoison(const void* data, size_t bytes) { ASAN_UNPOISON_MEMORY_REGION(data, bytes); }
#else
constexpr bool kSanitized = false;
void poison(const void*, size_t) {}
void unpoison(const void*, size_t) {}
#endif
constexpr size_t kRedZone = kSanitized ? 16 << 10 : 0;  // after each matrix

struct Recycler {
    std::mutex mutex;
    std::vector<void*> spare[64];  // by the logarithm of the size
    size_t bytes = 0;
    size_t limit = kRecycledBytes;
};

Recycler& recycler() {
    static Recycler& instance = *new Recycler;  // never destroyed: tensors may outlive static objects
    return instance;
}

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
    madvise(data, bytes, MADV_HUGEPAGE);
#endif
}

}  // namespace

Mapping::Mapping(size_t bytes) : size_(bytes), mapped_(bytes + kHugePage) {
    base_ = mmap(nullptr, mapped_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (base_ == MAP_FAILED) throw std::bad_alloc();
    data_ = reinterpret_cast<std::byte*>(round_up(reinterpret_cast<intptr_t>(base_), kHugePage));
    advise_huge_pages(data_, bytes);
    poison(base_, mapped_);
    unpoison(data_, bytes);
}

Mapping::~Mapping() {
    unpoison(base_, mapped_);
    munmap(base_, mapped_);
}

// Containers often forbid the call. Pages then lie where they are first touched, which for weights is mostly the same.
void Mapping::place_on([[maybe_unused]] std::span<const int> nodes) const {
#ifdef SYS_mbind
    constexpr int kPreferred = 1;
    constexpr int kInterleave = 3;
    uint64_t mask[kMaxNodes / 64] = {};
    for (int node : nodes) {
        if (node == kAnyNode) return;
        mask[node / 64] |= uint64_t(1) << node % 64;
    }
    syscall(SYS_mbind, data_, size_, nodes.size() == 1 ? kPreferred : kInterleave, mask, kMaxNodes + 1, 0);
#endif
}

std::shared_ptr<std::byte> Arena::allocate(size_t bytes) {
    if (!chunk_ || used_ + bytes > chunk_->size()) {
        chunk_ = std::make_shared<Mapping>(std::max(bytes, kChunkBytes));
        chunk_->place_on({&node_, 1});
        used_ = 0;
        poison(chunk_->data(), chunk_->size());
    }
    std::byte* data = chunk_->data() + used_;
    used_ += round_up(bytes, 64) + kRedZone;
    unpoison(data, bytes);
    // The chunk lives as long as any of its matrices, but each gives its own whole pages back.
    return {data, [chunk = chunk_, bytes](std::byte* start) {
                poison(start, bytes);
                intptr_t page = sysconf(_SC_PAGESIZE);
                intptr_t address = reinterpret_cast<intptr_t>(start);
                intptr_t first = round_up(address, page);
                intptr_t end = (address + intptr_t(bytes)) / page * page;
                if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_DONTNEED);
            }};
}

Buffer::Buffer(size_t bytes) : size_class_(std::bit_width(std::max<size_t>(bytes, 256) - 1)) {
    const size_t size = size_t(1) << size_class_;
    Recycler& pool = recycler();
    std::lock_guard lock(pool.mutex);
    if (std::vector<void*>& spare = pool.spare[size_class_]; !spare.empty()) {
        data_ = spare.back();
        spare.pop_back();
        pool.bytes -= size;
        return;
    }
    data_ = std::aligned_alloc(size >= kHugePage ? kHugePage : 128, size);
    if (!data_) throw std::bad_alloc();
    if (size >= kHugePage) advise_huge_pages(data_, size);
    poison(as<std::byte>() + bytes, size - bytes);
}

Buffer::~Buffer() {
    const size_t size = size_t(1) << size_class_;
    if (!data_) return;
    Recycler& pool = recycler();
    std::lock_guard lock(pool.mutex);
    // Recycling would hide a use after free from AddressSanitizer.
    if (size > kLargestRecycled || kSanitized) {
        std::free(data_);
        return;
    }
    pool.limit = std::max(pool.limit, size + kRecycledBytes / 2);  // a large batch needs its logits in every step
    // Room is made from the largest down, so that leftovers of a prefill never crowd out the buffers of decoding.
    for (int size_class = 63; pool.bytes + size > pool.limit;) {
        if (std::vector<void*>& spare = pool.spare[size_class]; spare.empty()) {
            size_class--;
        } else {
            std::free(spare.back());
            spare.pop_back();
            pool.bytes -= size_t(1) << size_class;
        }
    }
    pool.spare[size_class_].push_back(data_);
    pool.bytes += size;
}

void Buffer::recycle_for(int threads) {
    Recycler& pool = recycler();
    std::lock_guard lock(pool.mutex);
    pool.limit = std::max(pool.limit, kRecycledPerThread * threads);
}

void Scratch::reserve(size_t floats) {
    // AddressSanitizer guards the exact size only in new buffers.
    if (floats <= floats_ && !buffers_.empty() && !kSanitized) return;
    std::vector<Buffer> larger;
    for (int thread = 0; thread < threads_; thread++) larger.emplace_back(sizeof(float) * floats);
    buffers_.swap(larger);
    floats_ = floats;
}

}  // namespace tercel
