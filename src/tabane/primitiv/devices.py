"""The devices that a program can create."""

from tabane.primitiv.device import Device

__all__ = ["Eigen", "Naive"]


class Naive(Device):
    """The compiled CPU. With `rng_seed`, it has a reproducible random stream of its own."""

    _engine = "cpu"


class Eigen(Device):
    """The compiled CPU, exactly as `Naive`."""

    _engine = "cpu"
