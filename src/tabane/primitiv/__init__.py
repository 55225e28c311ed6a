"""primitiv's Python API and file format on Tabane's engine. See docs/primitiv.md."""

from tabane.primitiv import config, devices, initializers, optimizers
from tabane.primitiv.device import Device
from tabane.primitiv.graph import Graph, Node
from tabane.primitiv.initializers import Initializer
from tabane.primitiv.model import Model
from tabane.primitiv.operators import functions, tensor_functions
from tabane.primitiv.optimizer import Optimizer
from tabane.primitiv.parameter import Parameter
from tabane.primitiv.shape import Shape
from tabane.primitiv.tensor import Tensor

__all__ = [
    "Device",
    "Graph",
    "Initializer",
    "Model",
    "Node",
    "Optimizer",
    "Parameter",
    "Shape",
    "Tensor",
    "config",
    "devices",
    "functions",
    "initializers",
    "optimizers",
    "tensor_functions",
]
