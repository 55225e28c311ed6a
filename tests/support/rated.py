"""A device that claims fixed speeds for the widths, so that tests choose alike on every processor."""

import functools
import math

import tabane as tb
from tabane.devices.cpu import CpuDevice
from tabane.ir.rounding import float8_e4m3


class Rated(CpuDevice):
    def __init__(self, speeds):
        super().__init__(f"cpu with {speeds}")
        self.speeds = {"None": 1} | {str(width): speed for width, speed in speeds.items()}

    def product_time(self, node, width):
        return (
            node.size * node.operands[0].shape[-1] / self.speeds[str(width)] if str(width) in self.speeds else math.inf
        )


@functools.cache
def with_integers():
    return Rated({tb.bfloat16: 2, tb.int8: 4})


@functools.cache
def with_float8():
    return Rated({tb.bfloat16: 2, float8_e4m3: 4})
