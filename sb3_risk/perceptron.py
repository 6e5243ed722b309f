"""Passes through a network's layers, from a tensor of inputs to an array of outputs and back."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_risk.products import linear, weight_gradient

# With more, NumPy's BLAS would start threads of its own.
FEW_ROWS = 60

#: Takes a loss's gradient in the outputs, and adds its gradient in each weight to that weight's `grad`.
Backward = Callable[[np.ndarray], None]


class Layers:
    """Any layers on any device, through autograd."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self._layers = layers

    def forward(self, inputs: th.Tensor) -> tuple[np.ndarray, Backward]:
        outputs = inputs
        for layer in self._layers:
            outputs = layer(outputs)

        def backward(grad: np.ndarray) -> None:
            if outputs.requires_grad:
                outputs.backward(th.from_numpy(grad).to(outputs))

        return outputs.detach().cpu().numpy(), backward

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        with th.no_grad():
            return self.forward(th.from_numpy(inputs))[0]


class Perceptron(Layers):
    """Linear layers with ReLU or tanh between them, on the CPU. At this size autograd would take half of the time."""

    def __init__(self, layers: Sequence[Any]) -> None:
        super().__init__(layers)
        self._parameters = [(layer.weight, layer.bias) for layer in layers[::2]]
        self._tensors = [(weight.detach(), bias.detach()) for weight, bias in self._parameters]
        self._transposes = [weight.T for weight, _ in self._tensors]
        self._arrays = [(weight.numpy().T, bias.numpy()) for weight, bias in self._tensors]
        self._tanh = len(layers) > 1 and type(layers[1]) is nn.Tanh

    def forward(self, inputs: th.Tensor) -> tuple[np.ndarray, Backward]:
        layer_inputs = [(inputs.detach() if inputs.requires_grad else inputs).contiguous()]
        for weight, bias in self._tensors[:-1]:
            layer_inputs.append(self._activate(linear(layer_inputs[-1], weight, bias)))
        outputs = linear(layer_inputs[-1], *self._tensors[-1]).numpy()
        return outputs, lambda grad: self._backward(inputs, layer_inputs, th.from_numpy(np.asarray(grad, np.float32)))

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        if len(inputs) > FEW_ROWS:
            return self.forward(th.from_numpy(inputs))[0]
        # On a few rows NumPy has a third of torch's overhead.
        for index, (weight, bias) in enumerate(self._arrays):
            if index:
                inputs = np.tanh(inputs) if self._tanh else np.maximum(inputs, 0)
            inputs = inputs.dot(weight) + bias
        return inputs

    def _activate(self, values: th.Tensor) -> th.Tensor:
        if not self._tanh:
            return values.relu_()
        # NumPy's tanh is about ten times faster than torch's.
        array = values.numpy()
        np.tanh(array, out=array)
        return values

    def _backward(self, first_inputs: th.Tensor, layer_inputs: list[th.Tensor], grad: th.Tensor) -> None:
        for layer in reversed(range(len(layer_inputs))):
            inputs, (weight, bias) = layer_inputs[layer], self._parameters[layer]
            add_gradient(weight, weight_gradient(grad, inputs))
            add_gradient(bias, grad.sum(0))
            if layer or first_inputs.requires_grad:
                grad = linear(grad, self._transposes[layer])
            if layer and self._tanh:
                th.ops.aten.tanh_backward.grad_input(grad, inputs, grad_input=grad)
            elif layer:
                th.ops.aten.threshold_backward.grad_input(grad, inputs, 0, grad_input=grad)
        if first_inputs.requires_grad:
            first_inputs.backward(grad)


def make_layers(layers: Sequence[Any]) -> Layers:
    """The fastest passes that are exact for `nn.Sequential(*layers)`."""
    weighted, activations = ({type(layer) for layer in layers[first::2]} for first in (0, 1))
    plain = weighted == {nn.Linear} and activations in (set(), {nn.ReLU}, {nn.Tanh})
    return Perceptron(layers) if plain and layers[0].weight.is_cpu else Layers(layers)


def add_gradient(parameter: th.Tensor, gradient: th.Tensor) -> None:
    if not parameter.requires_grad:
        return
    if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
        parameter.backward(gradient)
    else:
        parameter.grad = gradient.contiguous() if parameter.grad is None else parameter.grad + gradient
