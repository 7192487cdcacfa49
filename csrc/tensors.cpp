#include "tensors.h"

#include <algorithm>
#include <functional>

#include "check.h"

namespace tercel {
namespace {

// Makes a tensor by calling fill(row, values) for each of its rows.
template <class Fill>
Tensor computed(Machine& machine, int64_t rows, int64_t width, Fill fill) {
    Tensor out = new_tensor(rows, width);
    machine.for_rows(out.rows, width, [&](int row, int) { fill(row, out.row(row)); });
    return out;
}

// The same for rows that cost about a copy, of which a task takes more.
template <class Fill>
Tensor copied(Machine& machine, int64_t rows, int64_t width, Fill fill) {
    constexpr int kSpeed = 8;
    Tensor out = new_tensor(rows, width);
    machine.for_rows(out.rows, width / kSpeed, [&](int row, int) { fill(row, out.row(row)); });
    return out;
}

}  // namespace

Tensor new_tensor(int64_t rows, int64_t width) {
    return Tensor(bounded(rows, 0, kSizeLimit, "the row count"), bounded(width, 0, kSizeLimit, "the width"));
}

Tensor take(Machine& machine, const Tensor& x, std::span<const int64_t> rows) {
    for (int64_t row : rows) bounded(row, 0, x.rows, "row");
    return copied(machine, rows.size(), x.width,
                  [&](int row, float* out) { std::copy_n(x.row(int(rows[row])), x.width, out); });
}

Tensor concat(Machine& machine, std::span<const Tensor* const> parts, int64_t axis) {
    const bool stacked = bounded(axis, 0, 2, "axis") == 0;
    require(!parts.empty(), "there is nothing to concatenate");
    std::vector<int64_t> starts{0};
    for (const Tensor* part : parts) {
        require(part, "None is not a tensor");
        if (stacked) require_equal(part->width, parts[0]->width, "a part's width");
        else require_equal(part->rows, parts[0]->rows, "a part's row count");
        starts.push_back(starts.back() + (stacked ? part->rows : part->width));
    }
    if (!stacked) {
        return copied(machine, parts[0]->rows, starts.back(), [&](int row, float* out) {
            for (const Tensor* part : parts) out = std::copy_n(part->row(row), part->width, out);
        });
    }
    return copied(machine, starts.back(), parts[0]->width, [&](int row, float* out) {
        const size_t part = std::ranges::upper_bound(starts, row) - starts.begin() - 1;
        std::copy_n(parts[part]->row(int(row - starts[part])), parts[part]->width, out);
    });
}

std::vector<Tensor> split(Machine& machine, const Tensor& x, std::span<const int64_t> widths) {
    std::vector<Tensor> parts;
    int first = 0;
    for (int64_t width : widths) {
        bounded(width, 0, x.width - first + 1, "a part's width");
        parts.push_back(
            copied(machine, x.rows, width, [&](int row, float* out) { std::copy_n(x.row(row) + first, width, out); }));
        first += int(width);
    }
    require_equal(first, x.width, "the sum of the widths");
    return parts;
}

Tensor reshape(Machine& machine, const Tensor& x, int64_t width) {
    const int64_t size = int64_t(x.rows) * x.width;
    require(size % bounded(width, 1, kSizeLimit, "the width") == 0, "the width must divide the number of values");
    return copied(machine, size / width, width,
                  [&](int row, float* out) { std::copy_n(x.row(0) + row * width, width, out); });
}

Tensor scale(Machine& machine, const Tensor& x, float factor) {
    return copied(machine, x.rows, x.width, [&](int row, float* out) {
        std::transform(x.row(row), x.row(row + 1), out, [factor](float value) { return value * factor; });
    });
}

Tensor add(Machine& machine, const Tensor& a, const Tensor& b) {
    require_equal(b.rows, a.rows, "the second term's row count");
    require_equal(b.width, a.width, "the second term's width");
    return copied(machine, a.rows, a.width, [&](int row, float* out) {
        std::transform(a.row(row), a.row(row + 1), b.row(row), out, std::plus());
    });
}

Tensor swiglu(Machine& machine, const Tensor& gates, const Tensor& partners) {
    require(gates.rows == partners.rows && gates.width == partners.width, "a row needs as many gates as partners");
    return computed(machine, gates.rows, gates.width, [&](int row, float* out) {
        machine.kernels.swiglu(gates.row(row), partners.row(row), gates.width, out);
    });
}

Tensor geglu(Machine& machine, const Tensor& x) {
    require(x.width % 2 == 0, "a row needs as many gates as partners");
    const int width = x.width / 2;
    return computed(machine, x.rows, width,
                    [&](int row, float* out) { machine.kernels.geglu(x.row(row), x.row(row) + width, width, out); });
}

Tensor clamped_swiglu(Machine& machine, const Tensor& x, float limit, float alpha) {
    require(x.width % 2 == 0, "a row needs as many gates as partners");
    const int width = x.width / 2;
    return computed(machine, x.rows, width, [&](int row, float* out) {
        machine.kernels.clamped_swiglu(x.row(row), x.row(row) + width, width, limit, alpha, out);
    });
}

Tensor sigmoid_gate(Machine& machine, const Tensor& x, const Tensor& gates) {
    require_equal(gates.rows, x.rows, "the gates' row count");
    if (gates.width != 1) require_equal(gates.width, x.width, "the gates' width");
    return computed(machine, x.rows, x.width, [&](int row, float* out) {
        machine.kernels.sigmoid_gate(x.row(row), x.width, gates.row(row), gates.width == 1, out);
    });
}

Tensor soft_cap(Machine& machine, const Tensor& x, float cap) {
    return computed(machine, x.rows, x.width,
                    [&](int row, float* out) { machine.kernels.soft_cap(x.row(row), x.width, cap, out); });
}

}  // namespace tercel
