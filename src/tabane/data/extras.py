"""Optional libraries, which are imported on use."""

from __future__ import annotations

import importlib
from typing import Any


def from_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this needs {error.name}; run: pip install 'tabane[{extra}]'", name=error.name
        ) from None
