"""The encoding of the names in files."""

import codecs

_DEFAULT = "utf-8"
_encoding = _DEFAULT


def set_encoding(encoding: str | None = None) -> None:
    """None returns to UTF-8."""
    global _encoding
    encoding = _DEFAULT if encoding is None else encoding
    try:
        codecs.lookup(encoding)
    except LookupError:
        raise RuntimeError(f"set_encoding needs one of Python's encodings, got {encoding!r}.") from None
    _encoding = encoding


def get_encoding() -> str:
    return _encoding
