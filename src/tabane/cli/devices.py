"""`tabane devices`."""

from tabane.devices import NAMES, get_device
from tabane.tensors.modes import current_modes


def devices() -> None:
    """List the devices. TABANE_DEVICE chooses the default."""
    default = current_modes().device
    for name in NAMES:
        print(f"{name} (default)" if default == name else name)
        for fact, value in get_device(name).describe().items():
            print(f"  {fact}: {value}")
