"""`functions` and `tensor_functions`: one set of operators, for Nodes and for Tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Generic

import tabane as tb
from tabane.ir.types import Array
from tabane.nn import functional as F
from tabane.primitiv import rules
from tabane.primitiv.arguments import REALS, instance, real, unsigned, wrong_type
from tabane.primitiv.device import Device, device_or_default
from tabane.primitiv.graph import Graph, Node
from tabane.primitiv.layout import from_arrays, from_flat, stored
from tabane.primitiv.parameter import Parameter
from tabane.primitiv.rules import Rule
from tabane.primitiv.shape import ShapeLike, as_shape, dimension
from tabane.primitiv.tensor import Tensor
from tabane.primitiv.value import V, Value


class _Namespace(Generic[V]):
    def __init__(self, kind: type[V]) -> None:
        self._kind = kind
        self._apply = kind._apply


def _unary(name: str, rule: Rule) -> Callable[[_Namespace[V], V], V]:
    def function(self: _Namespace[V], x: V) -> V:
        return self._apply(name, rule, (x,))

    function.__name__ = function.__qualname__ = name
    return function


def _along(name: str, rule: Rule) -> Callable[[_Namespace[V], V, int], V]:
    def function(self: _Namespace[V], x: V, dim: int) -> V:
        return self._apply(name, rule, (x,), dimension(name, dim))

    function.__name__ = function.__qualname__ = name
    return function


def _nonempty(name: str, xs: Any) -> Sequence[Any]:
    if not isinstance(xs, list | tuple):
        raise wrong_type(name, "a list", xs)
    if not xs:
        raise RuntimeError(f"{name} needs at least one value, got an empty list.")
    return xs


def _pairs(name: str, *settings: int) -> list[rules.Pair]:
    return [(unsigned(name, first), unsigned(name, second)) for first, second in zip(settings[::2], settings[1::2])]


class BatchFunctions(_Namespace[V]):
    """Operators across the examples of a batch."""

    def sum(self, x: V) -> V:
        return self._apply("batch.sum", rules.batch_sum, (x,))

    def mean(self, x: V) -> V:
        return self._apply("batch.mean", rules.batch_mean, (x,))

    def normalize(self, x: V) -> V:
        """Gives each element mean 0 and unbiased variance 1. A batch of one stays as it is."""
        return self._apply("batch.normalize", rules.batch_normalize, (x,))


class RandomFunctions(_Namespace[V]):
    """Draws from the device's stream."""

    def _draw(
        self, name: str, rule: Rule, shape: ShapeLike, device: Device | None, graph: Graph | None, *numbers: float
    ) -> V:
        device = device_or_default(name, device)
        try:
            drawn = device._draw(rule, *[real(name, x) for x in numbers], stored(shape), device._engine)
        except ValueError as error:
            raise rules.refusal(name, error, []) from None
        return self._kind._source(name, drawn, device, graph)

    def bernoulli(self, shape: ShapeLike, p: float, device: Device | None = None, graph: Graph | None = None) -> V:
        return self._draw("random.bernoulli", rules.bernoulli, shape, device, graph, p)

    def uniform(
        self, shape: ShapeLike, lower: float, upper: float, device: Device | None = None, graph: Graph | None = None
    ) -> V:
        """Uniform on (lower, upper]."""
        return self._draw("random.uniform", rules.uniform, shape, device, graph, lower, upper)

    def normal(
        self, shape: ShapeLike, mean: float, sd: float, device: Device | None = None, graph: Graph | None = None
    ) -> V:
        return self._draw("random.normal", rules.normal, shape, device, graph, mean, sd)

    def log_normal(
        self, shape: ShapeLike, mean: float, sd: float, device: Device | None = None, graph: Graph | None = None
    ) -> V:
        return self._draw("random.log_normal", rules.log_normal, shape, device, graph, mean, sd)

    def gumbel(
        self, shape: ShapeLike, mu: float, beta: float, device: Device | None = None, graph: Graph | None = None
    ) -> V:
        return self._draw("random.gumbel", rules.gumbel, shape, device, graph, mu, beta)


