// Bounds and shape checks. Python sees a failed one as an InvariantError.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace tercel {

struct InvariantError : std::logic_error {
    using std::logic_error::logic_error;
};

inline void require(bool holds, const char* message) {
    if (!holds) throw InvariantError(message);
}

inline void require_equal(int64_t value, int64_t expected, const char* what) {
    if (value != expected)
        throw InvariantError(what + (" is " + std::to_string(value)) + ", not " + std::to_string(expected));
}

// Returns the value, or throws if it is outside [low, high).
inline int bounded(int64_t value, int64_t low, int64_t high, const char* what) {
    if (value < low || value >= high) {
        throw InvariantError(what + (" " + std::to_string(value)) + " is outside [" + std::to_string(low) + ", " +
                             std::to_string(high) + ")");
    }
    return int(value);
}

constexpr int64_t kSizeLimit = 1 << 24;  // on any one dimension, so that sums and small multiples fit an int

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

}  // namespace tercel
