"""Generated code never touches memory outside its buffers."""

import subprocess
import sys
from pathlib import Path

import pytest

# Every buffer and the arena lie against a page that faults on any access.
SCRIPT = """
import collections, ctypes, mmap, sys
import numpy as np
from tabane.runtime import buffers

PAGE, libc = mmap.PAGESIZE, ctypes.CDLL(None)

def fenced(nbytes):
    pages = -(-nbytes // PAGE)
    raw = np.frombuffer(mmap.mmap(-1, (pages + 2) * PAGE), np.uint8)
    for fence in (0, pages + 1):
        assert libc.mprotect(ctypes.c_void_p(raw.ctypes.data + fence * PAGE), PAGE, 0) == 0
    start = PAGE if sys.argv[1] == "before" else (pages + 1) * PAGE - nbytes
    return raw[start : start + nbytes], raw.ctypes.data + start

import tabane.devices.cpu
buffers.aligned_block = fenced
buffers._size_class = lambda nbytes: (nbytes, collections.deque(maxlen=0))  # no slack before the fence
buffers.Arena._PATIENCE = -1

from support import conformance
for name in sys.argv[2:]:
    conformance.check_dtypes(name, "cpu")
    conformance.check_shapes(name, "cpu")
    conformance.check_views(name, "cpu")
print("done")
"""
NAMES = "add cast select reduce_sum reduce_max matmul attention attention_gradient gather scatter check_index largest"


@pytest.mark.parametrize("side", ["before", "after"])
def test_no_kernel_reaches_past_a_buffer(side):
    command = [sys.executable, "-X", "faulthandler", "-c", SCRIPT, side, *NAMES.split()]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2], timeout=600)
    assert (done.returncode, done.stdout) == (0, "done\n"), done.stderr
