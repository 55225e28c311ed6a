"""Matrix products. A task packs some columns of the right operand, runs the tile down its rows, and hands each
finished strip, still in cache, to the fused body that stores it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from tabane.compiler.kernels import Cut, Loop, Product
from tabane.compiler.views import View
from tabane.devices.cpu.kernels.body import body_of
from tabane.devices.cpu.kernels.copy import copy_code
from tabane.devices.cpu.kernels.matrices import Matrix, Workspace
from tabane.devices.cpu.kernels.patches import patch_words, patches_code
from tabane.devices.cpu.kernels.tile import dots_code, multiply_code, panel_vectors, write_starts
from tabane.devices.cpu.language import (
    Pointer,
    Value,
    Variable,
    blocks,
    function,
    larger,
    loop,
    run,
    smaller,
    target,
    when,
    where,
)
from tabane.devices.cpu.launches import (
    Code,
    Launch,
    Tasks,
    Word,
    ceil_divide,
    leading_axes,
    leading_offsets,
    read,
    round_up,
    vector_count,
    view_words,
)
from tabane.devices.cpu.target import Target
from tabane.ir.lengths import is_fixed, typical
from tabane.ir.types import DType, int64

_PACKED_BYTES = 256 << 10  # stays in a core's second-level cache beside the left operand
_DEEPEST = 1024
_PAGE = 4096  # lines this far apart are not prefetched, and compete for few cache sets
_STRIP = 12  # rows that go from the tile to the body at a time
_TASK_ROWS = 24
_FEW_ROWS = 64  # too few to repay packing
_FEWEST_ROWS = 4  # too few to repay it even for an operand that the tile cannot read as it lies
_WORTH_STAGING = 128  # columns
_SLACK = 16  # elements past each staged row: writes may spill there, and rows then start in different cache sets


class _Form(NamedTuple):
    """What the driver's code depends on."""

    dtype: DType
    left: DType
    right: DType
    paired: bool
    in_words: bool
    gathers: bool  # each strip of the left operand is made of patches
    converts: bool  # each strip is copied to another format
    by_columns: bool  # those strips are laid out with their rows, not their depth, contiguous
    cut: Cut | None


class _Plan(NamedTuple):
    multiply: Any
    dots: Any
    copy: Any
    convert: Any
    gather: Any
    body: Any
    body_words: Any  # where they start, among the words after these
    patch_words: Any
    left: Any
    left_row_stride: Any
    left_depth_stride: Any
    right: Any
    right_depth_stride: Any
    right_column_stride: Any
    rows: Any
    columns: Any
    depth: Any
    parts: Any
    starts: Any
    strip: Any
    row_block: Any
    column_block: Any
    depth_block: Any
    packs: Any
    takes_dots: Any


