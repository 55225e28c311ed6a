"""IDX, the format of MNIST and its relatives."""

from __future__ import annotations

import gzip
import math
import zlib
from pathlib import Path

import numpy as np

from tabane.data.lines import FilePath
from tabane.ir.types import Array
from tabane.tensors.serialization import FormatError

_GZIP = b"\x1f\x8b"
_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_idx(path: FilePath) -> Array:
    """The array in an IDX file. It may be gzipped whatever its name, since browsers decompress without renaming."""
    raw = Path(path).expanduser().read_bytes()
    if raw.startswith(_GZIP):
        try:
            raw = gzip.decompress(raw)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise FormatError(f"{path} is a damaged gzip file ({error}); download it again.") from None
    # Two zero bytes, the dtype, the rank, each axis's size, and then the values. All are big-endian.
    if len(raw) < 4 or raw[:2] != b"\0\0" or raw[2] not in _DTYPES or len(raw) < (start := 4 + 4 * raw[3]):
        raise FormatError(f"{path} is not an IDX file: it starts with {raw[:16]!r}.")
    dtype, shape = np.dtype(_DTYPES[raw[2]]), tuple(np.frombuffer(raw[4:start], ">u4").tolist())
    if len(raw) - start != (size := math.prod(shape) * dtype.itemsize):
        raise FormatError(
            f"{path} has {len(raw) - start:,} bytes of values, and its shape {shape} needs {size:,}; download it again."
        )
    return np.frombuffer(raw, dtype, offset=start).reshape(shape).astype(dtype.newbyteorder("="))
