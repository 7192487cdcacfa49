// Where weights, activations and the KV cache live.
#pragma once

#include <cstddef>
#include <memory>

namespace tercel {

// Zeroed memory that costs nothing until it is touched, in huge pages where the system grants them.
class Mapping {
public:
    explicit Mapping(size_t bytes);
    Mapping(const Mapping&) = delete;
    ~Mapping();

    std::byte* data() const { return data_; }
    size_t size() const { return size_; }

private:
    void* base_;
    std::byte* data_;
    size_t size_, mapped_;
};

// Lays matrices end to end, so that small ones share huge pages.
class Arena {
public:
    std::shared_ptr<std::byte> allocate(size_t bytes);

private:
    std::shared_ptr<Mapping> chunk_;
    size_t used_ = 0;
};

// Uninitialised, aligned to a cache line, and recycled, so that a model pass causes no page faults.
class Buffer {
public:
    explicit Buffer(size_t bytes);
    Buffer(Buffer&& other) noexcept : data_(other.data_), size_class_(other.size_class_) { other.data_ = nullptr; }
    ~Buffer();

    template <class T>
    T* as() const {
        return static_cast<T*>(data_);
    }

private:
    void* data_;
    int size_class_;
};

struct Tensor {
    Tensor(int rows, int width) : rows(rows), width(width), buffer(sizeof(float) * rows * width) {}
    float* row(int index) const { return buffer.as<float>() + size_t(index) * width; }

    int rows, width;
    Buffer buffer;
};

}  // namespace tercel
