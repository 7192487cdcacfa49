#include "tensors.h"

#include <algorithm>
#include <cstring>
#include <functional>

#include "check.h"

namespace tercel {

constexpr int64_t kSharedFloats = 8192;  // less than this is quicker on one thread

Tensor new_tensor(int64_t rows, int64_t width) {
    return Tensor(bounded(rows, 0, kSizeLimit, "the row count"), bounded(width, 0, kSizeLimit, "the width"));
}

Tensor take(const Tensor& x, std::span<const int64_t> rows) {
    Tensor out = new_tensor(rows.size(), x.width);
    for (int i = 0; i < out.rows; i++)
        std::memcpy(out.row(i), x.row(bounded(rows[i], 0, x.rows, "row")), x.width * sizeof(float));
    return out;
}

Tensor concat(std::span<const Tensor* const> parts, int64_t axis) {
    const bool stacked = bounded(axis, 0, 2, "axis") == 0;
    require(!parts.empty(), "there is nothing to concatenate");
    int64_t total = 0;
    for (const Tensor* part : parts) {
        require(part, "None is not a tensor");
        if (stacked) require_equal(part->width, parts[0]->width, "a part's width");
        else require_equal(part->rows, parts[0]->rows, "a part's row count");
        total += stacked ? part->rows : part->width;
    }
    Tensor out = stacked ? new_tensor(total, parts[0]->width) : new_tensor(parts[0]->rows, total);
    float* corner = out.row(0);
    for (const Tensor* part : parts) {
        for (int row = 0; row < part->rows; row++)
            std::memcpy(corner + size_t(row) * out.width, part->row(row), part->width * sizeof(float));
        corner += size_t(part->width) * (stacked ? part->rows : 1);
    }
    return out;
}

std::vector<Tensor> split(const Tensor& x, std::span<const int64_t> widths) {
    std::vector<Tensor> parts;
    int first = 0;
    for (int64_t width : widths) {
        const Tensor& part = parts.emplace_back(x.rows, bounded(width, 0, x.width - first + 1, "a part's width"));
        for (int row = 0; row < x.rows; row++) std::copy_n(x.row(row) + first, part.width, part.row(row));
        first += part.width;
    }
    require_equal(first, x.width, "the sum of the widths");
    return parts;
}

Tensor reshape(const Tensor& x, int64_t width) {
    const int64_t size = int64_t(x.rows) * x.width;
    require(size % bounded(width, 1, kSizeLimit, "the width") == 0, "the width must divide the number of values");
    Tensor out = new_tensor(size / width, width);
    std::copy_n(x.row(0), size, out.row(0));
    return out;
}

Tensor scale(const Tensor& x, float factor) {
    Tensor out(x.rows, x.width);
    std::transform(x.row(0), x.row(x.rows), out.row(0), [factor](float value) { return value * factor; });
    return out;
}

Tensor add(const Tensor& a, const Tensor& b) {
    require_equal(b.rows, a.rows, "the second term's row count");
    require_equal(b.width, a.width, "the second term's width");
    Tensor out(a.rows, a.width);
    std::transform(a.row(0), a.row(a.rows), b.row(0), out.row(0), std::plus());
    return out;
}

Tensor swiglu(Machine& machine, const Tensor& gates, const Tensor& partners) {
    require(gates.rows == partners.rows && gates.width == partners.width, "a row needs as many gates as partners");
    Tensor out(gates.rows, gates.width);
    auto one_row = [&](int row, int) {
        machine.kernels.swiglu(gates.row(row), partners.row(row), out.width, out.row(row));
    };
    machine.pool.run(out.rows, one_row, int64_t(out.rows) * out.width >= kSharedFloats);
    return out;
}

Tensor geglu(Machine& machine, const Tensor& x) {
    require(x.width % 2 == 0, "a row needs as many gates as partners");
    Tensor out(x.rows, x.width / 2);
    auto one_row = [&](int row, int) {
        machine.kernels.geglu(x.row(row), x.row(row) + out.width, out.width, out.row(row));
    };
    machine.pool.run(x.rows, one_row, int64_t(x.rows) * x.width >= kSharedFloats);
    return out;
}

Tensor clamped_swiglu(Machine& machine, const Tensor& x, float limit, float alpha) {
    require(x.width % 2 == 0, "a row needs as many gates as partners");
    Tensor out(x.rows, x.width / 2);
    auto one_row = [&](int row, int) {
        machine.kernels.clamped_swiglu(x.row(row), x.row(row) + out.width, out.width, limit, alpha, out.row(row));
    };
    machine.pool.run(x.rows, one_row, int64_t(x.rows) * x.width >= kSharedFloats);
    return out;
}

Tensor sigmoid_gate(Machine& machine, const Tensor& x, const Tensor& gates) {
    require_equal(gates.rows, x.rows, "the gates' row count");
    if (gates.width != 1) require_equal(gates.width, x.width, "the gates' width");
    Tensor out(x.rows, x.width);
    auto one_row = [&](int row, int) {
        machine.kernels.sigmoid_gate(x.row(row), x.width, gates.row(row), gates.width == 1, out.row(row));
    };
    machine.pool.run(x.rows, one_row, int64_t(x.rows) * x.width >= kSharedFloats);
    return out;
}

Tensor soft_cap(Machine& machine, const Tensor& x, float cap) {
    Tensor out(x.rows, x.width);
    auto one_row = [&](int row, int) { machine.kernels.soft_cap(x.row(row), x.width, cap, out.row(row)); };
    machine.pool.run(x.rows, one_row, int64_t(x.rows) * x.width >= kSharedFloats);
    return out;
}

}  // namespace tercel
