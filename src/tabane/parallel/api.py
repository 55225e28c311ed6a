"""Spreading a model over the ranks, and calling it there. See docs/parallel.md."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from tabane import distributed, nn
from tabane.distributed.mesh import Mesh
from tabane.distributed.partition import partitioned
from tabane.ir.errors import GradientError
from tabane.parallel.layout import Layout
from tabane.parallel.pipeline import Pipeline, loss_of
from tabane.parallel.sharing import Sharing
from tabane.parallel.stages import first_stages
from tabane.parallel.tracing import Traced, inside, whole_of
from tabane.tensors import functions as ops, random_stream
from tabane.tensors.compile import compiled
from tabane.tensors.core import Tensor, eval
from tabane.tensors.modes import changed, current_modes, no_grad
from tabane.tensors.variables import Variable

_Model = TypeVar("_Model", bound=nn.Module)
_METHODS = ("forward", "loss", "cross_entropy")


def sharing_of(model: nn.Module) -> Sharing | None:
    """How `shard` has spread the model, if it has."""
    found = next((p.sharing for p in model.parameters() if p.sharing), None)
    return found if isinstance(found, Sharing) else None


def shard(model: _Model, layout: str | Layout) -> _Model:
    """Spreads a model over all the ranks, in place, by a layout such as "dp=2,tp=2". Every rank must call it.

    Each data rank then passes its own batch, and `backward()` gives the gradient of the mean of their losses.
    """
    world, parameters = distributed.init(), dict(model.named_parameters())
    layout = (Layout.parse(layout) if isinstance(layout, str) else layout).fitted(world.size)
    if not parameters or any(p.sharing for p in parameters.values()):
        raise ValueError(f"shard needs a model with Parameters that are not shared yet, got a {type(model).__name__}.")
    members = [*parameters.items(), *model.named_buffers()]
    outline = [str(layout), *(f"{name} {x.dtype}{list(x.shape)}" for name, x in members)]
    for rank, theirs in enumerate(outlines := world.gather_objects(outline)):
        if theirs != outlines[0]:
            first, other = next((a, b) for a, b in zip([*outlines[0], "no more"], [*theirs, "no more"]) if a != b)
            raise ValueError(
                f"every rank must shard the same model alike, but rank 0 has {first} and rank {rank} {other}."
            )
    mesh = Mesh(world, dp=layout.dp, pp=layout.pp, cp=layout.cp, tp=layout.tp)
    sharing = Sharing(model, mesh, layout)
    if layout.pp > 1:
        first_stages(sharing)  # raises if there are too few blocks
    if not sharing.is_traced:
        sharing.place({}, {})
    for p in parameters.values():
        p.sharing, p.grad = sharing, None  # an earlier gradient is whole, and this rank's alone
    for name, buffer in model.named_buffers():
        buffer.assign(world.broadcast(buffer.numpy(), 0, name=f"the initial {name}").wait())
    for name in _METHODS:
        if callable(method := getattr(model, name, None)) and not isinstance(method, nn.Module):
            setattr(model, name, _Method(sharing, method))
    return model


class _Method:
    """A copy of the model is not shared, so it gets its own plain method, and not this one of the original."""

    def __init__(self, sharing: Sharing, method: Callable[..., Any]) -> None:
        self._method, self._call = method, _across(sharing, method)
        functools.update_wrapper(self, method, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self._method], 0)


def _traced(sharing: Sharing, function: Callable[..., Any]) -> Traced:
    found: Traced = sharing.traced.get(function) or sharing.traced.put(function, Traced(sharing, function))
    return found


def _across(sharing: Sharing, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if current_modes().piece is None:
            with changed(piece=sharing.mesh.coordinates["dp"]):
                return call(*args, **kwargs)
        if current_modes().grad and not current_modes().tracing:
            sharing.check_parameters()
        if not sharing.is_traced or inside.get() is sharing:
            return function(*args, **kwargs)
        if not current_modes().tracing:
            sharing.draw_alike()
        if sharing.layout.pp == 1:
            result = _traced(sharing, function)(*args, **kwargs)
            eval(result)  # now, while every rank is here
            return result
        if current_modes().grad:
            raise GradientError(
                "a pipeline trains through tb.parallel.backward; call it directly only under tb.no_grad()."
            )
        recorded = _repeating(lambda _: _traced(sharing, function)(*args, **kwargs))
        return Pipeline(sharing, recorded, 1, trains=False).run()[0]

    return call


def across(model: nn.Module, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, made able to use the weights of a split model. It is traced as by `tb.compile`.

    The model's `forward`, `loss` and `cross_entropy` are so already. All the ranks must call it together.
    """
    sharing = sharing_of(model)
    return _across(sharing, function) if sharing else function


