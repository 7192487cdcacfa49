// The product of activations and a packed matrix, split into tasks.
#pragma once

#include "matrix.h"

namespace tercel {

Tensor linear(Machine&, const Tensor& x, const Matrix&, const Norm*, const Tensor* residual);

}  // namespace tercel
