"""Muon for the matrices and Adam for the rest. PyTorch's own Muon always computes in bf16, which most CPUs emulate."""

from collections.abc import Mapping

import torch
from torch import Tensor

from tercel.training.recipes import Recipe

_VECTOR_RATE = 0.005
_SQUARES_DECAY = 0.99
_WEIGHT_DECAY = 0.1
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


class Optimizer:
    """Updates the parameters. They may be in bf16, so their exact values are kept here, in float32."""

    def __init__(self, parameters: Mapping[str, Tensor], recipe: Recipe) -> None:
        self._parameters = parameters
        self._recipe = recipe
        self.state = {"steps": torch.zeros(())}
        for name, parameter in parameters.items():
            self.state[f"value/{name}"] = parameter.detach().float().clone()
            self.state[f"mean/{name}"] = torch.zeros_like(parameter, dtype=torch.float32)
            if parameter.ndim == 1:
                self.state[f"squares/{name}"] = torch.zeros_like(parameter, dtype=torch.float32)

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Apply and clear the gradients. `rate` scales the learning rates."""
        steps = int(self.state["steps"].add_(1))
        momentum = self._recipe.momentum
        matrix_rate = rate * self._recipe.matrix_rate
        for name, parameter in self._parameters.items():
            assert parameter.grad is not None
            value = self.state[f"value/{name}"]
            mean = self.state[f"mean/{name}"]
            gradient = parameter.grad.float()
            mean.lerp_(gradient, 1 - momentum)
            if parameter.ndim == 1:
                squares = self.state[f"squares/{name}"].lerp_(gradient.square(), 1 - _SQUARES_DECAY)
                scale = (squares / (1 - _SQUARES_DECAY**steps)).sqrt() + 1e-10
                value.sub_(mean / scale, alpha=rate * _VECTOR_RATE / (1 - momentum**steps))
            else:
                update = _orthogonalise(gradient.lerp_(mean, momentum).to(parameter.dtype), self._recipe)
                value.mul_(1 - matrix_rate * _WEIGHT_DECAY).sub_(update, alpha=matrix_rate)
            parameter.copy_(value)
            parameter.grad = None

    @torch.no_grad()
    def restore(self, state: Mapping[str, Tensor]) -> None:
        for name, tensor in self.state.items():
            tensor.copy_(state[name])
        for name, parameter in self._parameters.items():
            parameter.copy_(self.state[f"value/{name}"])


def _orthogonalise(matrix: Tensor, recipe: Recipe) -> Tensor:
    """Bring the singular values of each block of rows near to 1."""
    outputs, inputs = matrix.shape
    most_rows = max(recipe.block_rows, int(inputs * recipe.block_share))
    rows = max(size for size in range(1, most_rows + 1) if outputs % size == 0)
    x = matrix.view(-1, rows, inputs)
    x = x / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-20)
    a, b, c = _NEWTON_SCHULZ
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.view(outputs, inputs)
