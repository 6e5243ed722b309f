"""A linear layer's matrix products, each by the faster of torch's two CPU libraries."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch as th
from torch import nn
from torch.nn import functional as F

# Torch multiplies float32 matrices with MKL, which runs at half speed on AMD cores. Its oneDNN kernel does not.
_HAS_ONEDNN = platform.machine() in ("x86_64", "AMD64") and hasattr(th.ops.mkldnn, "_linear_pointwise")

#: Batches whose size is a multiple of this run fastest.
ROW_BLOCK = 128


def linear(inputs: th.Tensor, weight: th.Tensor, bias: th.Tensor | None = None) -> th.Tensor:
    if _suits_onednn(inputs.shape[0], *weight.shape):
        return th.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
    return F.linear(inputs, weight, bias)


def weight_gradient(grad: th.Tensor, inputs: th.Tensor) -> th.Tensor:
    (n_rows, n_outputs), n_inputs = grad.shape, inputs.shape[1]
    if _suits_onednn(n_rows, n_outputs, n_inputs):
        return th.ops.mkldnn._linear_pointwise.default(grad.T, inputs.T, None, "none", [], "")
    # The product is several times faster with the narrower matrix on the left.
    return th.mm(inputs.T, grad).T if n_inputs < n_outputs else th.mm(grad.T, inputs)


@contextmanager
def fast_products(network: nn.Module, n_rows: int) -> Iterator[None]:
    """Within the block, those linear layers that gain from it on batches of `n_rows` use the products above."""
    stock = (layer for layer in network.modules() if type(layer) is nn.Linear and "forward" not in vars(layer))
    layers = [layer for layer in stock if layer.weight.is_cpu and _suits_onednn(n_rows, *layer.weight.shape)]
    for layer in layers:
        vars(layer)["forward"] = partial(_forward, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def _forward(layer: nn.Linear, inputs: th.Tensor) -> th.Tensor:
    plain = inputs.ndim == 2 and inputs.dtype == th.float32
    return (_Linear.apply if plain else F.linear)(inputs, layer.weight, layer.bias)


class _Linear(th.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: th.Tensor, weight: th.Tensor, bias: th.Tensor | None) -> th.Tensor:
        ctx.save_for_backward(inputs, weight)
        return linear(inputs.contiguous(), weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: th.Tensor) -> tuple[th.Tensor | None, ...]:
        (inputs, weight), needed, grad = ctx.saved_tensors, ctx.needs_input_grad, grad.contiguous()
        return (
            linear(grad, weight.T) if needed[0] else None,
            weight_gradient(grad, inputs.contiguous()) if needed[1] else None,
            grad.sum(0) if needed[2] else None,
        )


def _suits_onednn(n_rows: int, n_outputs: int, n_inputs: int) -> bool:
    """oneDNN compiles a kernel for each new shape and costs 12 µs a call, so it pays only on large, recurring ones."""
    return _HAS_ONEDNN and n_rows % ROW_BLOCK == 0 and n_rows * n_inputs >= 16_384 and min(n_outputs, n_inputs) >= 32
