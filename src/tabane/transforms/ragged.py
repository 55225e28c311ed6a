"""The packed form of work across an example's rows: totals, slices, indexing, convolution, attention and scans."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tabane import ir
from tabane.ir import Node
from tabane.ir.types import Shape, bfloat16, bool_, float32, float64
from tabane.transforms.scan import carrying, scan
from tabane.transforms.segments import Segments

if TYPE_CHECKING:
    from tabane.transforms.pack import Packer


class Unpackable(Exception):
    """Its message says why examples of different lengths must run apart."""


class Rows(NamedTuple):
    node: Node  # (rows, *slab): the example's shape, with `axis` divided by the example's length
    segments: Segments
    axis: int

    @property
    def plain(self) -> Node:
        """(rows, *the other axes)."""
        if self.node.shape[1 + self.axis] != 1:
            raise Unpackable("the axis of varying length has been merged with another")
        return self.node.reshape(*ir.replaced(self.node.shape, 1 + self.axis))

    @staticmethod
    def from_plain(node: Node, segments: Segments, axis: int) -> Rows:
        return Rows(node.reshape(*node.shape[: 1 + axis], 1, *node.shape[1 + axis :]), segments, axis)


Results = Sequence[Rows | Node]  # a bare Node has a value for each example


def slab(node: Node, segments: Segments, axis: int) -> Shape:
    return ir.replaced(node.shape, axis, node.shape[axis] // segments.own_length)


def like(vector: Node, x: Node) -> Node:
    """A value for each leading index of `x`, broadcast to its shape."""
    return ir.broadcast(vector.reshape(x.shape[0], *(1,) * (x.ndim - 1)), shape=x.shape)


def _as_rows(packer: Packer, x: Node, axis: int) -> Rows:
    segments = packer.ragged[x].segments if x in packer.ragged else packer.segments_of(x.shape[axis])
    return Rows(packer.rows(x, segments, axis), segments, axis)


def _totals(rows: Node, segments: Segments, reduction: ir.Reduction) -> Node:
    mode = {ir.reduce_sum: "add", ir.reduce_max: "max", ir.reduce_min: "min"}.get(reduction)
    if not mode and rows.dtype != bool_:
        raise Unpackable("a product along the varying axis is not packed")
    # Rows are added one after another, and single numbers may be very many.
    wide = rows.astype(float64) if mode == "add" and rows.dtype == float32 and rows.size == rows.shape[0] else rows
    start = ir.full((segments.examples, *rows.shape[1:]), reduction.identity(rows.dtype), wide.dtype)
    return ir.scatter(start, wide, segments.table("examples"), mode=mode or "min").astype(rows.dtype)


def _reduce(packer: Packer, node: Node) -> Results:
    assert isinstance(node.primitive, ir.Reduction)
    rows, segments, _ = packer.ragged[node.operands[0]]
    axes = tuple(axis + 1 for axis in node.params["axes"] if rows.shape[axis + 1] != 1)
    return [_totals(node.primitive(rows, axes=axes), segments, node.primitive)]


def _matmul(packer: Packer, node: Node) -> Results:
    left, right = node.operands
    if min(node.shape[-2:]) > 1:
        raise Unpackable("a product of two matrices has a varying length on both; use scaled_dot_product_attention")
    a, b = _as_rows(packer, left, node.ndim - 1), _as_rows(packer, right, node.ndim - 2)
    if a.segments is not b.segments or a.node.shape[-1] != 1:
        raise Unpackable("the axis of varying length has been merged with another")
    precision = node.dtype if node.params.get("precision", node.dtype) == node.dtype else bfloat16
    left, right = (x.node.astype(precision).astype(node.dtype) for x in (a, b))
    return [_totals(left * right, a.segments, ir.reduce_sum)]


def _slice(packer: Packer, node: Node) -> Results:
    rows, count = packer.ragged[node.operands[0]], node.params["count"]
    first = rows.segments.table("offsets") + packer.number(node.params["start"])
    if count == 1 and rows.segments.own_length > 1:
        return [ir.gather(rows.plain, first).reshape(packer.examples, *node.shape)]
    segments = packer.segments_of(count)
    index = segments.per_row(first) + segments.table("positions") * node.params["step"]
    return [Rows.from_plain(ir.gather(rows.plain, index), segments, rows.axis)]


def _concat(packer: Packer, node: Node) -> Results:
    axis = node.params["axis"]
    segments = packer.segments_of(node.shape[axis])
    joined = ir.full((segments.total, *ir.replaced(node.shape, axis)), 0, node.dtype)
    for part, start in zip(node.operands, ir.concat_offsets(node.operands, axis)):
        rows = _as_rows(packer, part, axis)
        index = rows.segments.per_row(segments.table("offsets") + packer.number(start)) + rows.segments.table(
            "positions"
        )
        joined = ir.scattered(joined, rows.plain, [index], "add")
    return [Rows.from_plain(joined, segments, axis)]


class _Indexing:
    """The indices of a gather or scatter: for each row if any of them, or the updates, vary, else for each example."""

    def __init__(self, packer: Packer, indices: Sequence[Node], updates: Node | None = None) -> None:
        self._packer, self._indices = packer, indices
        self.varying = next((packer.ragged[x] for x in (*indices, updates) if x in packer.ragged), None)
        if self.varying and self.varying.axis >= indices[0].ndim:
            raise Unpackable("a value has two axes of varying length")

    def packed(self, x: Node) -> Node:
        return self._packer.rows(x, *self.varying[1:]) if self.varying else self._packer.per_example(x)

    def _beside(self, each: Node, index: Node) -> Node:
        return like(self.varying.segments.per_row(each) if self.varying else each, index)

    def into_examples(self) -> list[Node]:
        indices = list(map(self.packed, self._indices))
        return [self._beside(ir.iota(size=self._packer.examples), indices[0]), *indices]

    def into_rows(self, target: Rows) -> list[Node]:
        if target.axis >= len(self._indices):
            raise Unpackable("a value has two axes of varying length")
        given = self._indices[target.axis]
        is_checked = given.primitive is ir.check_index or (
            given.primitive is ir.broadcast and given.operands[0].primitive is ir.check_index
        )
        if not is_checked:
            index = self.packed(given)
        else:  # against each example's own length
            check = given if given.primitive is ir.check_index else given.operands[0]
            raw = check.operands[0] if given is check else ir.broadcast(check.operands[0], shape=given.shape)
            if given is not check and raw not in (*self._packer.shared, *self._packer.each, *self._packer.ragged):
                self._packer.add(raw)
            index = self.packed(raw).astype(check.dtype)
            size = self._beside(target.segments.table("lengths"), index)
            index = (
                ir.where(index < 0, index + size, index) if check.params["wrap"] and raw.dtype.kind == "i" else index
            )
            is_bad = ((index < 0) | (index >= size)).astype(check.dtype)
            index = index + ir.check_index(is_bad, size=1, wrap=False, ignore=None)
        others = [self.packed(x) for axis, x in enumerate(self._indices) if axis != target.axis]
        return [index + self._beside(target.segments.table("offsets"), index), *others]


def _gather(packer: Packer, node: Node) -> Results:
    source, *indices = node.operands
    if source not in packer.ragged:
        raise Unpackable("a value has two axes of varying length")
    indexing = _Indexing(packer, indices)
    found = ir.gather(packer.ragged[source].plain, *indexing.into_rows(packer.ragged[source]))
    return [Rows(found, *indexing.varying[1:]) if indexing.varying else found]


def _scatter(packer: Packer, node: Node) -> Results:
    x, updates, *indices = node.operands
    indexing = _Indexing(packer, indices, updates)
    if x not in packer.ragged and x.primitive is not ir.constant and x.shape[0] not in packer.segments:
        return [ir.scatter(packer.per_example(x), indexing.packed(updates), *indexing.into_examples(), **node.params)]
    target = packer.ragged.get(x) or _as_rows(packer, x, 0)
    updated = ir.scatter(target.plain, indexing.packed(updates), *indexing.into_rows(target), **node.params)
    return [Rows.from_plain(updated, *target[1:])]


def _attention(packer: Packer, node: Node) -> Results:
    axis = node.ndim - 2
    if "mask" in node.params["given"]:
        raise Unpackable("attention's mask has a varying length; give first_key or stop_key instead")
    q, k, *others = (_as_rows(packer, x, axis) for x in node.operands)
    starts = (x.segments.table("starts") for x in (q, k))
    params = node.params | {"given": (*node.params["given"], "query_starts", "key_starts")}
    found = ir.attention(*(ir.moveaxis(x.plain, 0, axis) for x in (q, k, *others)), *starts, **params).results
    return [Rows.from_plain(ir.moveaxis(x, axis, 0), q.segments, axis) for x in found]


def _convolution(packer: Packer, node: Node) -> Results:
    """Along the one spatial axis: each row's patch is gathered, and the product is then row by row."""
    (x, w), (window, *others), axis = node.operands, node.params["windows"], node.ndim - 2
    if others or w not in packer.shared:
        raise Unpackable("only a convolution in one dimension, with shared weights, is packed")
    source, segments = _as_rows(packer, x, axis), packer.segments_of(window.steps)
    shape, (*lead, examples, _, inputs) = (segments.total, window.taps), x.shape
    places = ir.positions(shape, 1) * window.dilation - window.before
    places = places + like(segments.table("positions"), places) * window.stride
    first, count = (like(segments.per_row(source.segments.table(name)), places) for name in ("offsets", "lengths"))
    inside = (places >= 0) & (places < count)
    patches = ir.gather(source.plain, first + ir.where(inside, places, 0))
    patches = ir.where(inside.reshape(*shape, *(1,) * (x.ndim - 1)), patches, 0)
    rows = ir.merged_into(ir.moveaxis(patches, 1, patches.ndim - 2), len(lead))
    depth, precision = (
        window.taps * inputs,
        {key: x for key, x in node.params.items() if key in ("precision", "gradients")},
    )
    y = ir.matmul(
        rows.reshape(*rows.shape[:-2], depth), packer.shared[w].reshape(*lead, depth, w.shape[-1]), **precision
    )
    return [Rows.from_plain(ir.split_from(y, len(lead), segments.total, examples), segments, axis)]


