// Where weights, activations and the KV cache live.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

namespace tercel {

constexpr int kAnyNode = -1;
constexpr int kMaxNodes = 1024;

// Zeroed memory that costs nothing until it is touched, in huge pages where the system grants them.
class Mapping {
public:
    explicit Mapping(size_t bytes);
    Mapping(const Mapping&) = delete;
    ~Mapping();

    std::byte* data() const { return data_; }
    size_t size() const { return size_; }

    // Asks that pages, as they are touched, go to these NUMA nodes in turn. kAnyNode leaves that to the system.
    void place_on(std::span<const int> nodes) const;

private:
    void* base_;
    std::byte* data_;
    size_t size_, mapped_;
};

// Lays matrices end to end, so that small ones share huge pages.
class Arena {
public:
    explicit Arena(int node) : node_(node) {}

    std::shared_ptr<std::byte> allocate(size_t bytes);

private:
    int node_;
    std::shared_ptr<Mapping> chunk_;
    size_t used_ = 0;
};

// Uninitialised, aligned to a cache line, and recycled, so that a model pass causes no page faults.
class Buffer {
public:
    explicit Buffer(size_t bytes);
    Buffer(Buffer&& other) noexcept : data_(other.data_), size_class_(other.size_class_) { other.data_ = nullptr; }
    ~Buffer();

    // Keeps enough spare buffers for the batches that so many threads serve.
    static void recycle_for(int threads);

    template <class T>
    T* as() const {
        return static_cast<T*>(data_);
    }

private:
    void* data_;
    int size_class_;
};

// Each thread's working memory, which lasts from one operation to the next. It lies on the node that first touches it.
class Scratch {
public:
    explicit Scratch(int threads) : threads_(threads) {}

    // Gives every thread at least this much. The contents are lost.
    void reserve(size_t floats);
    float* of(int thread) const { return buffers_[thread].as<float>(); }

private:
    int threads_;
    size_t floats_ = 0;
    std::vector<Buffer> buffers_;
};

struct Tensor {
    Tensor(int rows, int width) : rows(rows), width(width), buffer(sizeof(float) * rows * width) {}
    float* row(int index) const { return buffer.as<float>() + size_t(index) * width; }

    int rows, width;
    Buffer buffer;
};

}  // namespace tercel
