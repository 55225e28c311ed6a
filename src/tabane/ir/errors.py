"""The errors that a wrong program raises."""


class ShapeError(ValueError):
    """The operands' shapes do not fit the operator."""


class DTypeError(TypeError):
    """The operands' dtypes do not fit the operator."""


class DeviceError(ValueError):
    """A device is unknown or unusable, or the operands are on different devices."""


class TraceError(RuntimeError):
    """A traced function did something that a trace cannot hold, such as reading a value."""


class GradientError(RuntimeError):
    """A gradient was asked for where none can be computed."""
