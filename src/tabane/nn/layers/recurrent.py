"""RNN, GRU and LSTM: cells run along a sequence, in layers and in both directions."""

from __future__ import annotations

import functools
import warnings
from typing import Any

from tabane.ir.errors import ShapeError
from tabane.nn import functional as F
from tabane.nn.functional.arguments import check_probability
from tabane.nn.layers.cells import GRU_RULE, LSTM_RULE, Recurrent, Rule, State, elman_rule
from tabane.tensors import functions as ops
from tabane.tensors.compile import compile
from tabane.tensors.core import Tensor
from tabane.tensors.scan import scan


def _suffix(layer: int, direction: int) -> str:
    return f"_l{layer}_reverse" if direction else f"_l{layer}"


class _Layers(Recurrent):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool | None = None,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        self._check_count("num_layers", num_layers, 1)
        self._check_flag("batch_first", batch_first or False)
        self._check_flag("bidirectional", bidirectional)
        check_probability(f"{type(self).__name__}'s dropout", dropout)
        if dropout and num_layers == 1:
            message = f"{type(self).__name__}'s dropout acts between layers, so with num_layers=1 it does nothing."
            warnings.warn(message, stacklevel=2)
        self.num_layers, self.batch_first = num_layers, batch_first
        self.dropout, self.bidirectional = dropout, bidirectional
        for layer in range(num_layers):
            for direction in range(self._directions):
                inputs = self._directions * self._output_size if layer else input_size
                self._add_weights(_suffix(layer, direction), inputs, device, dtype)
        self.reset_parameters()

    @property
    def _directions(self) -> int:
        return 2 if self.bidirectional else 1

    @compile
    def forward(self, input: Any, hx: Any = None) -> tuple[Tensor, Any]:
        """The last layer's h at every step, with the directions side by side, and every layer's final state.

        One sequence is (length, input_size); sequences of different lengths need no padding to run together. With a
        batch axis it is (N, length, input_size) if `batch_first` is True, and (length, N, input_size) if it is False.
        A state is (num_layers · directions, [N,] hidden_size) either way, and `hx` is zeros by default.
        """
        given = self._input(input, _suffix(0, 0))
        self._check_sequence(given)
        x = self._swapped(given)
        first = self._first_state(hx, (self.num_layers * self._directions, *x.shape[1:-1]), given)
        finals: list[State] = []
        for layer in range(self.num_layers):
            if layer and self.dropout and self.training:  # in the caller's order, so that a split batch draws the same
                x = self._swapped(F.dropout(self._swapped(x), self.dropout))
            outputs = []
            for direction in range(self._directions):
                step = functools.partial(self._scanned_step, _suffix(layer, direction))
                final, output = scan(step, [part[len(finals)] for part in first], x, reverse=bool(direction))
                finals.append(final)
                outputs.append(output)
            x = ops.concat(outputs, -1)
        return self._swapped(x), self._returned([ops.stack(parts) for parts in zip(*finals)], x.dtype)

    def _scanned_step(self, suffix: str, state: State, x: Tensor) -> tuple[State, Tensor]:
        state = self._step(suffix, state, x)
        return state, state[0].astype(x.dtype)

    def _swapped(self, x: Tensor) -> Tensor:
        """From the caller's order of axes to steps first, or back."""
        return x.swapaxes(0, 1) if x.ndim == 3 and self.batch_first else x

    def _check_sequence(self, x: Tensor) -> None:
        name, width = type(self).__name__, self.input_size
        if x.ndim not in (2, 3) or x.shape[-1] != width:
            raise ShapeError(f"{name} needs an input (length, {width}), or one with a batch axis, got {x.shape}.")
        if x.ndim == 3 and self.batch_first is None:
            raise ShapeError(
                f"{name} needs batch_first= for an input of rank 3, got shape {x.shape}; construct it with "
                f"batch_first=True for (N, length, {width}), or batch_first=False for PyTorch's (length, N, {width})."
            )


class RNN(_Layers):
    """Layers of RNNCell along a sequence. `output, h = rnn(x)`; `dropout` acts between the layers."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool | None = None,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        self.nonlinearity = nonlinearity
        super().__init__(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, device=device, dtype=dtype
        )

    @property
    def _rule(self) -> Rule:
        return elman_rule(self.nonlinearity)


class GRU(_Layers):
    """Layers of GRUCell along a sequence. `output, h = gru(x)`; `dropout` acts between the layers."""

    _rule = GRU_RULE


class LSTM(_Layers):
    """Layers of LSTMCell along a sequence. `output, (h, c) = lstm(x)`; `dropout` acts between the layers.

    With `proj_size`, each step ends with a product that narrows h, and so the output, to that width.
    """

    _rule = LSTM_RULE

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool | None = None,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        self._check_count("proj_size", proj_size, 0)
        if proj_size and proj_size >= hidden_size:
            raise ValueError(f"LSTM needs a proj_size below hidden_size, got {proj_size} and {hidden_size}.")
        self.proj_size = proj_size
        super().__init__(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, device=device, dtype=dtype
        )