def _selective_scan(packer: Packer, node: Node) -> Results:
    """The recurrence alone is padded, with steps of 0, which leave the state as it is."""
    axis = node.ndim - 2
    segments = _as_rows(packer, node.operands[0], axis).segments
    places = ir.positions((packer.examples, segments.longest), 1)
    inside = places < like(segments.table("lengths"), places)
    index = like(segments.table("offsets"), places) + ir.where(inside, places, 0)

    def padded(x: Node) -> Node:
        rows = ir.gather(Rows(packer.rows(x, segments, axis), segments, axis).plain, index)
        return ir.moveaxis(ir.where(inside.reshape(*inside.shape, *(1,) * (x.ndim - 1)), rows, 0), 1, axis + 1)

    inputs, steps, rates, writes, reads, first = node.operands
    rates, first = packer.per_example(rates), packer.per_example(first)
    y, last = ir.selective_scan(padded(inputs), padded(steps), rates, padded(writes), padded(reads), first).results
    rows = ir.gather(ir.moveaxis(y, axis + 1, 1), segments.table("examples"), segments.table("positions"))
    return [Rows.from_plain(rows, segments, axis), last]


def _reordered(x: Node, order: Node) -> Node:
    """`x[order]`, taken before a product that makes the rows wider."""
    if x.primitive is ir.reshape and x.operands[0].shape[0] == x.shape[0]:
        return _reordered(x.operands[0], order).reshape(*x.shape)
    if x.primitive is ir.matmul and x.ndim == 2 and x.operands[0].shape[1] <= x.shape[1]:
        return ir.matmul(_reordered(x.operands[0], order), x.operands[1], **x.params)
    return ir.gather(x, order)


