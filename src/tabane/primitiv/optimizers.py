"""The built-in optimizers. Each updates all its Parameters in one compiled, atomic call."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import tabane as tb
from tabane.optim import formulas
from tabane.optim.newton_schulz import PUBLISHED, orthogonalized_all
from tabane.optim.optimizer import Coefficients
from tabane.primitiv.arguments import single
from tabane.primitiv.layout import shape_of
from tabane.primitiv.optimizer import Configs, Optimizer, regularized
from tabane.primitiv.parameter import Parameter
from tabane.tensors.variables import Variable

__all__ = ["SGD", "AdaDelta", "AdaGrad", "Adam", "AdamW", "MomentumSGD", "Muon", "RMSProp"]
_Update = Callable[[list[tb.Tensor], Coefficients, float, float], list[tb.Tensor]]


class _Fused(Optimizer):
    """A subclass names its stats, and gives `_coefficients` and `_step` for one Parameter."""

    _prefix: ClassVar[str]  # of its keys in configs and stats, which a user's subclass inherits
    _stats: ClassVar[tuple[str, ...]] = ()

    def __init__(self, **hyperparameters: float) -> None:
        self._hyperparameters = {name: single(f"{self._prefix}.{name}", x) for name, x in hyperparameters.items()}
        self._compiled: tuple[list[int], _Update] | None = None

    def _coefficients(self, scale: float) -> Coefficients:
        """The numbers that `_step` takes. They are run-time operands, so changing them compiles nothing."""
        raise NotImplementedError

    @staticmethod
    def _step(weight: tb.Tensor, gradient: tb.Tensor, stats: list[Variable], *coefficients: Any) -> tb.Tensor:
        """Assigns the new stats and returns the new weight."""
        raise NotImplementedError

    def configure_parameter(self, param: Parameter) -> None:
        for name in self._stats:
            if f"{self._prefix}.{name}" not in param.stats:
                param.add_stats(f"{self._prefix}.{name}", param.shape())

    def _variables(self, param: Parameter) -> list[Variable]:
        """The weight, then its stats. Those start at zero again if `init` or `load` has dropped them."""
        storage = param._stored("update")
        _Fused.configure_parameter(self, param)
        variables = [storage.weight]
        for name in self._stats:
            variables.append(stat := storage.stats[f"{self._prefix}.{name}"])
            if stat.shape != storage.weight.shape:
                raise RuntimeError(
                    f"update needs stats {self._prefix}.{name} of shape {param.shape()}, got {shape_of(stat)}."
                )
        return variables

    def update_parameter(self, scale: float, param: Parameter) -> None:
        weight, *stats = self._variables(param)
        weight.assign(self._step(weight.detach(), param._storage.gradient(), stats, *self._coefficients(scale)))

    def _update_all(self, params: list[Parameter], scale: float, decay: float, threshold: float) -> None:
        if type(self).update_parameter is not _Fused.update_parameter:
            return super()._update_all(params, scale, decay, threshold)
        members = list(map(self._variables, params))
        identities = [id(variable) for variables in members for variable in variables]
        if self._compiled is None or self._compiled[0] != identities:
            self._compiled = identities, _fused(self._step, members)
        gradients = [param._storage.gradient() for param in params]
        for param, gradient in zip(params, self._compiled[1](gradients, self._coefficients(scale), decay, threshold)):
            param._storage.set_gradient(gradient)

    def get_configs(self) -> Configs:
        uints, floats = super().get_configs()
        return uints, floats | {f"{self._prefix}.{name}": x for name, x in self._hyperparameters.items()}

    def set_configs(self, uint_configs: Mapping[str, int], float_configs: Mapping[str, float]) -> None:
        keys = {name: f"{self._prefix}.{name}" for name in self._hyperparameters}
        given = {name: single(key, float_configs[key]) for name, key in keys.items() if key in float_configs}
        super().set_configs(uint_configs, float_configs)
        self._hyperparameters |= given


def _fused(step: Callable[..., tb.Tensor], members: list[list[Variable]]) -> _Update:
    @tb.compile(atomic=True)
    def update(
        gradients: list[tb.Tensor], coefficients: Coefficients, decay: float, threshold: float
    ) -> list[tb.Tensor]:
        """Returns the gradients, if it has changed them."""
        weights = [variables[0].detach() for variables in members]
        gradients = regularized(weights, gradients, decay, threshold)
        for (variable, *stats), weight, gradient in zip(members, weights, gradients):
            variable.assign(step(weight, gradient, stats, *coefficients))
        return gradients if decay or threshold else []

    return update


def _getter(name: str) -> Callable[[_Fused], float]:
    return lambda self: self._hyperparameters[name]


class SGD(_Fused):
    """Steps against the gradient."""

    _prefix = "SGD"
    eta = _getter("eta")

    def __init__(self, eta: float = 0.1) -> None:
        super().__init__(eta=eta)

    def _coefficients(self, scale: float) -> Coefficients:
        return (scale * self.eta(),)

    @staticmethod
    def _step(weight: tb.Tensor, gradient: tb.Tensor, stats: list[Variable], *coefficients: Any) -> tb.Tensor:
        (rate,) = coefficients
        return formulas.descended(weight, gradient, rate)


class MomentumSGD(_Fused):
    """Its stats `m` are the last step, learning rate included."""

    _prefix, _stats = "MomentumSGD", ("m",)
    eta, momentum = _getter("eta"), _getter("momentum")

    def __init__(self, eta: float = 0.01, momentum: float = 0.9) -> None:
        super().__init__(eta=eta, momentum=momentum)

    def _coefficients(self, scale: float) -> Coefficients:
        return -scale * self.eta(), self.momentum()

    @staticmethod
    def _step(weight: tb.Tensor, gradient: tb.Tensor, stats: list[Variable], *coefficients: Any) -> tb.Tensor:
        (m,), (negated_rate, momentum) = stats, coefficients
        return weight + formulas.running_sum(m, gradient * negated_rate, momentum)


class AdaGrad(_Fused):
    """Its stats `m` are the sum of the squared gradients."""

    _prefix, _stats = "AdaGrad", ("m",)
    eta, eps = _getter("eta"), _getter("eps")

    def __init__(self, eta: float = 0.001, eps: float = 1e-8) -> None:
        super().__init__(eta=eta, eps=eps)

    def _coefficients(self, scale: float) -> Coefficients:
        return scale * self.eta(), self.eps()

    @staticmethod
    def _step(weight: tb.Tensor, gradient: tb.Tensor, stats: list[Variable], *coefficients: Any) -> tb.Tensor:
        (m,), (rate, eps) = stats, coefficients
        return formulas.descended(weight, formulas.adagrad(gradient, m, eps), rate)


class RMSProp(_Fused):
    """Its stats `m` are the running mean of the squared gradients."""

    _prefix, _stats = "RMSProp", ("m",)
    eta, alpha, eps = _getter("eta"), _getter("alpha"), _getter("eps")

    def __init__(self, eta: float = 0.01, alpha: float = 0.9, eps: float = 1e-8) -> None:
        super().__init__(eta=eta, alpha=alpha, eps=eps)

    def _coefficients(self, scale: float) -> Coefficients:
        return scale * self.eta(), formulas.shares(self.alpha()), self.eps()

    @staticmethod
    def _step(weight: tb.Tensor, gradient: tb.Tensor, stats: list[Variable], *coefficients: Any) -> tb.Tensor:
        (m,), (rate, alpha, eps) = stats, coefficients
        return formulas.descended(weight, formulas.rmsprop(gradient, m, alpha, eps), rate)


class AdaDelta(_Fused):
    """Its stats are running means of squares: `m1` of the steps, before scaling, and `m2` of the gradients."""

    _prefix, _stats = "AdaDelta", ("m1", "m2")
    rho, eps = _getter("rho"), _getter("eps")

    def __init__(self, rho: float = 0.95, eps: float = 1e-6) -> None:
        super().__init__(rho=rho, eps=eps)

    def _coefficients(self, scale: float) -> Coefficients:
        return scale, formulas.shares(self.rho()), self.eps()

    @staticmethod
    def _step(weight: tb.Tensor, gradient: tb.Tensor, stats: list[Variable], *coefficients: Any) -> tb.Tensor:
        (m1, m2), (rate, rho, eps) = stats, coefficients
        return formulas.descended(weight, formulas.adadelta(gradient, m2, m1, rho, eps), rate)


class Adam(_Fused):
    """Its bias corrections follow the optimizer's epoch, which all Parameters share."""

    _prefix, _stats = "Adam", ("m1", "m2")
    alpha, beta1, beta2, eps = _getter("alpha"), _getter("beta1"), _getter("beta2"), _getter("eps")

    def __init__(self, alpha: float = 0.001, beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-8) -> None:
        super().__init__(alpha=alpha, beta1=beta1, beta2=beta2, eps=eps)

    def _coefficients(self, scale: float) -> Coefficients:
        t, beta1, beta2 = self.get_epoch() + 1, self.beta1(), self.beta2()
        if not (0 <= beta1 < 1 and 0 <= beta2 < 1):
            raise RuntimeError(f"Adam's update needs betas from 0 to below 1, got {beta1} and {beta2}.")
        rate, eps = formulas.adam_corrected(scale * self.alpha(), beta1, beta2, self.eps(), t)
        return rate, formulas.shares(beta1), formulas.shares(beta2), eps

    @staticmethod
    def _step(weight: tb.Tensor, gradient: tb.Tensor, stats: list[Variable], *coefficients: Any) -> tb.Tensor:
        (m1, m2), (rate, beta1, beta2, eps) = stats, coefficients
        return formulas.descended(weight, formulas.adam(gradient, m1, m2, beta1, beta2, eps), rate)


