import copy
import pickle

import numpy as np
import pytest
from support.arrays import close

import tabane as tb
from tabane import nn


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(3, 2)
        self.register_buffer("count", 0)
        self.mean = nn.Buffer(np.zeros(2))
        self.register_buffer("table", np.array([256.0, 257.0]), persistent=False)
        self.gain = nn.Parameter(np.ones(2))
        self.body = nn.Sequential(nn.Dropout(0.0), nn.Linear(2, 3))
        self.body[1].weight = self.embed.weight

    def forward(self, ids):
        self.count.assign(self.count + 1)
        return self.body(self.embed(ids) * self.gain)


def values(model):
    return {key: x.tolist() for key, x in model.state_dict().items()}


def test_members_are_named_in_order():
    model = Tied()
    assert list(dict(model.named_parameters())) == ["gain", "embed.weight", "body.1.bias"]
    assert list(dict(model.named_parameters("m", recurse=False))) == ["m.gain"]
    assert len(list(model.named_parameters(remove_duplicate=False))) == 4
    assert list(dict(model.named_buffers())) == ["count", "mean", "table"]
    assert list(dict(model.named_modules())) == ["", "embed", "body", "body.0", "body.1"]
    assert list(model.children()) == [model.embed, model.body]
    assert list(model.state_dict()) == ["gain", "count", "mean", "embed.weight", "body.1.weight", "body.1.bias"]
    assert model.get_submodule("body.1") is model.body[1]


def test_a_shared_module_is_visited_once_and_saved_under_both_names():
    shared, visited = nn.Linear(1, 1, bias=False), []
    model = nn.Sequential(shared, shared).apply(visited.append)
    assert visited == [shared, model]
    assert list(model.state_dict()) == ["0.weight", "1.weight"]
    assert len(list(model.parameters())) == 1


def test_a_tied_parameter_gets_both_gradients():
    model = Tied()
    model(1).sum().backward()
    table = model.embed.weight.numpy()
    close(model.embed.weight.grad, table[1] + np.outer([0, 1, 0], table.sum(0)))


def test_freezing_and_zeroing():
    model = Tied()
    model.embed.requires_grad_(False)
    model(1).sum().backward()
    assert [p.grad is None for p in model.parameters()] == [False, True, False]
    model.zero_grad(set_to_none=False)
    assert (model.gain.grad.tolist(), model.embed.weight.grad) == ([0, 0], None)
    model.zero_grad()
    assert model.gain.grad is None


def test_the_mode_reaches_every_child_and_its_override():
    class AlwaysTraining(nn.Module):
        def train(self, mode=True):
            return super().train(True)

    model = nn.Sequential(Tied(), AlwaysTraining()).eval()
    assert [m.training for m in model.modules()] == [False] * 6 + [True]
    assert all(m.training for m in model.train().modules())
    with pytest.raises(TypeError, match="True or False"):
        model.train([1, 2])


@pytest.mark.parametrize("name", ["gain", "mean", "embed"])
def test_a_member_cannot_be_replaced_by_a_plain_value(name):
    model = Tied()
    with pytest.raises(TypeError, match=f"Tied.{name} is a .* neither trained nor saved"):
        setattr(model, name, tb.ones(2))
    setattr(model, name, None)
    assert not any(key.startswith(name) for key in model.state_dict())


@pytest.mark.parametrize(
    ("hide", "remedy"),
    [
        (lambda: [nn.Linear(1, 1)], "ModuleList"),
        (lambda: {"a": [(1, nn.Dropout())]}, "ModuleDict"),
        (lambda: (nn.Parameter(1.0),), "ParameterList"),
    ],
)
def test_plain_collections_cannot_hide_members(hide, remedy):
    model = Tied()
    model.extra = hide()
    for use in (model.parameters, model.state_dict, model.eval):
        with pytest.raises(TypeError, match=rf"Tied.extra is a plain .* nn.{remedy}"):
            use()


def test_plain_collections_may_hold_data_and_references():
    model = Tied()
    before = list(model.state_dict())
    model.words, model.no_decay = ["a", ["b"]], [model.gain, model.body[1]]
    model.words.append(model.words)
    assert list(model.state_dict()) == before


def test_a_reference_back_to_the_parent_is_not_followed():
    model = Tied()
    before = list(model.state_dict())
    model.embed.parent = model
    assert list(model.eval().state_dict()) == before
    assert not any(m.training for m in model.modules())


def test_registering_checks_names_and_kinds():
    model = Tied()
    for name in ("", "a.b", "train"):
        with pytest.raises(KeyError):
            model.add_module(name, nn.ReLU())
    with pytest.raises(TypeError, match="needs a Parameter"):
        model.register_parameter("w", tb.ones(2))
    with pytest.raises(NotImplementedError, match="ModuleList has no forward"):
        nn.ModuleList()(1)


