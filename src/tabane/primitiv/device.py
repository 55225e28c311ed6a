"""Devices: one of the engine's, and a random stream."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Any, ClassVar

import tabane as tb
from tabane.devices import get_device
from tabane.primitiv.arguments import Uncopyable, instance, unsigned

_swapping = threading.RLock()


class Device(Uncopyable):
    """The base class of those in `devices`. Values on two Device objects do not mix, whatever the hardware."""

    _default: ClassVar[Device | None] = None
    _engine: str

    def __init__(self, rng_seed: int | None = None) -> None:
        if not hasattr(self, "_engine"):
            raise TypeError("Device is only a base class; create devices.Naive() or devices.Eigen().")
        self._seed = None if rng_seed is None else unsigned("rng_seed", rng_seed)
        self._position: int | None = None

    @staticmethod
    def set_default(dev: Device) -> None:
        Device._default = instance("Device.set_default", dev, Device)

    @staticmethod
    def get_default() -> Device:
        if Device._default is None:
            raise RuntimeError("there is no default device; call Device.set_default(devices.Naive()), or pass one.")
        return Device._default

    def dump_description(self) -> None:
        facts = {"type": type(self).__name__, "engine": self._engine} | get_device(self._engine).describe()
        print(f"Device {id(self):#x}", *(f"  {k}: {v}" for k, v in facts.items()), sep="\n", file=sys.stderr)

    def _draw(self, rule: Callable[..., tb.Tensor], *arguments: Any) -> tb.Tensor:
        """Calls `rule` with this device's stream in place of the engine's. Without a seed, the two are one."""
        with _swapping:
            if self._seed is None:
                return rule(*arguments)
            outer = tb.random.get_state()
            try:
                if self._position is None:
                    tb.seed(self._seed)
                else:
                    tb.random.set_state(self._position)
                drawn = rule(*arguments)
                self._position = tb.random.get_state()
                return drawn
            finally:
                tb.random.set_state(outer)


def device_or_default(caller: str, device: Device | None) -> Device:
    return Device.get_default() if device is None else instance(caller, device, Device)
