"""One model's Parameters on a mesh: which part each rank stores and updates, and how their gradients are combined."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tabane.distributed.group import Group
from tabane.distributed.mesh import Mesh
from tabane.distributed.placement import Split, Splits
from tabane.ir.errors import GradientError
from tabane.ir.types import DType
from tabane.nn import Module
from tabane.parallel import reduction
from tabane.parallel.buckets import Bucket, Route, buckets_of
from tabane.parallel.layout import Layout
from tabane.parallel.pieces import Piece, Share
from tabane.runtime.cache import Cache
from tabane.tensors import functions as ops, random_stream
from tabane.tensors.core import Tensor, eval
from tabane.tensors.flush import evaluate
from tabane.tensors.graph import Value, new_value
from tabane.tensors.modes import autobatch
from tabane.tensors.recording import wrap
from tabane.tensors.variables import Variable

_numbers = itertools.count()
_in_place = autobatch(False)  # the work on each weight looks alike, and a batch would copy them all


@dataclass
class Home:
    """Where one parameter is on this rank."""

    piece: Piece
    stored: Variable  # what the model computes with: the parameter itself, unless only a part of it is here
    held: Variable | None  # what the optimizer updates: `stored`, or its shard. None on another stage.
    route: Route
    splits: Splits = ()
    replicas: Group | None = None
    owners: tuple[int, ...] = (0,)  # the ranks of the pipeline that have it


def _hollow(like: Variable, shape: tuple[int, ...]) -> Value:
    """A value with no data, for what is elsewhere."""
    return new_value(like._value.kind.but(shape=shape))


class Sharing:
    """See `tensors.sharing.Sharing` for what the core calls.

    Attributes:
        travelling_dtype: if it is `tb.bfloat16`, float32 gradients travel in that. All ranks must set it alike.
        weight: of this rank's gradient in the mean over the ranks. The mean of the ranks' weights is 1.
    """

    def __init__(self, model: Module, mesh: Mesh, layout: Layout) -> None:
        self.number, self.mesh, self.layout = next(_numbers), mesh, layout
        self._model = model
        self.travelling_dtype: DType | None = None
        self.weight = 1.0
        self.names: dict[Variable, str] = {p: name for name, p in model.named_parameters()}
        self.is_traced = max(layout.tp, layout.cp, layout.pp, layout.ep) > 1 or layout.zero == 3
        self.is_split = self.is_traced or layout.zero > 0
        self.is_placed = self.is_deferring = self._is_checked = False
        whole = Route(None, False, None)
        self.homes = {p: Home(Piece(p.shape, is_primary=not mesh.world.rank), p, p, whole) for p in self.names}
        self.traced: Cache[Any, Any] = Cache(16)
        self.parameter_of: dict[Any, Variable] = {}
        self._unreduced: dict[Variable, Tensor] = {}
        self._buckets: Cache[tuple[Any, ...], list[Bucket]] = Cache(4)

    @_in_place
    def check_parameters(self) -> None:
        """Once between reductions. Each rank would train a newcomer on its own data alone."""
        for name, p in () if self._is_checked else self._model.named_parameters():
            if p.requires_grad and not p.sharing:
                raise ValueError(f"{name} joined the model after shard(); add adapters and replace layers before it.")
        self._is_checked = True

    @property
    def partners(self) -> Group:
        """The ranks that work on the same batch."""
        return self.mesh.group("pp", "cp", "tp")

    @property
    def crosses_nodes(self) -> bool:
        """Whether some data ranks are on different nodes. The first use is collective, unless all are data ranks."""
        return self.mesh.group("dp").crosses_nodes

    def draw_alike(self) -> None:
        """Collective. Partners must drop the same units, whatever each has drawn or seeded meanwhile."""
        state = np.array([random_stream.get_state()], np.uint64).view(np.int64)
        state = self.partners.broadcast(state, 0, name="the random state").wait()
        random_stream.set_state(int(state[0]))

    def place(self, splits: Mapping[Variable, Mapping[str, Split]], owners: Mapping[Variable, tuple[int, ...]]) -> None:
        """Collective. Cuts each parameter along the axes of the mesh, and gives its replicas the first one's values."""
        mesh, everywhere = self.mesh, tuple(range(self.layout.pp))
        stages = {
            ranks: mesh.group("pp").split(int(mesh.coordinates["pp"] in ranks), mesh.coordinates["pp"], "tied stages")
            for ranks in sorted({owners.get(p, everywhere) for p in self.names})
            if len(ranks) > 1
        }
        for p in self.names:
            ranks = owners.get(p, everywhere)
            self.homes[p] = home = self._new_home(p, splits.get(p, {}), ranks, stages.get(ranks))
            self.parameter_of[home.stored], home.stored.sharing = p, self
            if home.stored is not p:
                p._adopt(_hollow(p, p.shape))
        self.is_placed = True

    def _new_home(
        self, p: Variable, splits: Mapping[str, Split], owners: tuple[int, ...], stages: Group | None
    ) -> Home:
        mesh, zero, stage = self.mesh, self.layout.zero, self.mesh.coordinates["pp"]
        replicas = mesh.group(*(axis for axis in ("dp", "cp", "tp") if axis not in splits))
        cuts = tuple((mesh.group(axis), split) for axis, split in splits.items())
        flat = Share(replicas.size, replicas.rank) if zero and replicas.size > 1 else None
        shares = tuple((split, Share(group.size, group.rank)) for group, split in cuts)
        piece = Piece(p.shape, shares, flat, stage == owners[0] and bool(flat or not replicas.rank))
        is_gathered = bool(flat) and zero == 3
        route = Route(
            replicas if replicas.size > 1 and not is_gathered else None, bool(flat) and not is_gathered, stages
        )
        home = Home(piece, p, None, route, cuts, replicas, owners)
        if stage not in owners:
            home.stored = Variable(ops.zeros((), p.dtype, p.device), p.requires_grad)
            home.stored._adopt(_hollow(p, piece.local_shape if is_gathered else piece.split_shape))
            return home
        part = Piece(p.shape, shares).cut(p)
        evaluate([part._value], alone=True)  # so a lazy initial value is whole only until it has been cut
        values = part.numpy()
        for group in filter(None, (stages, replicas)):
            group.broadcast(values, 0, name=f"the initial {self.names[p]} {list(splits.values()) or ''}".strip()).wait()
        own = ops.tensor(values, p.dtype, p.device)
        if cuts or is_gathered or self.layout.pp > 1:
            home.stored = Variable(Piece(own.shape, (), flat).cut(own) if is_gathered else own, p.requires_grad)
            eval(home.stored)
        else:
            p._adopt(new_value(p._value.kind, own._value.data))
        home.held = Variable(self._shard(home), p.requires_grad) if route.scatters else home.stored
        return home

    def regroup(self, ranks: Group) -> None:
        """Makes these the data ranks. Each must already have the same weights, whole."""
        assert not self.is_split
        self.mesh, self.layout = Mesh(ranks, dp=ranks.size), replace(self.layout, dp=ranks.size)
        for home in self.homes.values():
            home.piece, home.replicas = home.piece._replace(is_primary=not ranks.rank), ranks
            home.route = Route(ranks if ranks.size > 1 else None, False, None)
        self.weight = 1.0
        self._buckets.clear()

    @staticmethod
    def _shard(home: Home) -> Tensor:
        """It stays lazy until the update, so that it takes no memory beside the whole."""
        return Piece(home.piece.split_shape, (), home.piece.flat).cut(home.stored)

    def piece_of(self, parameter: Variable) -> Piece | None:
        """The part that this rank's optimizer updates, or None if the parameter is on another stage."""
        return None if self.homes[parameter].held is None else self.homes[parameter].piece

    def held(self, parameter: Variable) -> Variable | None:
        return self.homes[parameter].held if parameter in self.homes else parameter  # or it is a stored part

    def cut(self, parameter: Variable, whole: Tensor) -> Tensor:
        return self.homes[parameter].piece.cut(whole)

    def is_primary(self, parameter: Variable) -> bool:
        return self.homes[parameter].piece.is_primary

    @_in_place
    def assigned(self, parameter: Variable, value: Value) -> Value:
        if (home := self.homes.get(parameter)) is None:  # it is a stored part itself
            return value
        if home.held is not None and home.held is not parameter:
            home.held.assign(home.piece.cut(wrap(value)))
        if home.stored is parameter:
            return value
        if home.held is not None:
            if home.held is not home.stored:
                home.stored.assign(home.piece._replace(flat=None).cut(wrap(value)))
                home.held.assign(self._shard(home))
            eval(home.stored)  # so that the whole can go
        return _hollow(parameter, parameter.shape)

    @_in_place
    def accumulate(self, gradients: dict[Any, Tensor]) -> None:
        """Takes its own leaves' gradients out of the dict, and keeps them on this rank."""
        for leaf in [leaf for leaf in gradients if leaf in self.parameter_of]:
            p, gradient = self.parameter_of[leaf], gradients.pop(leaf)
            self._unreduced[p] = self._unreduced[p] + gradient if p in self._unreduced else gradient

    def settle(self, *others: Any) -> None:
        """Computes the gradients so far. Left lazy, they would hold their activations and delay collectives."""
        eval(self._unreduced, others)

    def forget(self, parameter: Variable) -> None:
        self._unreduced.pop(parameter, None)

    @_in_place
    def reduce(self, gradients: dict[Any, Tensor]) -> None:
        self.accumulate(gradients)
        if missed := [self.names[leaf] for leaf in gradients if leaf in self.names]:
            raise GradientError(
                f"the layout {self.layout} splits the model, and {missed[0]} was used outside its forward, loss and "
                "cross_entropy; wrap the function that uses it in tb.parallel.across(model, function)."
            )
        if self.is_deferring and self.layout.zero != 2:
            return self.settle()
        self._is_checked = False
        used = np.array([p in self._unreduced for p in self.names], np.int32)
        # What no rank used is left without a gradient. PipeDream's stages tell only those with which they share some.
        tied = dict.fromkeys(bucket.route.stages for bucket in self.buckets() if bucket.route.stages)
        voters = tied if self.layout.schedule == "pipedream" else [self.mesh.world]
        name = f"the gradients in use in model {self.number}"
        votes = [group.all_reduce(used.copy(), "max", name=name) for group in voters]
        scale = self.weight * self.mesh.sizes["pp"] / self.mesh.world.size
        totals = dict(reduction.summed(self.buckets(), self._unreduced, scale, self.travelling_dtype))
        for p, is_used in zip(self.names, np.max([used, *(vote.wait() for vote in votes)], axis=0)):
            if is_used and p in totals:
                p._grad = totals[p] if p._grad is None else p._grad + totals[p]

    def buckets(self) -> list[Bucket]:
        """In the order in which a backward pass usually finishes them."""
        key = tuple(p._value.kind for p in self.names)
        if key not in self._buckets:
            homes = reversed(self.homes.items())
            members = [(p, x.route, x.stored.shape) for p, x in homes if p.requires_grad and x.held is not None]
            found = list(buckets_of([each for each in members if not each[1].stages]))
            # Those that join stages come last and in one order, whatever else each stage has.
            tied = [Bucket(route, (p,), (shape,)) for p, route, shape in members if route.stages]
            self._buckets.put(key, found + tied)
        return self._buckets[key]

    @_in_place
    def after_update(self, parameters: Sequence[Variable]) -> None:
        updated = set(parameters)
        buckets = [x for x in self.buckets() if x.route.scatters and not updated.isdisjoint(x.parameters)]
        shards = {p: home.held for p, home in self.homes.items() if home.held is not None}
        for p, whole in reduction.gathered(buckets, shards):
            self.homes[p].stored._point_to(whole)
        eval([self.homes[p].stored for bucket in buckets for p in bucket.parameters])
        for p in (p for bucket in buckets for p in bucket.parameters):
            shards[p].assign(self._shard(self.homes[p]))

    def joint_norm(self, own: Tensor, order: float) -> Tensor:
        is_largest, norm = order == math.inf, np.array([own.item()])
        total = self.mesh.world.all_reduce(
            norm if is_largest else norm**order, "max" if is_largest else "sum", name="the gradient's norm"
        ).wait()
        return ops.tensor(total[0] if is_largest else total[0] ** (1 / order), own.dtype, own.device)