class Functions(_Namespace[V]):
    """Sources use the default Device and Graph unless given others. Those for Tensors refuse a `graph`."""

    def __init__(self, kind: type[V]) -> None:
        super().__init__(kind)
        self.batch = BatchFunctions(kind)
        self.random = RandomFunctions(kind)

    def raw_input(
        self, shape: ShapeLike, data: Sequence[float], device: Device | None = None, graph: Graph | None = None
    ) -> V:
        """From a flat list in column-major order, one example after another."""
        device = device_or_default("raw_input", device)
        array = from_flat("raw_input", as_shape(shape), data, device._engine)
        return self._kind._source("raw_input", array, device, graph)

    def input(self, data: Array | Sequence[Array], device: Device | None = None, graph: Graph | None = None) -> V:
        """From an array, which is one example, or a list of arrays, which is a batch."""
        device = device_or_default("input", device)
        return self._kind._source("input", from_arrays(data, device._engine), device, graph)

    def constant(self, shape: ShapeLike, k: float, device: Device | None = None, graph: Graph | None = None) -> V:
        device = device_or_default("constant", device)
        array = rules.constant(real("constant", k), stored(shape), device._engine)
        return self._kind._source("constant", array, device, graph)

    def zeros(self, shape: ShapeLike, device: Device | None = None, graph: Graph | None = None) -> V:
        return self.constant(shape, 0.0, device, graph)

    def ones(self, shape: ShapeLike, device: Device | None = None, graph: Graph | None = None) -> V:
        return self.constant(shape, 1.0, device, graph)

    def identity(self, size: int, device: Device | None = None, graph: Graph | None = None) -> V:
        device = device_or_default("identity", device)
        return self._kind._source("identity", rules.identity(stored([size, size]), device._engine), device, graph)

    def parameter(self, param: Parameter, graph: Graph | None = None) -> V:
        """The Parameter's present value. Gradients flow from a Node to its `gradient`."""
        storage = instance("parameter", param, Parameter)._stored("parameter")
        array = +storage.weight if issubclass(self._kind, Node) else storage.weight.detach()
        return self._kind._source("parameter", array, storage.device, graph)

    def copy(self, x: V, device: Device | None = None) -> V:
        device = device_or_default("copy", device)
        copied = self._apply("copy", tb.Tensor.to, (x,), device._engine)
        copied._device = device
        return copied

    def pick(self, x: V, ids: Sequence[int], dim: int) -> V:
        """The slice at one id for each example, which leaves `dim` with size 1."""
        return self._apply("pick", rules.pick, (x,), ids, dimension("pick", dim))

    def slice(self, x: V, dim: int, lower: int, upper: int) -> V:
        bounds = unsigned("slice", lower), unsigned("slice", upper)
        return self._apply("slice", rules.window, (x,), dimension("slice", dim), *bounds)

    def concat(self, xs: Sequence[V], dim: int) -> V:
        return self._apply("concat", rules.concat, _nonempty("concat", xs), dimension("concat", dim))

    def reshape(self, x: V, new_shape: ShapeLike) -> V:
        return self._apply("reshape", rules.reshape, (x,), stored(new_shape))

    def broadcast(self, x: V, dim: int, size: int) -> V:
        return self._apply("broadcast", rules.broadcast, (x,), dimension("broadcast", dim), unsigned("broadcast", size))

    flatten = _unary("flatten", rules.flatten)
    transpose = _unary("transpose", rules.transpose)
    stop_gradient = _unary("stop_gradient", tb.Tensor.detach)
    sqrt = _unary("sqrt", tb.sqrt)
    exp = _unary("exp", tb.exp)
    log = _unary("log", tb.log)
    tanh = _unary("tanh", tb.tanh)
    sigmoid = _unary("sigmoid", tb.sigmoid)
    softplus = _unary("softplus", F.softplus)
    sin = _unary("sin", tb.sin)
    cos = _unary("cos", tb.cos)
    tan = _unary("tan", tb.tan)
    relu = _unary("relu", tb.relu)
    lrelu = _unary("lrelu", F.leaky_relu)
    logsumexp = _along("logsumexp", rules.logsumexp)
    log_softmax = _along("log_softmax", rules.log_softmax)
    softmax = _along("softmax", rules.softmax)

    def prelu(self, x: V, a: float) -> V:
        return self._apply("prelu", F.leaky_relu, (x,), real("prelu", a))

    def elu(self, x: V, a: float) -> V:
        return self._apply("elu", F.elu, (x,), real("elu", a))

    def selu(self, x: V, a: float = 1.6732632423543772, s: float = 1.0507009873554805) -> V:
        return self._apply("selu", rules.selu, (x,), real("selu", a), real("selu", s))

    def matmul(self, a: V, b: V) -> V:
        return self._apply("matmul", rules.matmul, (a, b))

    def conv2d(
        self, x: V, w: V, padding0: int, padding1: int, stride0: int, stride1: int, dilation0: int, dilation1: int
    ) -> V:
        """From [height,width,in] to [height',width',out], with a kernel [u,v,in,out] that is flipped on both axes."""
        settings = _pairs("conv2d", padding0, padding1, stride0, stride1, dilation0, dilation1)
        return self._apply("conv2d", rules.conv2d, (x, w), *settings)

    def max_pool2d(
        self, x: V, window0: int, window1: int, padding0: int, padding1: int, stride0: int, stride1: int
    ) -> V:
        """Each window's maximum over [height,width,channels]. Padding takes no part."""
        settings = _pairs("max_pool2d", window0, window1, padding0, padding1, stride0, stride1)
        return self._apply("max_pool2d", rules.max_pool2d, (x,), *settings)

    def pow(self, x: V | float, k: V | float) -> V:
        """Either may be a number. A negative base needs a whole exponent."""
        if isinstance(x, REALS):
            return instance("pow", k, self._kind).__rpow__(x)
        return instance("pow", x, self._kind) ** k

    def sum(self, x: V | Sequence[V], dim: int | None = None) -> V:
        """Along `dim`, or elementwise over a list."""
        return self._reduce("sum", rules.sum_along, x, dim)

    def mean(self, x: V | Sequence[V], dim: int | None = None) -> V:
        """Along `dim`, or elementwise over a list."""
        return self._reduce("mean", rules.mean_along, x, dim)

    def _reduce(self, name: str, rule: Rule, x: V | Sequence[V], dim: int | None) -> V:
        if isinstance(x, Value) == (dim is None):
            raise TypeError(f"{name} takes either one value and a dim, or a list of values and no dim.")
        if dim is None:
            return self._apply(name, rules.added, _nonempty(name, x), name == "mean")
        return self._apply(name, rule, (x,), dimension(name, dim))

    def softmax_cross_entropy(self, x: V, t: V | Sequence[int], dim: int) -> V:
        """`t` is a distribution along `dim`, or a list with one id for each example."""
        name = "softmax_cross_entropy"
        if isinstance(t, Value):
            return self._apply(name, rules.distribution_loss, (x, t), dimension(name, dim))
        return self._apply(name, rules.label_loss, (x,), t, dimension(name, dim))

    def dropout(self, x: V, rate: float, enabled: bool) -> V:
        """Zeroes each element with probability `rate`, and scales the others by 1 / (1 - rate)."""
        draw = instance("dropout", x, self._kind).device()._draw
        return self._apply("dropout", lambda array: draw(F.dropout, array, real("dropout", rate), bool(enabled)), (x,))


functions = Functions(Node)
tensor_functions = Functions(Tensor)