class AdamW(Adam):
    """Adam, after shrinking the weights by `decay` times the learning rate. primitiv itself lacks it."""

    _prefix = "AdamW"
    decay = _getter("decay")

    def __init__(
        self, alpha: float = 0.001, beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-8, decay: float = 0.01
    ) -> None:
        _Fused.__init__(self, alpha=alpha, beta1=beta1, beta2=beta2, eps=eps, decay=decay)

    def _coefficients(self, scale: float) -> Coefficients:
        return 1 - scale * self.alpha() * self.decay(), *super()._coefficients(scale)

    @staticmethod
    def _step(weight: tb.Tensor, gradient: tb.Tensor, stats: list[Variable], *coefficients: Any) -> tb.Tensor:
        return Adam._step(weight * coefficients[0], gradient, stats, *coefficients[1:])


class Muon(_Fused):
    """For hidden matrices of shape [outputs, inputs]; give the rest to another optimizer. primitiv itself lacks it."""

    _prefix, _stats = "Muon", ("m",)
    eta, momentum = _getter("eta"), _getter("momentum")

    def __init__(self, eta: float = 0.02, momentum: float = 0.95) -> None:
        super().__init__(eta=eta, momentum=momentum)

    def configure_parameter(self, param: Parameter) -> None:
        if param.shape().depth() != 2:
            raise RuntimeError(f"Muon updates matrices, got shape {param.shape()}; add that Parameter to an AdamW.")
        super().configure_parameter(param)

    def _coefficients(self, scale: float) -> Coefficients:
        return scale * self.eta(), formulas.shares(self.momentum())

    @staticmethod
    def _step(weight: tb.Tensor, gradient: tb.Tensor, stats: list[Variable], *coefficients: Any) -> tb.Tensor:
        (m,), (rate, momentum), (outputs, inputs) = stats, coefficients, shape_of(weight).dims()
        (direction,) = orthogonalized_all([formulas.looking_ahead(m, gradient, momentum)[None]], PUBLISHED)
        return formulas.descended(weight, direction[0] * math.sqrt(max(1, outputs / inputs)), rate)
