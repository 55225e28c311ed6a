"""Sample operands for every primitive. A new elementwise primitive needs an entry only if its domain is narrow."""

import inspect
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

from tabane import ir
from tabane.ir import Program
from tabane.ir.types import DTYPES, FLOATS, HALVES, INTEGERS, Type, bfloat16, bool_, float32, float64, int64
from tabane.ir.windows import Window, sizes_of, steps_of, taps_of

SIZES = (0, 1, 2, 7, 17, 65, 257)
LARGE = 70_001
WIDE = frozenset(dtype for dtype in DTYPES if dtype.itemsize >= 4)


def in_order(dtypes):
    return sorted(dtypes, key=lambda dtype: dtype.name)


def special_values(dtype):
    if dtype == bool_:
        return np.array([False, True])
    if dtype in INTEGERS:
        info, bits = np.iinfo(dtype), 8 * dtype.itemsize
        values = {0, 1, 2, 3, 7, bits - 1, bits, bits + 1, info.max - 1, info.max, info.max // 2 + 1, info.min + 1}
        return np.array(sorted(values | ({-1, -2, -7, -bits, info.min} if info.min else set())), dtype)
    info = ml_dtypes.finfo(dtype)
    magnitudes = [0, info.smallest_subnormal, info.tiny, 0.5, 1, 1.5, 2, 2.5, 3, 100, info.max, math.inf]
    return np.array([math.nan, *(sign * float(x) for x in magnitudes for sign in (1, -1))]).astype(dtype)


class Draw:
    """Seeded arrays of one dtype."""

    def __init__(self, dtype, seed=0):
        self.dtype, self.rng = dtype, np.random.default_rng(seed)

    def __call__(self, *shape, within=(-2, 2)):
        """Floats `within` a range, or integers of any size."""
        if self.dtype in FLOATS:
            return np.asarray(self.rng.uniform(*within, shape)).astype(self.dtype)
        low, high = (0, 1) if self.dtype == bool_ else (np.iinfo(self.dtype).min, np.iinfo(self.dtype).max)
        return np.asarray(self.rng.integers(low, high, shape, self.dtype, endpoint=True))

    def among(self, values, *shape):
        return np.asarray(self.rng.choice(np.asarray(values), shape)).astype(self.dtype)

    def indices(self, size, *shape):
        return np.asarray(self.rng.integers(0, size, shape))

    def sprinkled(self, x, values=(math.nan, math.inf, -math.inf, 0.0)):
        """A float array with a few elements replaced, the last among them. Other arrays are unchanged."""
        if self.dtype in FLOATS and x.size:
            x.flat[[-1, *self.rng.integers(0, x.size, len(values) - 1)]] = values
        return x


class Case:
    """The operands and static parameters of one application."""

    def __init__(self, *operands, **params):
        self.operands, self.params = operands, params

    def __repr__(self):
        params = [f"{name}={value}" for name, value in self.params.items()]
        return f"({', '.join([*(repr(Type(x.shape, x.dtype)) for x in self.operands), *params])})"


@dataclass
class Samples:
    """Functions from a Draw to a list of Cases, and how closely devices must agree on them.

    Attributes:
        small: a few elements at which the primitive is smooth, for finite differences and batching.
        typed: run in every dtype. The list has the same length for each.
        shaped: run in one dtype.
        viewed: run on transposed, sliced, reversed and broadcast operands, in one dtype. By default, `typed`.
        fixed: float operands that are not differentiated.
    """

    small: Callable
    typed: Callable
    shaped: Callable = lambda draw: []
    viewed: Callable | None = None
    dtypes: frozenset = DTYPES
    fixed: tuple = ()
    tolerance: dict = field(default_factory=dict)

    def preferred(self, dtype):
        return dtype if dtype in self.dtypes else int64


SUMMED = {"ulps": 64, "accumulated": True}

DOMAINS = {
    **dict.fromkeys(["sqrt", "log", "log2", "log10", "log1p", "power", "divide"], (0.3, 3)),
    **dict.fromkeys(["arcsin", "arccos", "arctanh", "tan"], (-0.9, 0.9)),
    "arccosh": (1.2, 3),
}
EITHER_ZERO = {"maximum", "minimum", "relu"}  # NumPy's choice between 0.0 and -0.0 varies by machine
MIXED = 1031  # enough for every pair of special values


def _elementwise(primitive):
    name, within = primitive.name, DOMAINS.get(primitive.name, (-2, 2))
    rule = primitive.reference
    arity = 3 if name == "select" else getattr(rule, "nin", None) or len(inspect.signature(rule).parameters)

    def fitted(draw, operands):
        if name == "select":
            operands[0] = draw.indices(2, *operands[0].shape).astype(bool_)
        if name == "scale_by_power_of_two":
            reach = {8: 2044, 4: 252, 2: 30}[draw.dtype.itemsize] if operands[0].size > 6 else 3
            operands[1] = draw.among(range(-reach, reach + 1), *operands[1].shape)
        return Case(*operands)

    def plain(draw, *shape):
        return fitted(draw, [draw(*shape, within=within) for _ in range(arity)])

    def mixed(draw):
        special = np.array(list(itertools.product(special_values(draw.dtype), repeat=arity)), draw.dtype)
        special = draw.rng.permutation(special)[: MIXED - 200]
        wide, ordinary = draw(100, arity, within=(-60, 60)), draw(MIXED - 100 - len(special), arity, within=within)
        return fitted(draw, list(draw.rng.permutation(np.concatenate([special, wide, ordinary])).T))

    rounds_differently = primitive.libm or name in ("sigmoid", "fma")
    return Samples(
        small=lambda draw: [plain(draw, 2, 3), plain(draw)],
        typed=lambda draw: [mixed(draw), *(plain(draw, size) for size in SIZES if size != 1)],
        shaped=lambda draw: [plain(draw, 1), plain(draw, LARGE)],
        viewed=lambda draw: [plain(draw, 19, 35)],
        dtypes=primitive.accepts,
        fixed=(1,) if name == "scale_by_power_of_two" else (),
        tolerance={"ulps": 8 if rounds_differently else 0, "signed_zeros": name not in EITHER_ZERO},
    )


def _casts(draw):
    cases = []
    for target in in_order(DTYPES):
        x = np.concatenate([np.resize(special_values(draw.dtype), 25), draw(20), draw(20, within=(-300, 300))])
        if draw.dtype in FLOATS and target in INTEGERS:  # NumPy leaves values that do not fit undefined
            info = np.iinfo(target)
            with np.errstate(all="ignore"):
                x[-4:] = np.array([0.75 * info.max, 0.75 * info.min, info.min, 0.5 * info.max]).astype(draw.dtype)
                wide = x.astype(float64)
            x[~((wide >= info.min) & (wide < info.max))] = 0
        elif draw.dtype in FLOATS and target in HALVES:  # ties, which round to even
            eps = float(ml_dtypes.finfo(target).eps)
            x[-4:] = [1 + eps / 2, 1 + 3 * eps / 2, -1 - eps / 2, 2 - eps / 2]
        cases.append(Case(x, dtype=target))
    return cases


def _bitcasts(draw):
    def other(kind):
        return np.dtype(f"{kind if draw.dtype.itemsize > 1 else 'u'}{draw.dtype.itemsize}")

    return [Case(draw(65), dtype=other("u" if draw.dtype in FLOATS else "f")), Case(draw(17), dtype=other("i"))]


def _subsets(rank):
    return [axes for count in range(1, rank + 1) for axes in itertools.combinations(range(rank), count)]


def _factors(draw, *shape):
    """Numbers whose product neither overflows nor, for integers, collapses to zero."""
    if draw.dtype not in FLOATS:
        return draw(*shape) | draw.dtype.type(1) if draw.dtype != bool_ else draw.among([1] * 30 + [0], *shape)
    if math.prod(shape) > 5000:
        return draw.sprinkled(draw.among([1, -1], *shape), (2, 0.5, 4, 2))
    return draw.among([1, -1], *shape) * draw(*shape, within=(0.9, 1.1))


def _reduction(name):
    def values(draw, *shape):
        if name == "reduce_prod":
            return _factors(draw, *shape)
        # All on one side of zero, so that a vector padded with zeros gives a wrong extremum.
        return draw(*shape, within=(-2, -0.5) if name == "reduce_max" else (0.5, 2))

    def shaped(draw):
        sizes = SIZES if name in ("reduce_sum", "reduce_prod") else SIZES[1:]
        return [
            *(Case(values(draw, *shape), axes=axes) for shape in [(3, 17, 5), (2, 1, 65)] for axes in _subsets(3)),
            *(Case(values(draw, 3, 2, 5, 17), axes=axes) for axes in (_subsets(4) if name == "reduce_sum" else [])),
            *(Case(values(draw, *shape), axes=(1,)) for n in sizes for shape in [(3, n), (n, 3), (2, n, 17)]),
            *(Case(values(draw, *shape), axes=(0,)) for shape in [(LARGE,), (LARGE, 3), (3, LARGE), (1031, 257)]),
            *(Case(values(draw, *shape), axes=(1,)) for shape in [(LARGE, 3), (3, LARGE), (1031, 257)]),
        ]

    return Samples(
        small=lambda draw: (
            [Case(draw(2, 3, 2), axes=axes) for axes in _subsets(3)]
            + [Case(draw(3, 3) * np.array([[0, 1, 1], [0, 0, 1], [1, 1, 1]]), axes=(1,))] * (name == "reduce_prod")
        ),
        typed=lambda draw: [Case(draw.sprinkled(values(draw, 19, 67)), axes=(axis,)) for axis in (0, 1)],
        shaped=shaped,
        viewed=lambda draw: [Case(values(draw, 19, 35), axes=axes) for axes in _subsets(2)],
        tolerance={"ulps": 128} if name in ("reduce_sum", "reduce_prod") else {},
    )


def _along_axis(values, small=Draw.__call__, **options):
    return Samples(
        small=lambda draw: [Case(small(draw, 2, 5), axis=axis) for axis in (0, 1)] + [Case(small(draw, 1), axis=0)],
        typed=lambda draw: [Case(draw.sprinkled(values(draw, 19, 35)), axis=axis) for axis in (0, 1)],
        shaped=lambda draw: [
            *(Case(values(draw, *shape), axis=1) for n in SIZES for shape in [(3, n), (n, 3), (2, n, 17)]),
            Case(values(draw, LARGE), axis=0),
        ],
        **options,
    )


def _with_ties(draw, *shape):
    x = np.where(draw.indices(2, *shape), draw(*shape), draw.among(special_values(draw.dtype), *shape))
    return x.astype(draw.dtype)


def _with_zeros(draw, *shape):
    x = draw(*shape)
    x.flat[1::3] = 0
    return x


def _products(draw, *sizes):
    return [Case(draw(*lead, m, k), draw(*lead, k, n)) for *lead, m, k, n in sizes]


def _shaped_products(draw):
    odd = itertools.product((0, 1, 2, 7, 17), (0, 1, 3, 65), (1, 2, 17, 65))
    blocks = [(257, 131, 67), (67, 1031, 35), (13, 67, 1031), (1031, 17, 5), (300, 520, 270), (1, 257, 257)]
    stacked = [(1, 5, 7, 3), (0, 2, 3, 4), (3, 1, 17, 1), (2, 3, 17, 5, 33), (67, 3, 2, 5), (3, 65, 130, 67)]
    (special,) = _products(draw, (9, 17, 35))
    draw.sprinkled(special.operands[0])
    deep = [(5, 20_001, 19), (2, 33, 9001, 3)]
    halved = _products(draw, (1, 1, 1), (2, 65, 17), (7, 3, 65), *blocks[:3], *stacked[3:], deep[0])
    rounded = [Case(*case.operands, precision=bfloat16) for case in halved]
    return [*_products(draw, *odd, *blocks, *stacked, *deep), special, *rounded]


def _attention_extras(draw, rows, keys):
    """Sets of optional operands: none, causal, a band that leaves some queries blind, and masks."""
    own = np.broadcast_to(np.arange(rows[-1])[:, None], (*rows, 1))
    first = own - draw.indices(keys // 2 + 2, *rows, 1)
    sees = draw.indices(3, *rows, keys) > 0
    return [
        {},
        {"stop": own + 1},
        {"first": first, "stop": first + draw.indices(keys + 1, *rows, 1), "seeds": draw.indices(2**62, *rows, 1)},
        {"mask": sees},
        {"stop": own + 1, "mask": np.where(sees, draw(*rows, keys), -np.inf).astype(draw.dtype)},
    ]


def _attention(sizes, gradient, smooth=False):
    def cases(draw):
        found = []
        for *lead, queries, keys, depth, width in sizes:
            for extras in _attention_extras(draw, (*lead, queries), keys):
                if smooth:  # a log-sum-exp of -inf has no finite difference
                    extras |= (
                        {"first": np.zeros_like(extras["first"]), "stop": extras["stop"].clip(1)}
                        if "first" in extras
                        else {}
                    )
                    if "mask" in extras:
                        extras["mask"] = draw(*lead, queries, keys)
                operands = [draw(*lead, queries, depth), draw(*lead, keys, depth), draw(*lead, keys, width)]
                params = {
                    "scale": 0.9 / math.sqrt(depth),
                    "dropout": 0.25 * ("seeds" in extras),
                    "given": tuple(extras),
                }
                if gradient:
                    out, log_total = ir.attention.reference(*operands, *extras.values(), **params)
                    g = draw(*out.shape)
                    operands += [g, log_total, (g * out).sum(-1, keepdims=True)]
                found.append(Case(*operands, *extras.values(), **params))
        return found

    return cases


def _attention_samples(gradient):
    awkward = [(1, 1, 1, 1), (1, 67, 16, 16), (7, 2, 3, 5), (2, 3, 17, 17, 8, 8), (5, 65, 17, 33), (2, 64, 64, 32, 32)]
    return Samples(
        small=_attention([(2, 2, 3, 2, 1)], gradient, smooth=True),
        typed=_attention([(2, 19, 35, 7, 17)], gradient),
        shaped=_attention([*awkward, (257, 257, 65, 65), (2, 131, 521, 16, 8), (521, 131, 8, 16)], gradient),
        dtypes=FLOATS - HALVES,
        tolerance=SUMMED,
    )


def _window(size, taps, stride=1, dilation=1, before=0, after=None):
    padded = size + before + (before if after is None else after)
    return Window(size, taps, (padded - (taps - 1) * dilation - 1) // stride + 1, stride, dilation, before)


SMALL_WINDOWS = [(_window(4, 2, 2, 1, 1),), (_window(3, 2, before=1, after=0), _window(3, 2, dilation=2))]
SAME = _window(9, 3, before=1), _window(14, 3, before=1)
AWKWARD_WINDOWS = [
    (_window(1, 1),),
    (_window(37, 5, 3, 2, 4, 1),),
    (_window(131, 33, before=32, after=0),),
    (_window(5, 2, 4, 3, 6),),
    (_window(8, 1, 2), _window(9, 1, 2)),
    (_window(7, 1), _window(5, 1)),
    (_window(15, 7, 2, 1, 3), _window(17, 7, 2, 1, 3)),
    (_window(8, 3, 2, 1, 1), _window(33, 2, 1, 3, 0, 2)),
    (_window(4, 2, 2), _window(5, 3, 1, 1, 1), _window(6, 2, 1, 2)),
]
THREE_TAPS = [
    SAME,
    (_window(3, 3), _window(30, 3, before=3, after=0)),
    (_window(70, 3, before=2),),
    (_window(5, 3, before=1), _window(4, 3), _window(6, 3, before=1)),
]


def _convolutions(name):
    def case(draw, windows, lead, examples, inputs, outputs, algorithm="auto", **params):
        x, y = draw(*lead, examples, *sizes_of(windows), inputs), draw(*lead, examples, *steps_of(windows), outputs)
        w = draw(*lead, *taps_of(windows), inputs, outputs)
        operands = {"convolution": (x, w), "convolution_transpose": (y, w), "convolution_weights": (x, y)}[name]
        operands = [each.astype(params.get("precision", each.dtype)).astype(each.dtype) for each in operands]
        return Case(*operands, windows=windows, algorithm=algorithm, **params)

    def shaped(draw):
        channels = [((), 2, 3, 17), ((2,), 3, 19, 5), ((19,), 2, 1, 1), ((3,), 1, 1, 2)]
        direct = itertools.product(AWKWARD_WINDOWS, channels)
        wide = [((), 5, 130, 67), ((), 70, 16, 16), ((), 0, 3, 2), ((), 2, 0, 2), ((), 2, 3, 0)]
        return [
            *(case(draw, windows, *sizes, "direct") for windows, sizes in direct),
            *(case(draw, windows, *channels[i % 4], "fft") for i, windows in enumerate(AWKWARD_WINDOWS)),
            *(case(draw, windows, *sizes, "winograd") for windows in THREE_TAPS for sizes in channels[:3]),
            *(case(draw, SAME, *sizes, algorithm) for sizes in wide for algorithm in ir.ALGORITHMS),
            *(case(draw, SAME, *channels[1], algorithm, precision=bfloat16) for algorithm in ir.ALGORITHMS),
            *(case(draw, SAME, *sizes, precision=bfloat16) for sizes in (channels[0], channels[2], wide[0])),
        ]

    return Samples(
        small=lambda draw: [case(draw, windows, lead, 2, 2, 1) for windows, lead in zip(SMALL_WINDOWS, [(2,), ()])],
        typed=lambda draw: [
            *(case(draw, SAME, (), 2, 5, 19, algorithm) for algorithm in ir.ALGORITHMS[1:]),
            case(draw, SAME, (19,), 2, 1, 1),
        ],
        shaped=shaped,
        dtypes=FLOATS - HALVES,
        tolerance=SUMMED,
    )


def _pools(backward):
    def case(draw, windows, *outer, values=Draw.__call__):
        x = values(draw, *outer[:-1], *sizes_of(windows), outer[-1])
        y, chosen = ir.max_pool.reference(x, windows)
        return Case(*((draw(*y.shape), chosen) if backward else (x,)), windows=windows)

    return Samples(
        small=lambda draw: [case(draw, windows, 2, 2) for windows in SMALL_WINDOWS],
        typed=lambda draw: [case(draw, SAME, 2, 19, values=_with_ties)],
        shaped=lambda draw: [case(draw, each, *outer) for each in AWKWARD_WINDOWS for outer in [(1,), (2, 3, 35)]],
        dtypes=FLOATS - HALVES,
        tolerance={"ulps": 8 * backward, "accumulated": backward},
    )


def _grouped(name):
    def case(draw, *sizes, **params):
        """Some groups get no row, and some rows no group."""
        *lead, groups, rows, inputs, outputs = sizes
        x, choices = draw(*lead, rows, inputs), draw.indices(groups + 1, *lead, rows) ** 2 // groups
        if name == "grouped_matmul":
            return Case(x, draw(*lead, groups, inputs, outputs), choices, **params)
        return Case(x, draw(*lead, rows, outputs), choices, groups=groups, **params)

    sizes = [(1, 1, 1, 1), (3, 0, 4, 5), (8, 2, 64, 48), (2, 3, 5, 17, 3, 33), (4, 1031, 35, 67), (3, 67, 1100, 130)]
    return Samples(
        small=lambda draw: [case(draw, 3, 4, 2, 2), case(draw, 2, 2, 3, 1, 2)],
        typed=lambda draw: [case(draw, 5, 37, 19, 35)],
        shaped=lambda draw: [case(draw, *each, **params) for each in sizes for params in ({}, {"precision": bfloat16})],
        dtypes=FLOATS - HALVES,
        tolerance=SUMMED,
    )


def _selective_scans(gradient):
    def case(draw, *sizes):
        *lead, length, size, channels = sizes
        rows, state, rates = (*lead, length), (*lead, size, channels), (-2, -0.1)
        operands = [draw(*rows, channels), draw(*rows, channels, within=(0.01, 1)), draw(*state, within=rates)]
        operands += [draw(*rows, size), draw(*rows, size), draw(*state)]
        return Case(*operands, *([draw(*rows, channels), draw(*state)] if gradient else []))

    sizes = [(1, 1, 1), (2, 3, 16, 16, 16), (131, 3, 67), (2, 33, 17, 130)]
    return Samples(
        small=lambda draw: [case(draw, 3, 2, 2), case(draw, 2, 1, 1, 2)],
        typed=lambda draw: [case(draw, 2, 35, 5, 19)],
        shaped=lambda draw: [case(draw, *each) for each in sizes],
        dtypes=FLOATS - HALVES,
        tolerance=SUMMED,
    )


def _tables(draw):
    return [Case(bits=draw(*shape).tobytes(), type=Type(shape, draw.dtype)) for shape in [(3, 17), (1,)]]


def _indexing(draw, shape, index_shape, count):
    return [draw.indices(size, *index_shape) for size in shape[:count]]


SMALL_INDEXING = [((3, 2), (5,), 1), ((2, 3), (2, 2), 2), ((3, 2), (), 1), ((2, 2, 2), (3,), 2)]
TYPED_INDEXING = [((7, 17), (5, 13), 1), ((7, 17), (5, 13), 2)]
SHAPED_INDEXING = [
    *SMALL_INDEXING,
    *(((7, n), (17,), 1) for n in SIZES),
    *(((7, 3), (n,), count) for n in SIZES for count in (1, 2)),
    ((1,), (17,), 1),
    ((3, 4, 5, 2), (2, 9), 3),
    ((1031,), (LARGE,), 1),
    ((257, 65), (1031,), 1),
]


def _gathers(layouts):
    return lambda draw: [Case(draw(*shape), *_indexing(draw, shape, *rest)) for shape, *rest in layouts]


def _scatters(layouts, special=False):
    def cases(draw):
        found = []
        for (shape, index_shape, count), mode in itertools.product(layouts, ("set", "add", "max", "min")):
            updates = draw(*index_shape, *shape[count:])
            operands = draw(*shape), draw.sprinkled(updates) if special else updates
            # 16-bit floats are widened before they accumulate.
            mode = "set" if draw.dtype in HALVES else mode
            found.append(Case(*operands, *_indexing(draw, shape, index_shape, count), mode=mode))
        return found

    return cases


def _checks(draw, *shape):
    signed = draw.dtype.kind == "i"
    ignore = -100 if signed else 200
    return [
        Case(draw.among(range(7), *shape), size=7, wrap=False, ignore=None),
        Case(draw.among(range(-7 * signed, 7), *shape), size=7, wrap=True, ignore=None),
        Case(draw.among([0, 3, 6, ignore], *shape), size=7, wrap=False, ignore=ignore),
    ]


WINDOWS = [(1, 3, 1), (0, 3, 2), (4, 5, -1), (3, 2, -3), (4, 1, 1), (2, 0, 1)]  # start, count and step, within 5


def _slices(draw, width):
    return [
        Case(draw(*ir.replaced((width, width), axis, 5)), axis=axis, start=start, count=count, step=step)
        for axis in (0, 1)
        for start, count, step in WINDOWS
    ]


def _unslices(draw, width):
    return [
        Case(draw(*ir.replaced((width, width), axis, count)), axis=axis, start=start, size=5, step=step)
        for axis in (0, 1)
        for start, count, step in WINDOWS
    ]


def _concats(draw, width, *lengths):
    return [Case(*(draw(*ir.replaced((width, width), axis, n)) for n in lengths), axis=axis) for axis in (0, 1)]


def _constants(draw, *shape):
    values = np.resize(special_values(draw.dtype)[::-1], 3)
    return [Case(bits=value.tobytes(), type=Type(shape, draw.dtype)) for value in values]


def _custom(draw):
    out, argument, residual = draw(3), draw(3), draw(3)
    backward = Program.trace(ir.multiply, [Type((3,), draw.dtype)] * 2)
    return [Case(out, argument, residual, count=1, backward=backward)]


def _keys(draw):
    return [Case(draw(), shape=(3, 5)), Case(draw(2), shape=(17,)), Case(draw(), shape=())]


SAMPLES = {name: _elementwise(each) for name, each in ir.PRIMITIVES.items() if isinstance(each, ir.Elementwise)} | {
    "cast": Samples(
        small=lambda draw: [Case(draw.among(np.arange(-64, 64) / 32, 2, 3), dtype=float32)],
        typed=_casts,
        viewed=lambda draw: [Case(draw(19, 35), dtype=target) for target in (float64, *in_order(HALVES))],
        tolerance={"signed_zeros": True},
    ),
    "bitcast": Samples(small=_bitcasts, typed=_bitcasts, dtypes=ir.bitcast.accepts),
    "constant": Samples(
        small=lambda draw: _constants(draw, 2, 3),
        typed=lambda draw: _constants(draw, 17),
        shaped=lambda draw: [case for shape in [(), (0,), (1,), (3, 65)] for case in _constants(draw, *shape)],
        tolerance={"signed_zeros": True},
    ),
    "iota": Samples(
        small=lambda draw: [Case(size=3)],
        typed=lambda draw: [Case(size=size) for size in (*SIZES, LARGE)],
        dtypes=frozenset({int64}),
    ),
    "reshape": Samples(
        small=lambda draw: [Case(draw(2, 3), shape=(3, 1, 2)), Case(draw(1), shape=())],
        typed=lambda draw: [Case(draw(6, 35), shape=shape) for shape in [(210,), (10, 21), (2, 3, 5, 7)]],
        shaped=lambda draw: [Case(draw(n, 6), shape=(3, n, 2)) for n in SIZES],
    ),
    "transpose": Samples(
        small=lambda draw: [Case(draw(2, 3, 2), axes=axes) for axes in itertools.permutations(range(3))],
        typed=lambda draw: [Case(draw(19, 35), axes=(1, 0))],
        shaped=lambda draw: [
            *(Case(draw(3, 17, 5), axes=axes) for axes in itertools.permutations(range(3))),
            *(Case(draw(m, n), axes=(1, 0)) for m in SIZES for n in SIZES),
            Case(draw(2, 7, 3, 17), axes=(0, 2, 1, 3)),
        ],
    ),
    "broadcast": Samples(
        small=lambda draw: [Case(draw(*shape), shape=(2, 3, 2)) for shape in [(), (2,), (3, 1), (2, 1, 2)]],
        typed=lambda draw: [Case(draw(*shape), shape=(3, 7, 17)) for shape in [(7, 1), (3, 1, 17)]],
        shaped=lambda draw: [Case(draw(*old), shape=(3, n)) for n in SIZES for old in [(), (n,), (3, 1)]],
    ),
    "slice": Samples(
        small=lambda draw: _slices(draw, 2),
        typed=lambda draw: [Case(draw(3, 67), axis=1, start=33, count=17, step=step) for step in (1, 2, -1)],
        shaped=lambda draw: [case for n in (0, 1, 17) for case in _slices(draw, n)],
    ),
    "unslice": Samples(
        small=lambda draw: _unslices(draw, 2),
        typed=lambda draw: [Case(draw(3, 17), axis=1, start=33, size=67, step=step) for step in (1, -2)],
        shaped=lambda draw: [case for n in (0, 1, 17) for case in _unslices(draw, n)],
    ),
    "concat": Samples(
        small=lambda draw: _concats(draw, 2, 1, 0, 3),
        typed=lambda draw: _concats(draw, 19, 3, 17),
        shaped=lambda draw: [*(case for n in (0, 1, 7) for case in _concats(draw, n, *SIZES))],
    ),
    **{name: _reduction(name) for name in ("reduce_sum", "reduce_prod", "reduce_max", "reduce_min")},
    "cumsum": _along_axis(lambda draw, *shape: draw(*shape, within=(0.5, 2)), dtypes=WIDE, tolerance={"ulps": 128}),
    "cumprod": _along_axis(_factors, small=_with_zeros, dtypes=WIDE, tolerance={"ulps": 64}),
    "argsort": _along_axis(_with_ties),
    "largest": Samples(
        small=lambda draw: [Case(_with_ties(draw, 2, 5), k=3)],
        typed=lambda draw: [Case(_with_ties(draw, 19, 35), k=k) for k in (1, 4, 35)],
        shaped=lambda draw: [Case(_with_ties(draw, 3, n), k=min(n, 5)) for n in (*SIZES, LARGE)],
        dtypes=frozenset({np.dtype(np.int32), int64}),
    ),
    "matmul": Samples(
        small=lambda draw: _products(draw, (2, 3, 2), (2, 1, 3, 2)),
        typed=lambda draw: _products(draw, (19, 23, 35), (3, 5, 7, 17)),
        shaped=_shaped_products,
        viewed=lambda draw: [
            Case(*case.operands, **params)
            for case in _products(draw, (19, 23, 35), (3, 5, 7, 17), (2, 70, 37))
            for params in ({}, {"precision": bfloat16})
        ],
        dtypes=WIDE,
        tolerance=SUMMED,
    ),
    "attention": _attention_samples(gradient=False),
    "attention_gradient": _attention_samples(gradient=True),
    **{each.name: _convolutions(each.name) for each in ir.CONVOLUTIONS},
    "max_pool": _pools(backward=False),
    "max_unpool": _pools(backward=True),
    **{name: _grouped(name) for name in ("grouped_matmul", "grouped_weights")},
    "selective_scan": _selective_scans(gradient=False),
    "selective_scan_gradient": _selective_scans(gradient=True),
    "table": Samples(_tables, _tables),
    "check_index": Samples(
        small=lambda draw: _checks(draw, 2, 3),
        typed=lambda draw: _checks(draw, 5, 13),
        shaped=lambda draw: [case for shape in [(), *zip(SIZES), (LARGE,)] for case in _checks(draw, *shape)],
        dtypes=INTEGERS,
    ),
    "gather": Samples(_gathers(SMALL_INDEXING), _gathers(TYPED_INDEXING), _gathers(SHAPED_INDEXING)),
    "scatter": Samples(
        small=_scatters(SMALL_INDEXING),
        typed=_scatters(TYPED_INDEXING[:1], special=True),
        shaped=_scatters(SHAPED_INDEXING),
        tolerance=SUMMED,
    ),
    "random_bits": Samples(
        small=_keys,
        typed=_keys,
        shaped=lambda draw: [Case(draw(), shape=(size,)) for size in (*SIZES, LARGE)],
        dtypes=frozenset({int64}),
    ),
    "custom_gradient": Samples(_custom, _custom, dtypes=frozenset({float32, float64}), fixed=(1, 2)),
}
