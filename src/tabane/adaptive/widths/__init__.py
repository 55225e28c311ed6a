"""Automatic bit width."""

from tabane.adaptive.widths.policy import AutoPrecision

__all__ = ["AutoPrecision"]