def _scan(packer: Packer, node: Node) -> Results:
    (counts, *operands), carries, sequences = node.operands, node.params["carries"], node.params["sequences"]
    if ir.literal(counts) != 1:
        raise Unpackable("its scan is batched already")
    xs = [_as_rows(packer, x, 0) for x in operands[carries:][:sequences]]
    segments, own = (
        xs[0].segments,
        [i for i in range(carries + sequences, len(operands)) if operands[i] not in packer.shared],
    )
    init = [packer.per_example(x).reshape(packer.examples, *x.shape[1:]) for x in operands[:carries]]
    init += [packer.per_example(operands[i]) for i in own]
    found = scan(
        segments.table("counts"),
        *(ir.refilled(x, x.shape) or ir.gather(x, segments.table("longest_first")) for x in init),
        *(_reordered(x.plain, segments.table("by_steps")) for x in xs),
        *(packer.shared[x] for x in operands[carries + sequences :] if x in packer.shared),
        **node.params | {"body": carrying(node.params["body"], carries, tuple(own)), "carries": len(init)},
    ).results
    finals = [ir.gather(x, segments.table("ranks")).reshape(packer.examples, 1, *x.shape[1:]) for x in found[:carries]]
    return [
        *finals,
        *(Rows.from_plain(ir.gather(y, segments.table("from_steps")), segments, 0) for y in found[len(init) :]),
    ]


_RULES: dict[ir.Primitive | None, Callable[[Packer, Node], Results]] = {
    ir.matmul: _matmul,
    ir.slice: _slice,
    ir.concat: _concat,
    ir.gather: _gather,
    ir.scatter: _scatter,
    ir.attention: _attention,
    ir.convolution: _convolution,
    ir.selective_scan: _selective_scan,
    scan: _scan,
}


def across_rows(packer: Packer, node: Node) -> Results:
    rule = _reduce if isinstance(node.primitive, ir.Reduction) else _RULES.get(node.primitive)
    if rule:
        return rule(packer, node)
    if isinstance(node.primitive, ir.Elementwise):
        raise Unpackable("a value has two axes of varying length")
    raise Unpackable(f"{node.primitive} across the axis of varying length is not packed")
