"""Implicit GEMM: a convolution's left operand has a row of patch elements for each output pixel. It never exists
whole. A product asks for one strip at a time, which stays in cache."""

from __future__ import annotations

from tabane.compiler.views import View
from tabane.devices.cpu.kernels.windows import all_within, nested, place_of, read_windows, unravelled, window_words
from tabane.devices.cpu.language import (
    Pointer,
    Value,
    Variable,
    constant,
    first_lanes,
    function,
    lane_numbers,
    larger,
    loop,
    repeat,
    smaller,
    target,
    when,
)
from tabane.devices.cpu.launches import Code, Word
from tabane.ir.types import DType, bool_, int32, uint32
from tabane.ir.windows import Windows


def patches_code(dtype: DType, rank: int) -> Code:
    return Code("patches", generate_patches, (dtype, rank))


def patch_words(x: View, windows: Windows) -> list[Word]:
    """Neighbouring taps along the last axis are copied as one run, if they are neighbours in memory."""
    channels, last = x.shape[-1], windows[-1]
    farthest = max(last.span, last.size, last.stride, abs(last.before)) * channels
    is_one_run = last.dilation == 1 and x.strides[-2] == channels and farthest < 2**30
    runs = last._replace(taps=1) if is_one_run else last
    return [channels * last.taps // runs.taps, channels * is_one_run, *window_words((*windows[:-1], runs), [x])]


def generate_patches(dtype: DType, rank: int) -> None:
    lanes = target().lanes(dtype)

    @function
    def patches(
        out: Pointer,
        out_stride: Value,
        words: Pointer,
        offset: Value,
        first_pixel: Value,
        pixels: Value,
        first_element: Value,
        elements: Value,
    ) -> None:
        """Writes rows of patch elements, and may spill up to a vector past each."""
        out, run_length, merged_channels = out.to(dtype), words[0], words[1]
        axes, (x,), _ = read_windows(words + 2, rank, [dtype])
        *outer, last = axes
        done = Variable(0)
        with repeat(lambda: done.value < pixels):  # the pixels of one line at a time
            example, *steps = unravelled(first_pixel + done.value, [axis.steps for axis in axes])
            count, element = smaller(last.steps - steps[-1], pixels - done.value), Variable(-first_element)
            for taps in nested([axis.taps for axis in axes]):
                start, stop = larger(-element.value, 0), smaller(elements - element.value, run_length)
                with when(start < stop):
                    places = list(map(place_of, axes, steps, taps))
                    has_line = all_within(places, [axis.size for axis in outer], constant(True, bool_))
                    source, target_ = x.at(example, *places) + offset, out + done.value * out_stride + element.value
                    # A merged run is bounded element by element, and any other by its pixel.
                    unit, is_merged = larger(merged_channels, 1), (merged_channels > 0).astype(int32)
                    limit = (last.size * unit * has_line.astype(unit.dtype)).astype(uint32)
                    for at in loop(start, stop, lanes):
                        wanted = first_lanes(stop - at, lanes)
                        position = Variable(
                            (lane_numbers(lanes) + at.astype(int32)) * is_merged + (places[-1] * unit).astype(int32)
                        )
                        for i in loop(0, count):
                            inside = wanted & (position.value.astype(uint32) < limit)
                            found = (source + at + i * last.stride * x.strides[-1]).load(lanes, inside)
                            (target_ + at + i * out_stride).store(found)
                            position.value += (last.stride * unit).astype(int32)
                element.value += run_length
            done.value += count
