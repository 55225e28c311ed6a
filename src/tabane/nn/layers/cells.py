"""One step of a recurrent network: the arithmetic that cells and layers share, and RNNCell, GRUCell and LSTMCell."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tabane.ir.errors import DTypeError, ShapeError
from tabane.ir.types import FLOATS, DType, Shape
from tabane.nn import init
from tabane.nn.functional.arguments import wide
from tabane.nn.layers.basic import blank
from tabane.nn.module import Module
from tabane.tensors import functions as ops
from tabane.tensors.compile import compile
from tabane.tensors.core import Tensor
from tabane.tensors.dtypes import common_dtype
from tabane.tensors.variables import Parameter

State = Sequence[Tensor]  # h, and for an LSTM also c


class Rule(NamedTuple):
    """A kind of cell. `update` gives the next state from the input's share of the gates, h's share, and the state."""

    gates: int
    states: tuple[str, ...]
    update: Callable[..., State]


def _elman(activation: Callable[[Tensor], Tensor], from_x: Tensor, from_h: Tensor, h: Tensor) -> State:
    return [activation(from_x + from_h)]


def _gru(from_x: Tensor, from_h: Tensor, h: Tensor) -> State:
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = ops.split(from_x, 3, -1), ops.split(from_h, 3, -1)
    new = ops.tanh(x_new + ops.sigmoid(x_reset + h_reset) * h_new)
    return [new + ops.sigmoid(x_keep + h_keep) * (h - new)]


def _lstm(from_x: Tensor, from_h: Tensor, h: Tensor, c: Tensor) -> State:
    admit, keep, new, show = ops.split(from_x + from_h, 4, -1)
    c = ops.sigmoid(keep) * c + ops.sigmoid(admit) * ops.tanh(new)
    return [ops.sigmoid(show) * ops.tanh(c), c]


GRU_RULE, LSTM_RULE = Rule(3, ("h",), _gru), Rule(4, ("h", "c"), _lstm)


def elman_rule(nonlinearity: str) -> Rule:
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f"an RNN's nonlinearity must be 'tanh' or 'relu', got {nonlinearity!r}.")
    return Rule(1, ("h",), functools.partial(_elman, ops.tanh if nonlinearity == "tanh" else ops.relu))


class Recurrent(Module):
    """What cells and layers share. Each holds one or more sets of weights, told apart by a suffix of their names.

    With 16-bit weights only the products are narrow: the gates, and the state within one call, are float32.
    """

    proj_size: int = 0

    def __init__(self, input_size: int, hidden_size: int, bias: bool) -> None:
        self._check_count("input_size", input_size, 0)
        self._check_count("hidden_size", hidden_size, 1)
        self._check_flag("bias", bias)
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias

    @property
    def _rule(self) -> Rule:
        raise NotImplementedError

    @property
    def _output_size(self) -> int:
        return self.proj_size or self.hidden_size

    def _check_count(self, name: str, value: Any, least: int) -> None:
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"{type(self).__name__} needs an integer for {name}, got {value!r}.")
        if value < least:
            raise ValueError(f"{type(self).__name__} needs {name} to be {least} or more, got {value}.")

    def _check_flag(self, name: str, value: Any) -> None:
        if value not in (True, False):
            raise TypeError(f"{type(self).__name__} needs True or False for {name}, got {value!r}.")

    def _add_weights(self, suffix: str, inputs: int, device: Any, dtype: Any) -> None:
        rows = self._rule.gates * self.hidden_size
        setattr(self, f"weight_ih{suffix}", blank((rows, inputs), dtype, device))
        setattr(self, f"weight_hh{suffix}", blank((rows, self._output_size), dtype, device))
        for name in ("bias_ih", "bias_hh"):
            setattr(self, name + suffix, blank(rows, dtype, device) if self.bias else None)
        if self.proj_size:
            setattr(self, f"weight_hr{suffix}", blank((self.proj_size, self.hidden_size), dtype, device))

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.hidden_size)
        for parameter in self.parameters(recurse=False):
            init.uniform_(parameter, -bound, bound)

    def _floats(self, what: str, given: Any, weight: Tensor) -> Tensor:
        x = ops.asarray(given, device=weight.device)
        if x.dtype not in FLOATS:
            raise DTypeError(
                f"{type(self).__name__} needs floats for {what}, got {x.dtype}; "
                "look ids up with nn.Embedding, or convert with astype."
            )
        return x

    def _first_state(self, hx: Any, lead: Shape, x: Tensor) -> State:
        """`hx`, or zeros, as parts of shape (*lead, width)."""
        name, parts = type(self).__name__, self._rule.states
        shapes = [(*lead, self._output_size), (*lead, self.hidden_size)][: len(parts)]
        if hx is None:
            return [wide(ops.zeros(shape, x.dtype, x.device)) for shape in shapes]
        if len(parts) > 1 and not (isinstance(hx, tuple | list) and len(hx) == len(parts)):
            raise TypeError(f"{name} needs its state as a pair (h, c), of shapes {shapes[0]} and {shapes[1]}.")
        state = [self._floats(part, given, x) for part, given in zip(parts, hx if len(parts) > 1 else [hx])]
        for part, given, shape in zip(parts, state, shapes):
            if given.shape != shape:
                raise ShapeError(f"{name} needs {part} of shape {shape} for an input of {x.shape}, got {given.shape}.")
        return [wide(given).astype(wide(x).dtype) for given in state]

    def _input(self, given: Any, suffix: str) -> Tensor:
        """`given` in the dtype of the results, which is the wider of its own and the weights'."""
        weight = getattr(self, f"weight_ih{suffix}")
        x = self._floats("its input", given, weight)
        return x.astype(common_dtype((x.dtype, weight.dtype), (), x.dtype))

    def _step(self, suffix: str, state: State, x: Tensor) -> State:
        def linear(name: str, operand: Tensor) -> Tensor:
            product = wide(operand.astype(x.dtype) @ getattr(self, f"weight_{name}{suffix}").T)
            bias = getattr(self, f"bias_{name}{suffix}", None)
            return product if bias is None else product + bias

        h, *rest = self._rule.update(linear("ih", x), linear("hh", state[0]), *state)
        return [linear("hr", h) if self.proj_size else h, *rest]

    @staticmethod
    def _returned(state: State, dtype: DType) -> Any:
        parts = tuple(part.astype(dtype) for part in state)
        return parts if len(parts) > 1 else parts[0]