def _repeating(function: Callable[[int], Any]) -> Callable[[int], Any]:
    """Every call draws the same random keys."""
    state = random_stream.get_state()

    def repeated(number: int) -> Any:
        random_stream.set_state(state)
        return function(number)

    return repeated


def backward(
    model: nn.Module,
    loss_fn: Callable[..., Any],
    micro_batches: Sequence[Any],
    shares: Sequence[float] | None = None,
    update: Callable[[], object] | None = None,
) -> list[Any]:
    """The forward and backward passes of one step, on any layout. Gives each micro-batch's result.

    Args:
        loss_fn: takes a micro-batch, with a tuple's fields as its arguments. It returns a loss, or a dict with "loss".
        shares: each loss's weight in this rank's; by default they are averaged.
        update: steps the optimizer and clears the gradients. Only PipeDream takes it, for each micro-batch.
    """
    sharing, count = sharing_of(model), len(micro_batches)
    shares = [1 / max(count, 1)] * count if shares is None else shares
    if not count or len(shares) != count:
        raise ValueError(f"backward needs micro-batches and a share for each, got {count} and {len(shares)}.")
    is_pipeline = sharing is not None and sharing.layout.pp > 1
    if (update is not None) != bool(sharing and is_pipeline and sharing.layout.schedule == "pipedream"):
        raise ValueError("backward needs update= with schedule=pipedream, and takes it with no other.")
    if sharing:
        sharing.check_parameters()
        sharing.draw_alike()
    most = _most_micro_batches(sharing, count) if sharing else count
    function = _traced(sharing, loss_fn) if sharing and is_pipeline else loss_fn

    @_repeating
    def recorded(number: int) -> Any:
        batch = micro_batches[number]
        with changed(piece=(sharing.mesh.coordinates["dp"] if sharing else 0) * most + number):
            return function(*batch) if isinstance(batch, tuple) else function(batch)

    if sharing and is_pipeline:
        if not sharing.is_placed:
            recorded(0)  # the ranks of a schedule may start with different ones
        results = Pipeline(sharing, recorded, count, trains=True).run(shares, update)
        if not update:
            sharing.reduce({})
        return results
    results = []
    try:
        for number, share in enumerate(shares):
            if results:  # left pending, all the micro-batches would run together
                eval(results[-1], [p.grad for p in model.parameters()])
            results.append(recorded(number))
            if sharing:
                sharing.is_deferring = number < count - 1
            (loss_of(results[-1]) if share == 1 else loss_of(results[-1]) * share).backward()
    finally:
        if sharing:
            sharing.is_deferring = False
    if sharing and sharing.layout.zero == 2:  # it reduces after each of the other ranks' too
        for _ in range(most - count):
            sharing.reduce({})
    return results


def _most_micro_batches(sharing: Sharing, count: int) -> int:
    layout, bounds = sharing.layout, np.array([count, -count])
    most, least = abs(sharing.mesh.group("dp").all_reduce(bounds, "max", name="the micro-batches").wait())
    if least < most and (layout.zero == 3 or layout.ep > 1 or layout.schedule == "pipedream"):
        raise ValueError(
            f"with {layout}, all data ranks need as many micro-batches, got {least} and {most}; "
            "repeat one with a share of 0."
        )
    return int(most)


@no_grad()
def whole_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """Collective. The model's `state_dict`, with every weight whole on every rank."""
    sharings = {p: p.sharing for p in model.parameters() if isinstance(p.sharing, Sharing)}
    elsewhere = {p: p._value for p, sharing in sharings.items() if sharing.homes[p].stored is not p}
    try:
        for p in elsewhere:
            p._point_to(_whole(sharings[p], p))
        return model.state_dict()
    finally:
        for p, hollow in elsewhere.items():
            p._adopt(hollow)


def _whole(sharing: Sharing, p: Variable) -> Tensor:
    home = sharing.homes[p]
    if home.held is None:
        found = ops.zeros(p.shape, p.dtype, p.device)
    else:
        found = compiled(
            lambda: whole_of(home, 0, sharing.names[p]), transform=lambda program: partitioned(program, {})[0]
        )()
    array = sharing.mesh.group("pp").broadcast(found.numpy(), home.owners[0], name=sharing.names[p]).wait()
    return ops.tensor(array, p.dtype, p.device)
