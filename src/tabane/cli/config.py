"""Settings from a TOML file, and `--config`, which reads a command's options from one."""

import difflib
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from typer import BadParameter, Context

from tabane.cli.encodings import as_argument
from tabane.data.lines import decoded


def read_table(path: Path, names: Iterable[str]) -> dict[str, tuple[str, Any]]:
    """For each of the `names` that a TOML file sets, its key as written, with dashes or underscores, and its value."""
    try:
        table = tomllib.loads(decoded(path.read_bytes(), path))
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not TOML: {error}.") from None
    known = {_dashed(name): name for name in names}
    settings = {}
    for key, value in table.items():
        if isinstance(value, dict):
            raise ValueError(f"{path} has a table [{key}], and settings go at the top level; remove that heading.")
        if (name := known.get(_dashed(key))) is None:
            [nearest] = difflib.get_close_matches(_dashed(key).lower(), known, 1, cutoff=0)
            raise ValueError(f"{path} has the unknown key {key!r}; the nearest known one is {nearest!r}.")
        if name in settings:
            raise ValueError(f"{path} sets {_dashed(key)!r} twice; keep one.")
        settings[name] = key, value
    return settings


def read_config(context: Context, path: Path | None) -> Path | None:
    """Makes the file's settings the command's defaults, so that flags win."""
    if path is None:
        return None
    options = {x.name: x for x in context.command.params if x.name and x.name != "config"}
    defaults: dict[str, Any] = {}
    for name, (key, value) in read_table(path, options).items():
        option = options[name]
        try:
            if option.nargs == -1:
                typed: Any = [_as_typed(x) for x in (value if isinstance(value, list) else [value])]
            else:
                typed = _as_typed(value, getattr(option, "is_flag", False))
            option.process_value(context, typed)
        except BadParameter as error:
            raise ValueError(f"{path} has a bad value for {key!r}: {error.message}") from None
        defaults[name] = typed
    context.default_map = defaults
    return path


def _dashed(name: str) -> str:
    return name.replace("_", "-")


def _as_typed(value: Any, is_flag: bool = False) -> str:
    """As on the command line, so that the same checks apply. Given a float for an integer, they would round it."""
    if not isinstance(value, str | int | float) or (isinstance(value, bool) and not is_flag):
        raise BadParameter(f"it takes one number or string, got {value!r:.60}.")
    return as_argument(str(int(value) if isinstance(value, float) and value.is_integer() else value))
