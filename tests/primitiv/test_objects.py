"""Identity, validity and handles."""

import copy
import gc
import weakref

import pytest

import tabane as tb
from tabane.primitiv import (
    Device,
    Graph,
    Initializer,
    Model,
    Node,
    Parameter,
    Shape,
    Tensor,
    devices,
    functions as F,
    initializers,
    optimizers,
    tensor_functions as tF,
)


def vector(*values):
    return tF.raw_input([len(values)], values)


@pytest.fixture
def param():
    param = Parameter([2], initializers.Constant(0))
    param.value = vector(1, 2)
    return param


def test_the_star_import():
    names = {}
    exec("from tabane.primitiv import *", names)
    assert {"Device", "Graph", "Initializer", "Model", "Node", "Optimizer", "Parameter", "Shape", "Tensor"} < set(names)


def test_devices_and_graphs_keep_their_identity(graph, param):
    device, other, second = Device.get_default(), devices.Eigen(), Graph()
    x, y = F.parameter(param), F.ones([2], other, second)
    assert x.device() is graph.get_device(x) is param.device() is param.gradient.device() is device
    assert x.graph() is graph and y.graph() is second
    assert y.device() is second.forward(y).device() is F.copy(x, other).device() is other


@pytest.mark.parametrize("cls", [Device, Graph])
def test_an_unset_default_raises(cls):
    cls._default = None
    with pytest.raises(RuntimeError, match=f"{cls.__name__}.set_default"):
        F.ones([2])
    with pytest.raises(TypeError):
        cls.set_default("cpu")


def test_a_device_describes_itself(capsys):
    devices.Eigen().dump_description()
    assert "type: Eigen\n  engine: cpu" in capsys.readouterr().err


def test_only_models_can_be_copied(graph, param):
    others = [initializers.Identity(), optimizers.SGD()]
    for x in [graph, param, param.value, param.device(), param.shape(), Node(), Tensor(), *others]:
        for function in (copy.copy, copy.deepcopy):
            with pytest.raises(NotImplementedError):
                function(x)
    model = Model()
    model.a = param
    twin = copy.copy(model)
    twin.b = copy.deepcopy(Model())
    twin.b.c = Parameter()
    assert twin.a is param and list(model.get_all_parameters()) == [("a",)] and len(twin.get_all_parameters()) == 2


def test_empty_objects_are_invalid():
    for x in (Node(), Tensor(), Parameter(), Node(Node()), Tensor(Tensor())):
        assert not x.valid()
        with pytest.raises(RuntimeError, match=type(x).__name__):
            x.shape()
    for call in (lambda: -Node(), lambda: -Tensor(), lambda: Parameter().value, lambda: F.parameter(Parameter())):
        with pytest.raises(RuntimeError):
            call()


def test_operators_are_numbered_and_dumped(graph):
    a = F.ones(Shape([2, 3], 4))
    b = F.tanh(a) + a
    assert (graph.num_operators(), b.operator_id(), Node(b).operator_id(), b.value_id()) == (3, 2, 2, 0)
    assert graph.get_shape(b) == Shape([2, 3], 4)
    assert 'n2 [label="add"];\n  n1 -> n2 [label="[2,3]x4"];\n  n0 -> n2' in graph.dump("dot")
    with pytest.raises(RuntimeError, match="'dot'"):
        graph.dump("svg")


def test_nodes_of_cleared_and_other_graphs_are_refused(graph):
    old, foreign = F.ones([2]), F.ones([2], graph=Graph())
    graph.clear()
    assert graph.num_operators() == 0 and not old.valid()
    for call in (old.to_list, old.backward, lambda: F.ones([2]) + old, lambda: old + 1):
        with pytest.raises(RuntimeError, match="cleared"):
            call()
    for call in (lambda: F.ones([2]) + foreign, lambda: graph.forward(foreign)):
        with pytest.raises(RuntimeError, match="Graph"):
            call()


def test_forward_is_lazy_and_remembered(graph):
    with tb.profile() as building:
        y = F.random.normal([3], 0, 1) * 2
    first = graph.forward(y).to_list()
    with tb.profile() as again:
        assert y.to_list() == first
    assert building.launches == again.launches == 0


def test_mixed_devices_fail_at_forward(graph, param):
    other = devices.Naive()
    x, y = F.parameter(param), F.ones([2], other)
    mixed = F.copy(F.tanh(x + y))
    assert mixed.shape() == Shape([2])
    for call in (
        mixed.to_list,
        mixed.backward,
        lambda: graph.forward(mixed),
        lambda: param.value + tF.ones([2], other),
    ):
        with pytest.raises(RuntimeError, match="add needs its operands on one Device"):
            call()
    (F.copy(x, other) * 3 + y).backward()
    assert param.gradient.to_list() == [3, 3]


def test_backward_accumulates_and_may_be_repeated(graph, param):
    x = F.parameter(param)
    y = x * x * F.ones(Shape([], 3)) + F.stop_gradient(x)
    y.backward()
    assert param.gradient.to_list() == [6, 12]
    graph.backward(y)
    x.backward()
    F.ones([2]).backward()
    assert param.gradient.to_list() == [13, 25]
    param.reset_gradient()
    assert param.gradient.to_list() == [0, 0]


