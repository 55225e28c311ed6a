"""Tabane: write the model for one example, in ordinary Python; it is batched and compiled."""

import importlib
from math import e as e, inf as inf, nan as nan, pi as pi
from types import ModuleType

from tabane.ir.errors import (
    DeviceError as DeviceError,
    DTypeError as DTypeError,
    GradientError as GradientError,
    ShapeError as ShapeError,
    TraceError as TraceError,
)
from tabane.ir.types import (
    bfloat16 as bfloat16,
    bool_ as bool_,
    float16 as float16,
    float32 as float32,
    float64 as float64,
    int8 as int8,
    int16 as int16,
    int32 as int32,
    int64 as int64,
    uint8 as uint8,
    uint16 as uint16,
    uint32 as uint32,
    uint64 as uint64,
)
from tabane.tensors import random as random
from tabane.tensors.anomaly import AnomalyError as AnomalyError, detect_anomaly as detect_anomaly
from tabane.tensors.autodiff import grad as grad, jvp as jvp, value_and_grad as value_and_grad, vjp as vjp
from tabane.tensors.batching import batched as batched, vmap as vmap
from tabane.tensors.compile import checkpoint as checkpoint, compile as compile
from tabane.tensors.core import Tensor as Tensor, eval as eval
from tabane.tensors.custom_vjp import custom_vjp as custom_vjp
from tabane.tensors.dlpack import from_dlpack as from_dlpack
from tabane.tensors.functions import *  # noqa: F403
from tabane.tensors.graphviz import graphviz as graphviz
from tabane.tensors.mapping import map as map
from tabane.tensors.modes import (
    autobatch as autobatch,
    autocast as autocast,
    default_dtype as default_dtype,
    device as device,
    eager as eager,
    enable_grad as enable_grad,
    no_grad as no_grad,
)
from tabane.tensors.profile import profile as profile
from tabane.tensors.random_stream import seed as seed
from tabane.tensors.scan import scan as scan
from tabane.tensors.serialization import FormatError as FormatError, load as load, save as save

__version__ = "0.1.0"
bool = bool_
newaxis = None


def __getattr__(name: str) -> ModuleType:
    if name in ("adaptive", "data", "models", "nn", "optim", "parallel"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
