import numpy as np
import pytest

import tabane as tb
from tabane import nn


class Digit(nn.Module):
    """Appends a digit to a number, so that a result spells the order of the calls."""

    def __init__(self, digit):
        self.digit = nn.Parameter(float(digit))

    def forward(self, x):
        return 10 * x + self.digit


@pytest.mark.parametrize("make", [lambda items: nn.Sequential(*items), nn.ModuleList], ids=["Sequential", "ModuleList"])
def test_compiled_code_follows_every_change_to_a_list(make):
    layers = make([Digit(1), Digit(2)])

    @tb.compile
    def run(x):
        for layer in layers:
            x = layer(x)
        return x

    for change, expected in [
        (lambda: None, "12"),
        (lambda: layers.append(Digit(3)), "123"),
        (lambda: layers.insert(0, Digit(4)), "4123"),
        (lambda: layers.__setitem__(-2, Digit(5)), "4153"),
        (lambda: layers.pop(1), "453"),
        (lambda: layers.__iadd__([Digit(6)]), "4536"),
        (lambda: layers.__delitem__(slice(0, 2)), "36"),
    ]:
        change()
        assert run(tb.zeros(())).item() == int(expected)
        saved = [(key, x.item()) for key, x in layers.state_dict().items()]
        assert saved == [(f"{i}.digit", int(digit)) for i, digit in enumerate(expected)]


def test_compiled_code_notices_the_first_entry():
    layers = nn.Sequential()
    run = tb.compile(lambda x: layers(x))
    assert run(tb.ones(())).item() == 1
    layers.append(Digit(2))
    assert run(tb.ones(())).item() == 12


def test_sequential_with_names_and_slices():
    model = nn.Sequential({"a": Digit(1), "b": Digit(2), "c": Digit(3)})
    model.b = Digit(4)
    model.add_module("d", Digit(5))
    assert (model(0).item(), len(model), model[1]) == (1435, 4, model.b)
    assert list(model[2:].state_dict()) == ["c.digit", "d.digit"]
    assert nn.Sequential(Digit(1), Digit(2))[1:].append(Digit(3))(0).item() == 23


def test_module_dict():
    heads = nn.ModuleDict({"a": Digit(1)})
    total = tb.compile(lambda x: sum(head(x) for head in heads.values()))
    assert total(0.0).item() == 1
    heads.update([("b", Digit(2)), ("a", Digit(4))])
    assert (total(0.0).item(), list(heads), heads.b) == (6, ["a", "b"], heads["b"])
    del heads["a"]
    assert (total(0.0).item(), "a" in heads, list(heads.state_dict())) == (2, False, ["b.digit"])


def test_parameter_containers_wrap_plain_values():
    kept = nn.Parameter(1.0)
    listed, named = nn.ParameterList([kept, np.ones(2)]), nn.ParameterDict({"w": tb.ones(3)})
    assert listed[0] is listed[:1][0] is kept
    model = nn.ModuleList([listed, named])
    assert {key: p.shape for key, p in model.named_parameters()} == {"0.0": (), "0.1": (2,), "1.w": (3,)}
    assert (repr(listed), repr(named)) == ("ParameterList(float32[], float32[2])", "ParameterDict(w=float32[3])")


def test_bad_entries_leave_the_container_unchanged():
    layers = nn.ModuleList([Digit(1)])
    for change in (lambda: layers.extend([Digit(2), tb.relu]), lambda: layers.insert(0, None)):
        with pytest.raises(TypeError, match="ModuleList holds Modules"):
            change()
    assert len(layers) == 1
    with pytest.raises(IndexError, match="length 1"):
        layers[1]
    with pytest.raises(KeyError, match="already has an attribute 'keys'"):
        nn.ModuleDict({"keys": Digit(1)})
    with pytest.raises(KeyError, match="has no 'train'"):
        nn.ModuleDict()["train"]