def _part(plan: _Plan, part: Value) -> tuple[Value, Value]:
    start, stop = Variable(plan.depth * part // plan.parts), Variable(plan.depth * (part + 1) // plan.parts)
    with when(plan.starts.differs(0)):
        start.value, stop.value = (Pointer.at(plan.starts, int64)[part + i] for i in (0, 1))
    return start.value, stop.value


class _Left:
    """Gives the tile strips of the left operand: where they lie, or staged in scratch memory."""

    def __init__(self, form: _Form, plan: _Plan, rest: Pointer, space: Workspace) -> None:
        self._form, self._plan, self._patch_words = form, plan, rest + plan.patch_words
        lines, length = (plan.depth_block, plan.strip)[:: 1 if form.by_columns else -1]
        self._stages = [space.matrix(lines, length + _SLACK) for _ in range(form.gathers + form.converts)]

    def strip(self, offset: Value, row: Value, height: Value, k: Value, depth: Value) -> Matrix:
        form, plan, order = self._form, self._plan, -1 if self._form.by_columns else 1
        if form.gathers:
            found, (lines, elements) = self._stages[0], ((row, height), (k, depth))[::order]
            run(plan.gather, *found[:2], self._patch_words, offset, *lines, *elements)
        else:
            whole = Matrix(Pointer.at(plan.left, form.left) + offset, plan.left_row_stride, plan.left_depth_stride)
            found = Matrix(whole.place(row, k), *whole[1:][::order])
        if form.converts:
            run(plan.convert, *self._stages[-1][:2], *found, *(height, depth)[::order], 1)
            found = self._stages[-1]
        return found.T if form.by_columns else found


def generate_product(form: _Form) -> None:
    panel = panel_vectors(target()) * target().lanes(form.dtype)

    @function
    def product(words: Pointer, first: Value, last: Value, scratch: Pointer) -> None:
        (plan, rest), space = read(_Plan, words), Workspace(scratch, form.dtype)
        down, across = ceil_divide(plan.rows, plan.row_block), ceil_divide(plan.columns, plan.column_block)
        width = round_up(plan.column_block, panel)
        packed, sums = (
            space.matrix(plan.depth_block + int(form.in_words), width).start,
            space.matrix(plan.row_block, width),
        )
        left, packs, dots = _Left(form, plan, rest, space), plan.packs.differs(0), plan.takes_dots.differs(0)
        stride_in_place = where(dots, plan.right_column_stride, plan.right_depth_stride)
        for task in loop(first, last):
            block, top = task // down, task % down * plan.row_block
            matrix, start = block // across, block % across * plan.column_block
            left_offset, right_offset, part = leading_offsets(rest, matrix, 3)
            first_row, last_row = _part(plan, part) if form.cut is Cut.ROWS else (0, plan.rows)
            first_k, last_k = _part(plan, part) if form.cut is Cut.DEPTH else (0, plan.depth)
            if form.cut is Cut.ROWS:
                last_k = where(part < plan.parts - 1, plan.depth, 0)
            top += first_row
            rows, columns = smaller(last_row - top, plan.row_block), smaller(plan.columns - start, plan.column_block)
            in_stages = last_k - first_k > plan.depth_block
            right = Matrix(
                Pointer.at(plan.right, form.right) + right_offset, plan.right_depth_stride, plan.right_column_stride
            )
            # A part with no depth still has zeros to store.
            for k in loop(first_k, where(rows > 0, larger(last_k, first_k + 1), first_k), plan.depth_block):
                depth = smaller(last_k - k, plan.depth_block)
                steps = ceil_divide(depth, 2) if form.paired else depth
                packed_rows = steps + int(form.in_words)
                with when(packs & (in_stages | scratch[0].differs(block))):
                    scratch[0] = block
                    for column, count in blocks(0, columns, panel):
                        source = right.place(k, start + column)
                        run(plan.copy, packed + column * packed_rows, panel, source, *right[1:], depth, count, 1)
                        if form.in_words:
                            write_starts(packed + column * packed_rows, panel, steps)
                for row, height in blocks(0, rows, plan.strip):
                    strip, a = sums.at(where(in_stages, row, 0)), left.strip(left_offset, top + row, height, k, depth)
                    for column, count in blocks(0, columns, panel):
                        b = Pointer.either(packs, packed + column * packed_rows, right.place(k, start + column))
                        operands = *a, b, where(packs, panel, stride_in_place), height, count, where(dots, depth, steps)
                        run(where(dots, plan.dots, plan.multiply), strip.start + column, width, *operands, k - first_k)
                    with when((k + depth).equals(last_k)):
                        bounds = top + row, top + row + height, start, start + columns
                        run(plan.body, rest + plan.body_words, matrix, *bounds, 0, 0, strip.start, width)


def _evenly(size: int, limit: int, multiple: int) -> int:
    """A block size near `limit`, or below, that cuts `size` into nearly equal blocks."""
    return round_up(ceil_divide(size, ceil_divide(size, max(limit, multiple))), multiple)


class _Blocks(NamedTuple):
    strip: int
    rows: int
    columns: int
    depth: int


def _line_distance(left: View) -> int:
    """The bytes from one step in depth to the next."""
    return left.strides[-1] * left.dtype.itemsize if is_fixed(left.strides[-1]) else 0


def _blocks(kernel: Loop, product: Product, form: _Form, panel: int, threads: int) -> _Blocks:
    (rows, columns), matrices = kernel.shape[-2:], typical(math.prod(product.right.shape[:-2]))
    depth, is_known = product.right.shape[-2], is_fixed(product.right.shape[-2]) and form.cut is not Cut.DEPTH
    bytes_each = form.dtype.itemsize >> form.paired
    strip = 4 * _STRIP if form.by_columns else 2 * _STRIP if columns < panel else _STRIP
    deepest = _DEEPEST if is_known else _DEEPEST // 2
    if form.by_columns or _line_distance(product.left) >= _PAGE:
        deepest = _DEEPEST // 4 << form.paired
    depth_block = _evenly(depth, deepest, 16) if is_known else deepest
    is_staged = form.gathers or form.converts  # again for each block of columns, so those are wider
    widest = (_PACKED_BYTES << is_staged) // (depth_block * bytes_each) // panel * panel
    column_block = _evenly(typical(columns), widest, panel)
    # Threads that divide the rows each pack all the columns, which takes enough rows to repay.
    sharers, is_plain = ceil_divide(threads, matrices), product.right.strides[-1] == 1 and not form.paired
    if form.cut is Cut.ROWS or (sharers > 1 and rows < sharers * (48 if is_plain and column_block >= columns else 128)):
        column_block = min(column_block, _evenly(typical(columns), ceil_divide(typical(columns), 4 * sharers), panel))
    is_one_stage = is_known and depth <= depth_block and form.cut is None
    row_block = max(_TASK_ROWS, strip) if is_one_stage else 16 * _TASK_ROWS
    if is_fixed(rows):
        down, across = ceil_divide(rows, row_block), matrices * ceil_divide(typical(columns), column_block)
        down = down if is_one_stage or form.cut is Cut.ROWS else round_up(down, threads // math.gcd(threads, across))
        row_block = round_up(ceil_divide(rows, down), strip)
    return _Blocks(strip, row_block, column_block, depth_block)


def _suits_dots(product: Product, lanes: int) -> bool:
    """Whether both operands are contiguous in depth, so that for a few rows each weight is best read where it lies."""
    has_rows = not product.sums_pixels if product.windows else product.left.strides[-1] == 1
    return has_rows and product.right.strides[-2] == 1 and product.right.shape[-2] >= lanes and not product.in_words


def _form(product: Product, paired: bool) -> _Form:
    left, gathers = product.left, product.windows is not None
    is_turned = not gathers and left.strides[-2] == 1 and left.strides[-1] != 1
    is_scattered = is_turned and _line_distance(left) > _PAGE and product.right.shape[-1] >= _WORTH_STAGING
    converts = left.dtype != product.dtype or product.precision is not None or is_scattered
    by_columns = product.sums_pixels or (converts and is_turned)
    return _Form(
        product.dtype,
        left.dtype,
        product.right.dtype,
        paired,
        product.in_words,
        gathers,
        converts,
        by_columns,
        product.cut,
    )


def product_launch(kernel: Loop, target: Target, threads: int) -> Launch:
    assert kernel.product
    product, body, (rows, columns) = kernel.product, body_of(kernel), kernel.shape[-2:]
    left, right, dtype, precision = product.left, product.right, product.dtype, product.precision
    depth, lanes, matrices = right.shape[-2], target.lanes(dtype), math.prod(right.shape[:-2])
    form, suits_dots = _form(product, precision is not None and target.multiplies_pairs), _suits_dots(product, lanes)
    few = _FEWEST_ROWS * (matrices if product.cut is Cut.ROWS else 1)
    takes_dots = suits_dots and is_fixed(rows) and rows <= few
    size = _blocks(kernel, product, form, panel := panel_vectors(target) * lanes, threads)
    is_ready = right.strides[-1] == 1 and right.dtype == dtype and precision is None and columns % lanes == 0
    packs = form.in_words or not (takes_dots or (is_ready and rows <= _FEW_ROWS))

    part_numbers = View(None, int64, right.shape, (int(product.cut is not None), *(0,) * len(right.shape)))
    lead = leading_axes(right.shape, [left, right, part_numbers])
    patches = patch_words(left, product.windows) if product.windows else []
    routines: list[Word] = [  # with those that only another batch size needs, which then compiles nothing
        multiply_code(dtype, 4 if form.in_words else 1 + form.paired),
        dots_code(dtype, right.dtype, precision, form.paired) if suits_dots else 0,
        copy_code(dtype, right.dtype, precision, 0 if form.paired else None),
        copy_code(dtype, left.dtype, precision, 1 - form.by_columns if form.paired else None) if form.converts else 0,
        patches_code(dtype, len(product.windows)) if product.windows else 0,
        body.code,
    ]
    words = [*routines, len(lead) + len(patches), len(lead), *view_words(left), *view_words(right)]
    words += [rows, columns, depth, right.shape[0], product.starts or 0, *size]
    words += [int(packs), int(takes_dots)]
    staged = (form.gathers + form.converts) * (size.strip + 2 * _SLACK) * (size.depth + 2 * _SLACK)
    results = 1 if product.cut is Cut.ROWS else matrices
    terms = vector_count(depth, 2) * (matrices // right.shape[0] if product.cut else matrices)
    return Launch(
        f"{'convolution' if form.gathers else 'matmul'} {left.shape} @ {right.shape} {body.name}",
        Code("product", generate_product, (form,)),
        [*_Plan._make(words), *lead, *patches, *body.words],
        Tasks(matrices, rows, size.rows, columns, size.columns),
        vector_count(columns, lanes) * (rows + 4) * (terms + results * body.cost),
        ((size.depth + 1 + size.rows) * round_up(size.columns, panel) + staged) * dtype.itemsize,
    )
