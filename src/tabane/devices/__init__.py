"""The devices, by name. Each is imported and set up on first use."""

from __future__ import annotations

import importlib

from tabane.ir.errors import DeviceError
from tabane.runtime.device import Device

NAMES = ("cpu", "reference")
_opened: dict[str, Device] = {}


def get_device(name: str | Device) -> Device:
    if isinstance(name, Device):
        return name
    if name not in NAMES:
        raise DeviceError(f"there is no device {name!r}; the devices are {' and '.join(NAMES)}.")
    if name not in _opened:
        _opened.setdefault(name, importlib.import_module(f"{__name__}.{name}").open_device())
    return _opened[name]