class _Cell(Recurrent):
    weight_ih: Parameter
    weight_hh: Parameter
    bias_ih: Parameter | None
    bias_hh: Parameter | None

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        self._add_weights("", input_size, device, dtype)
        self.reset_parameters()

    @compile
    def forward(self, input: Any, hx: Any = None) -> Any:
        """The next state, from an input ([N,] input_size) and a state ([N,] hidden_size), by default zeros."""
        x = self._input(input, "")
        if x.ndim not in (1, 2) or x.shape[-1] != self.input_size:
            raise ShapeError(f"{type(self).__name__} needs an input ([N,] {self.input_size}), got {x.shape}.")
        return self._returned(self._step("", self._first_state(hx, x.shape[:-1], x), x), x.dtype)


class RNNCell(_Cell):
    """h = tanh(W_ih x + b_ih + W_hh h + b_hh), or the same with relu. All start uniform in ±1/√hidden_size."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        self.nonlinearity = nonlinearity
        super().__init__(input_size, hidden_size, bias, device, dtype)

    @property
    def _rule(self) -> Rule:
        return elman_rule(self.nonlinearity)


class GRUCell(_Cell):
    """A gated recurrent unit. Its weights' rows are the reset gate, the update gate and the candidate, in that order.

    The reset gate acts after the product with h, bias included.
    """

    _rule = GRU_RULE


class LSTMCell(_Cell):
    """Long short-term memory, whose state is (h, c). Its weights' rows are the input, forget, cell and output gates."""

    _rule = LSTM_RULE
