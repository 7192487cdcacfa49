// Operations on activations alone: moving values about, and arithmetic on single values.
#pragma once

#include <span>
#include <vector>

#include "machine.h"

namespace tercel {

Tensor new_tensor(int64_t rows, int64_t width);

Tensor take(Machine&, const Tensor& x, std::span<const int64_t> rows);
Tensor concat(Machine&, std::span<const Tensor* const> parts, int64_t axis);
std::vector<Tensor> split(Machine&, const Tensor& x, std::span<const int64_t> widths);
Tensor reshape(Machine&, const Tensor& x, int64_t width);

Tensor scale(Machine&, const Tensor& x, float factor);
Tensor add(Machine&, const Tensor& a, const Tensor& b);
Tensor swiglu(Machine&, const Tensor& gates, const Tensor& partners);
Tensor geglu(Machine&, const Tensor& x);
Tensor clamped_swiglu(Machine&, const Tensor& x, float limit, float alpha);
Tensor sigmoid_gate(Machine&, const Tensor& x, const Tensor& gates);
Tensor soft_cap(Machine&, const Tensor& x, float cap);

}  // namespace tercel
