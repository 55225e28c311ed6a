"""The base class of optimizers: their shared settings, weight decay, clipping and files."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, Self

import tabane as tb
from tabane.primitiv import files
from tabane.primitiv.arguments import Uncopyable, instance, single, unsigned, wrong_type
from tabane.primitiv.files import FilePath
from tabane.primitiv.model import Model
from tabane.primitiv.parameter import Parameter

Configs = tuple[dict[str, int], dict[str, float]]
_EPOCH = "Optimizer.epoch"
_SCALE, _DECAY, _THRESHOLD = "Optimizer.lr_scale", "Optimizer.l2_strength", "Optimizer.clip_threshold"


def _nonnegative(caller: str, x: float) -> float:
    if not (number := single(caller, x)) >= 0:
        raise RuntimeError(f"{caller} needs a number of 0 or more, got {x}.")
    return number


@tb.compile
def regularized(
    weights: list[tb.Tensor], gradients: list[tb.Tensor], decay: float, threshold: float
) -> list[tb.Tensor]:
    """The gradients with weight decay added, and then clipped by their joint norm. A setting of 0 is off."""
    if decay:
        gradients = [g + w.detach() * decay for w, g in zip(weights, gradients)]
    if threshold:
        norm = tb.sqrt(functools.reduce(tb.add, [(g * g).sum() for g in gradients]))
        factor = tb.where(norm > threshold, threshold / norm, 1.0)
        gradients = [g * factor for g in gradients]
    return gradients


class Optimizer(Uncopyable):
    """A subclass defines `configure_parameter` and `update_parameter`, and `get_configs` and `set_configs` if it
    has settings to save. The settings of this class are saved and loaded with those."""

    __parameters: dict[Parameter, None]
    __epoch: int
    __settings: dict[str, float]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        optimizer = super().__new__(cls)  # here, since subclasses need not call __init__
        optimizer.__parameters, optimizer.__epoch = {}, 0
        optimizer.__settings = {_SCALE: 1.0, _DECAY: 0.0, _THRESHOLD: 0.0}
        return optimizer

    def configure_parameter(self, param: Parameter) -> None:
        """Called once when a Parameter is added, to give it the stats that it lacks."""

    def update_parameter(self, scale: float, param: Parameter) -> None:
        """Makes one step, with the learning rate multiplied by `scale`."""
        raise NotImplementedError(f"{type(self).__name__} must define update_parameter(scale, param).")

    def add(self, *args: Parameter | Model) -> None:
        """Adds Parameters, and those that Models have now. One that is added twice is updated once."""
        given: list[Parameter] = []
        for arg in args:
            if not isinstance(arg, Parameter | Model):
                raise wrong_type("add", "Parameters or Models", arg)
            given += arg.get_trainable_parameters().values() if isinstance(arg, Model) else [arg]
        for param in given:
            if param not in self.__parameters:
                self.configure_parameter(param)
                self.__parameters[param] = None

    def reset_gradients(self) -> None:
        for param in self.__parameters:
            param.reset_gradient()

    def update(self) -> None:
        """Adds weight decay to the gradients, clips them, steps, and counts an epoch. It does not zero them."""
        if self.__parameters:
            settings = self.__settings
            self._update_all(list(self.__parameters), settings[_SCALE], settings[_DECAY], settings[_THRESHOLD])
        self.__epoch += 1

    def _update_all(self, params: list[Parameter], scale: float, decay: float, threshold: float) -> None:
        storages = [param._stored("update") for param in params]
        if decay or threshold:
            found = regularized([s.weight for s in storages], [s.gradient() for s in storages], decay, threshold)
            for storage, gradient in zip(storages, found):
                storage.set_gradient(gradient)
        for param in params:
            self.update_parameter(scale, param)
        tb.eval([(s.weight, s.stats) for s in storages])

    def get_epoch(self) -> int:
        return self.__epoch

    def set_epoch(self, epoch: int) -> None:
        self.__epoch = unsigned("set_epoch", epoch)

    def get_learning_rate_scaling(self) -> float:
        return self.__settings[_SCALE]

    def set_learning_rate_scaling(self, scale: float) -> None:
        self.__settings[_SCALE] = _nonnegative("set_learning_rate_scaling", scale)

    def get_weight_decay(self) -> float:
        return self.__settings[_DECAY]

    def set_weight_decay(self, strength: float) -> None:
        self.__settings[_DECAY] = _nonnegative("set_weight_decay", strength)

    def get_gradient_clipping(self) -> float:
        return self.__settings[_THRESHOLD]

    def set_gradient_clipping(self, threshold: float) -> None:
        self.__settings[_THRESHOLD] = _nonnegative("set_gradient_clipping", threshold)

    def get_configs(self) -> Configs:
        return {_EPOCH: self.__epoch}, dict(self.__settings)

    def set_configs(self, uint_configs: Mapping[str, int], float_configs: Mapping[str, float]) -> None:
        """Ignores unknown keys, and keeps the settings whose keys are missing."""
        epoch = unsigned(_EPOCH, dict(uint_configs).get(_EPOCH, self.__epoch))
        given = self.__settings | dict(float_configs)
        self.__settings = {key: _nonnegative(key, given[key]) for key in self.__settings}
        self.__epoch = epoch

    def save(self, path: FilePath) -> None:
        """Saves the settings. Moments are saved with the Parameters, as their stats."""
        (uints, floats), (own_uints, own_floats) = Optimizer.get_configs(self), self.get_configs()
        uints.update(own_uints)
        floats.update(own_floats)
        with files.writing(path, "Optimizer") as writer:
            writer.map({instance("a config's key", k, str): unsigned(k, x) for k, x in uints.items()}, writer.uint)
            writer.map({instance("a config's key", k, str): single(k, x) for k, x in floats.items()}, writer.float)

    def load(self, path: FilePath) -> None:
        with files.reading(path, "Optimizer") as reader:
            configs = reader.map(reader.uint), reader.map(reader.float)
        before = Optimizer.get_configs(self)
        try:
            Optimizer.set_configs(self, *configs)
        except RuntimeError as error:
            raise reader.refusal(str(error).rstrip(".")) from None
        try:
            self.set_configs(*configs)
        except BaseException:
            Optimizer.set_configs(self, *before)
            raise
