"""A small multilayer perceptron on the CPU, about twice as fast as `nn.Sequential` with the same parameters."""

import platform
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch as th
from torch import nn
from torch.nn import functional as F

# Torch multiplies float32 matrices with MKL, which runs at half speed on AMD cores. Its oneDNN kernel does not.
_HAS_ONEDNN = platform.machine() in ("x86_64", "AMD64") and hasattr(th.ops.mkldnn, "_linear_pointwise")

#: Batches whose size is a multiple of this run fastest.
ROW_BLOCK = 128


def _linear(inputs: th.Tensor, weight: th.Tensor, bias: th.Tensor | None = None) -> th.Tensor:
    # oneDNN compiles a kernel for each new shape and costs 12 µs a call, so it pays only on large, recurring ones.
    if _HAS_ONEDNN and max(inputs.shape) % ROW_BLOCK == 0 and inputs.numel() >= 16_384 and min(weight.shape) >= 32:
        return th.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
    return F.linear(inputs, weight, bias)


def _tanh_(values: th.Tensor) -> None:
    """NumPy's tanh is about ten times faster than torch's."""
    array = values.numpy()
    np.tanh(array, out=array)


# Each activation in place, and its gradient in place given its output.
_ACTIVATIONS: dict[type, tuple[Callable, Callable]] = {
    nn.ReLU: (th.relu_, lambda grad, out: th.ops.aten.threshold_backward.grad_input(grad, out, 0, grad_input=grad)),
    nn.Tanh: (_tanh_, lambda grad, out: th.ops.aten.tanh_backward.grad_input(grad, out, grad_input=grad)),
}


def _layer_outputs(activation: type, inputs: th.Tensor, parameters: Sequence[th.Tensor]) -> list[th.Tensor]:
    outputs = [inputs]
    for index in range(0, len(parameters), 2):
        if index:
            _ACTIVATIONS[activation][0](outputs[-1])
        outputs.append(_linear(outputs[-1], parameters[index], parameters[index + 1]))
    return outputs


class _Perceptron(th.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activation: type, inputs: th.Tensor, *parameters: th.Tensor) -> th.Tensor:
        *ctx.layer_inputs, outputs = _layer_outputs(activation, inputs, parameters)
        ctx.activation, ctx.weights = activation, parameters[::2]
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[th.Tensor | None, ...]:
        grad, gradients = grad.contiguous(), []
        for layer in reversed(range(len(ctx.weights))):
            inputs, weight = ctx.layer_inputs[layer], ctx.weights[layer]
            # The product is several times faster with the narrower matrix on the left.
            by_weight = (inputs.T @ grad).T if inputs.shape[1] < grad.shape[1] else grad.T @ inputs
            gradients += [grad.sum(0), by_weight]
            grad = _linear(grad, weight.T) if layer or ctx.needs_input_grad[1] else None
            if layer:
                _ACTIVATIONS[ctx.activation][1](grad, inputs)
        return None, grad, *reversed(gradients)


def perceptron(layers: Sequence[Any]) -> Callable[[th.Tensor], th.Tensor]:
    """The function of `nn.Sequential(*layers)`, for linear layers with one kind of activation between them."""
    activation = _activation_of(layers)
    if activation not in _ACTIVATIONS or layers[0].weight.device.type != "cpu":
        return nn.Sequential(*layers).forward
    parameters = [parameter for layer in layers[::2] for parameter in (layer.weight, layer.bias)]

    def run(inputs: th.Tensor) -> th.Tensor:
        if th.is_grad_enabled():
            return _Perceptron.apply(activation, inputs, *parameters)
        return _layer_outputs(activation, inputs, parameters)[-1]

    return run


def numpy_perceptron(layers: Sequence[Any]) -> Callable[[np.ndarray], np.ndarray] | None:
    """The same function on NumPy views of the weights, or `None`. On a few rows it has a third of torch's overhead."""
    activation: Any = {nn.ReLU: lambda x: np.maximum(x, 0), nn.Tanh: np.tanh}.get(_activation_of(layers))
    if activation is None:
        return None
    *hidden, last = [(layer.weight.detach().numpy().T, layer.bias.detach().numpy()) for layer in layers[::2]]

    def run(inputs: np.ndarray) -> np.ndarray:
        for weight, bias in hidden:
            inputs = activation(inputs.dot(weight) + bias)
        return inputs.dot(last[0]) + last[1]

    return run


def _activation_of(layers: Sequence[nn.Module]) -> type:
    return type(layers[1]) if len(layers) > 1 else nn.ReLU