def test_tensors_change_in_place_and_copies_do_not():
    x = alias = vector(1, 2)
    before = Tensor(x)
    x *= 2
    x += tF.raw_input(Shape([2], 2), [1, 2, 10, 20])
    x -= before
    assert x is alias and x.to_list() == [12, 24] and before.to_list() == [1, 2]
    batch = tF.zeros(Shape([2], 2))
    batch += x
    assert batch.to_list() == [12, 24, 12, 24]
    assert batch.reshape(Shape([1, 2])).shape() == Shape([1, 2], 2) and batch.flatten().shape() == batch.shape()
    batch.reset(5)
    assert batch.to_list() == [5] * 4
    with pytest.raises(RuntimeError, match="equal dimensions"):
        x += tF.ones([])


def test_handles_see_later_changes(param):
    param.add_stats("m", [2])
    value, gradient, stats, m = param.value, param.gradient, param.stats, param.stats["m"]
    snapshots = [Tensor(value), tF.parameter(param), F.parameter(param)]
    param.value -= vector(1, 1)
    param.gradient = vector(3, 4)
    param.gradient *= 2
    F.parameter(param).backward()
    param.stats["m"] = vector(5, 6)
    param.stats["m"] += gradient
    assert param.gradient is gradient and "m" in stats and "n" not in stats
    assert (value.to_list(), gradient.to_list(), m.to_list()) == ([0, 1], [7, 9], [12, 15])
    assert [x.to_list() for x in snapshots] == [[1, 2]] * 3
    param.init([3], initializers.Constant(4))
    assert (value.to_list(), gradient.to_list(), "m" in stats) == ([4] * 3, [0] * 3, False)


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (RuntimeError, lambda p: setattr(p, "value", vector(1, 2, 3))),
        (RuntimeError, lambda p: setattr(p, "gradient", tF.ones(Shape([2], 2)))),
        (RuntimeError, lambda p: setattr(p, "value", tF.ones([2], devices.Naive()))),
        (RuntimeError, lambda p: p.init(Shape([2], 2), initializers.Constant(0))),
        (RuntimeError, lambda p: p.init([2, 3], initializers.Identity())),
        (RuntimeError, lambda p: p.stats["m"]),
        (RuntimeError, lambda p: [p.add_stats("m", [2]) for _ in range(2)]),
        (TypeError, lambda p: setattr(p, "value", F.ones([2]))),
        (TypeError, lambda p: p.init([2], [1, 2])),
        (TypeError, lambda p: Parameter([2])),
    ],
)
def test_misuse_leaves_a_parameter_as_it_was(param, error, call):
    with pytest.raises(error):
        call(param)
    assert (param.value.to_list(), param.gradient.to_list()) == ([1, 2], [0, 0])


def test_a_parameters_memory_is_freed_without_the_collector():
    param = Parameter([2], initializers.Constant(0))
    param.add_stats("m", [2])
    param.stats["m"].reset(1)
    weight = weakref.ref(param._storage.weight)
    gc.disable()
    try:
        del param
        assert weight() is None
    finally:
        gc.enable()


def test_an_initializer_in_python():
    class Counting(Initializer):
        def apply(self, x):
            x.reset_by_vector(list(range(x.shape().size())))

    assert Parameter([2, 2], Counting()).value.to_ndarrays()[0].tolist() == [[0, 2], [1, 3]]


class Layer(Model):
    def __init__(self):
        self.w, self.b, self.rate = Parameter(), Parameter(), 0.5


def test_models_register_their_members():
    model, extra = Model(), Parameter()
    model.layer = Layer()
    model.add("extra", extra)
    model.add("layer", model.layer)
    expected = {("extra",): extra, ("layer", "b"): model.layer.b, ("layer", "w"): model.layer.w}
    assert list(model.get_all_parameters().items()) == list(expected.items())
    assert model.get_trainable_parameters() == expected
    assert model["layer"] is model.layer and model["layer", "w"] is model.layer.w
    del model.layer.rate


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (RuntimeError, lambda m: setattr(m, "layer", Parameter())),
        (RuntimeError, lambda m: m.layer.add("again", m.layer.w)),
        (RuntimeError, lambda m: m.add("self", m)),
        (RuntimeError, lambda m: setattr(m.layer, "parent", m)),
        (TypeError, lambda m: delattr(m, "layer")),
        (TypeError, lambda m: m.add("x", 1)),
        (TypeError, lambda m: m["missing"]),
        (TypeError, lambda m: m["layer", "w", "deeper"]),
    ],
)
def test_misuse_leaves_a_model_as_it_was(error, call):
    model = Model()
    layer = model.layer = Layer()
    with pytest.raises(error):
        call(model)
    assert model.layer is layer and list(model.get_all_parameters()) == [("layer", "b"), ("layer", "w")]
