"""Chat templates: Jinja programs that come with a checkpoint, and so run only in Jinja's sandbox."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, Never

from tabane.data.extras import from_extra


def render(template: str, variables: Mapping[str, Any], source: str) -> str:
    jinja = from_extra("jinja2", "hub")
    try:
        text: str = _compiled(template).render(variables)
    except (jinja.TemplateError, TypeError) as error:
        raise ValueError(f"the chat template of {source} failed on these messages: {error}") from None
    return text


@functools.lru_cache(maxsize=16)
def _compiled(template: str) -> Any:
    """The settings and names are those that transformers offers, since templates are written against them."""
    from jinja2 import TemplateError
    from jinja2.ext import Extension, loopcontrols
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Generation(Extension):
        """{% generation %} marks the assistant's part for training, and changes no text."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def refuse(message: str) -> Never:
        raise TemplateError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, loopcontrols]
    )
    environment.filters["tojson"] = _as_json
    return environment.from_string(template, {"raise_exception": refuse, "strftime_now": _now})


def _as_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter would escape for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
