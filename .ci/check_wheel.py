"""Checks the wheel that is installed beside this interpreter: it is pure and complete, and it works."""

import importlib
import importlib.metadata
import pkgutil
import sys
from pathlib import Path

import tabane as tb

assert Path(tb.__file__).is_relative_to(sys.prefix), f"imported {tb.__file__}, which is not the wheel's"

distribution = importlib.metadata.distribution("tabane")
description = distribution.read_text("WHEEL").splitlines()
assert {"Root-Is-Purelib: true", "Tag: py3-none-any"} <= set(description), f"the wheel is not pure: {description}"

files = {str(path) for path in distribution.files}
licence = f"tabane-{tb.__version__}.dist-info/licenses/LICENSE"
assert files >= {"tabane/py.typed", licence}, "the wheel lacks py.typed or the licence"
compiled = [name for name in files if name.endswith((".so", ".dylib", ".pyd", ".dll"))]
assert not compiled, f"the wheel holds compiled code: {compiled}"

for module in pkgutil.walk_packages(tb.__path__, "tabane."):
    if module.name != "tabane.__main__":
        importlib.import_module(module.name)

assert tb.grad(lambda x: (x @ x).sum())(tb.ones((2, 2))).tolist() == [[4, 4], [4, 4]]
print(f"tabane {tb.__version__}: a pure wheel, with py.typed and the licence")