def test_a_state_dict_is_a_snapshot():
    model = Tied()
    saved = model.state_dict()
    model.gain.assign([5, 5])
    model(0)
    assert (saved["gain"].tolist(), saved["count"].item(), model.count.item()) == ([1, 1], 0, 1)
    assert not saved["gain"].requires_grad


def test_loading_arrays_and_files_reaches_compiled_code(tmp_path):
    model, other = Tied(), Tied()
    compiled = tb.compile(model)
    before = compiled(1)
    arrays = {key: np.array(x.tolist()) for key, x in other.state_dict().items()}
    assert model.load_state_dict(arrays) == ([], [])
    arrays["gain"][:] = 7
    assert model.gain.dtype == tb.float32
    assert model.embed.weight is model.body[1].weight
    close(compiled(1), other(1).numpy())
    assert before.tolist() != other(1).tolist()
    tb.save(tmp_path / "model", other.state_dict())
    model.load_state_dict(tb.load(tmp_path / "model"))
    assert values(model) == values(other)


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda d: d.pop("body.1.bias"), ValueError, "'body.1.bias' missing"),
        (lambda d: d.update(table=1), ValueError, "'table' unexpected"),
        (lambda d: d.update({"body.1.bias": np.ones(4)}), tb.ShapeError, r"\(3,\) for 'body.1.bias', got \(4,\)"),
        (lambda d: d.update({"body.1.bias": tb.batched(np.ones((2, 3)))}), tb.ShapeError, "hidden batch"),
        (lambda d: d.update({"body.1.bias": "abc"}), tb.DTypeError, "cannot read 'body.1.bias'"),
        (lambda d: d.update({"body.1.weight": np.ones((3, 2))}), ValueError, "which are tied"),
        (lambda d: d.update({"body.1.bias": tb.tensor([1.0, 2])[tb.arange(3) * 9]}), IndexError, "range"),
    ],
)
def test_a_failed_load_changes_nothing(spoil, error, message):
    model, saved = Tied(), Tied().state_dict()
    before = values(model)
    spoil(saved)
    with pytest.raises(error, match=message):
        model.load_state_dict(saved)
    assert values(model) == before


@pytest.mark.parametrize("absent", ["embed.weight", "body.1.weight"])
def test_a_tied_weight_loads_from_either_name(absent):
    model, other = Tied(), Tied()
    assert model.load_state_dict({key: x for key, x in other.state_dict().items() if key != absent}) == ([], [])
    assert values(model) == values(other)


def test_a_lenient_load_reports_the_keys():
    layer = nn.Linear(1, 1)
    keys = layer.load_state_dict({"bias": [3.0], "other": 1}, strict=False)
    assert (keys.missing_keys, keys.unexpected_keys, layer.bias.item()) == (["weight"], ["other"], 3)


def test_astype_converts_parameters_and_keeps_buffers_exact():
    model = Tied().astype("bfloat16")
    assert {p.dtype for p in model.parameters()} == {tb.bfloat16}
    assert model(0).dtype == tb.bfloat16
    assert (model.table.tolist(), model.count.dtype) == ([256, 257], tb.int64)
    assert model.astype(tb.float64).mean.dtype == tb.float64
    with pytest.raises(tb.DTypeError, match="float dtype"):
        model.astype(tb.int32)


def test_to_moves_everything(device):
    model = Tied()
    model(0).sum().backward()
    before, target = values(model), "cpu" if device == "reference" else "reference"
    model.to(target)
    assert {x.device.name for x in (*model.parameters(), *model.buffers(), model.gain.grad, model([0]))} == {target}
    assert values(model) == before | {"count": 2}
    with pytest.raises(tb.DeviceError, match="astype"):
        model.to(tb.float16)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_independent_and_keeps_its_ties(duplicate):
    model = Tied()
    model.gain.requires_grad_(False)
    twin = duplicate(model)
    assert values(twin) == values(model)
    assert twin.embed.weight is twin.body[1].weight is not model.embed.weight
    assert [p.requires_grad for p in twin.parameters()] == [False, True, True]
    twin(0)
    assert (twin.count.item(), model.count.item()) == (1, 0)


def test_repr():
    assert repr(Tied()).splitlines() == [
        "Tied(",
        "  (embed): Embedding(num_embeddings=3, embedding_dim=2)",
        "  (body): Sequential(",
        "    (0): Dropout(p=0.0)",
        "    (1): Linear(in_features=2, out_features=3, bias=True)",
        "  )",
        ")",
    ]
