"""On real ranks, every layout trains as one process does: with dropout, clipping, tied weights and uneven targets."""

import numpy as np
import pytest
from support.ranks import on_ranks

import tabane as tb
from tabane import distributed, models, nn, optim, parallel
from tabane.nn import functional as F

STEPS, BATCH, LENGTH, WORDS = 5, 8, 8, 12


class Block(nn.Module):
    """As a user might write one, with a fused projection."""

    def __init__(self, width):
        self.norm1, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.norm2, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        q, k, v = (y.reshape(*x.shape[:-1], 4, -1).swapaxes(-2, -3) for y in tb.split(self.qkv(self.norm1(x)), 3, -1))
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=0.1, is_causal=True)
        x = x + F.dropout(self.out(mixed.swapaxes(-2, -3).reshape(x.shape)), 0.1)
        return x + self.down(F.dropout(F.gelu(self.up(self.norm2(x))), 0.1))


class Own(nn.Module):
    def __init__(self, width=16):
        self.words, self.places = nn.Embedding(WORDS, width), nn.Parameter(tb.random.normal((LENGTH, width)))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(4)))
        self.norm, self.unused = nn.LayerNorm(width), nn.Linear(3, 3)

    def forward(self, ids):
        return F.linear(self.norm(self.blocks(self.words(ids) * 0.3 + self.places)), self.words.weight * 0.3)

    def loss(self, ids, targets):
        return F.cross_entropy(self(ids), targets, axis=-1)


class Images(nn.Module):
    def __init__(self):
        def stage(inputs, stride):
            return nn.Sequential(nn.Conv2d(inputs, 8, 3, stride, 1), nn.GroupNorm(4, 8), nn.Tanh(), nn.Dropout(0.1))

        self.stages = nn.Sequential(stage(2, 1), stage(8, 2), nn.MaxPool2d(3, 1, 1), stage(8, 1), stage(8, 1))
        self.head = nn.Linear(8, WORDS)

    def loss(self, images, targets):
        return F.cross_entropy(self.head(self.stages(images).mean((2, 3))), targets[:, 0])


def built(name):
    tb.seed(0)
    if name in ("own", "images"):
        return Own() if name == "own" else Images()
    cls = models.LANGUAGE_MODELS[name]
    model = cls(
        cls.config_class().preset("tiny", WORDS, layers=4, **({"heads": 4, "kv_heads": 2} if name != "mamba" else {}))
    )
    model.loss = model.cross_entropy  # a balancing loss is not a mean over tokens, so it depends on the pieces
    return model


def batch_of(name, step):
    rng = np.random.default_rng(step)
    inputs = (
        rng.normal(size=(BATCH, 2, 8, 6)).astype("f4")
        if name == "images"
        else rng.integers(WORDS, size=(BATCH, LENGTH))
    )
    targets = rng.integers(WORDS, size=(BATCH, LENGTH))
    for row in range(BATCH * (name != "images")):
        targets[row, 1 + (3 * row + step) % LENGTH :] = -100  # so a context rank may hold only padding
    return inputs, targets


def trained(name, layout, use_adam):
    """The global losses, the gradients' norms, and the final weights."""
    model = built(name)
    optimizer = optim.Adam(model.parameters(), 0.01) if use_adam else optim.SGD(model.parameters(), 0.2, momentum=0.5)
    function, mine, ranks, count = model.loss, 0, 1, 1
    if layout:
        sharing = parallel.sharing_of(parallel.shard(model, layout))
        mine, ranks, function = sharing.mesh.coordinates["dp"], sharing.layout.dp, model.loss
        count = 2 if sharing.layout.pp == 1 else min(4, BATCH // ranks)
    losses, norms = [], []
    for step in range(STEPS):
        inputs, targets = batch_of(name, step)
        pieces = list(zip(*(np.split(x, ranks * count)[mine * count :][:count] for x in (inputs, targets))))
        counted = slice(1) if name == "images" else slice(None)
        shares = [float(ranks * (y[:, counted] >= 0).sum() / (targets[:, counted] >= 0).sum()) for _, y in pieces]
        optimizer.zero_grad()
        results = parallel.backward(model, function, pieces, shares)
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
        optimizer.step()
        loss = sum(share * x.item() for share, x in zip(shares, results)) / ranks
        losses.append(sum(sharing.mesh.group("dp").gather_objects(loss)) if layout else loss)
    held = sum(p.held.size for p in model.parameters() if p.held is not None) / sum(p.size for p in model.parameters())
    weights = np.concatenate([x.numpy().ravel() for x in parallel.whole_state_dict(model).values()])
    return np.array(losses), np.array(norms), weights, held


def errors(cases):
    """For each case, the worst norm-wise relative error, and the share of the weights that this rank updates."""
    found, alone = [], {}
    for name, layout, use_adam in cases:
        *expected, _ = alone.get((name, use_adam)) or alone.setdefault((name, use_adam), trained(name, None, use_adam))
        *actual, held = trained(name, layout, use_adam)
        pairs = list(zip(actual, expected))[: 1 if use_adam else 3]
        found.append([float(max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs)), held])
    return found


def check(ranks, cases, timeout=300):
    """A case is a model, a layout, and the largest share of the weights that a rank may update."""
    runs = [(name.removesuffix("+adam"), layout, name.endswith("+adam")) for name, layout, _ in cases]
    results = np.array(on_ranks(ranks, errors, runs, timeout=timeout)).max(0)
    for (name, layout, _), (error, held) in zip(cases, results):
        print(f"{name:12}{layout:44}{error:8.1e}{held:6.2f}")
    assert not [
        (case, error, held) for case, (error, held) in zip(cases, results) if not error < 1e-5 or held > case[2]
    ]


def test_data_parallelism_and_zero():
    stages = [("own", f"dp=2,zero={zero}", 0.51 if zero else 1) for zero in range(4)]
    check(2, [*stages, ("own+adam", "dp=2,zero=2", 0.51), ("mixtral", "dp=2,ep=2", 0.6)])


def test_tensor_and_context_parallelism():
    check(2, [
        ("own", "tp=2", 0.6), ("own", "tp=2,sp=1", 0.6), ("own", "cp=2", 1), ("llama", "tp=2,sp=1", 0.55),
        ("images", "cp=2", 1), ("images", "tp=2", 0.6),
    ])  # fmt: skip


def test_pipeline_schedules():
    schedules = ["gpipe", "1f1b", "zb-h1", "interleaved,virtual=2"]
    check(2, [*(("own", f"pp=2,schedule={name}", 0.55) for name in schedules), ("own", "pp=2,schedule=chimera", 1)])


def test_combinations():
    check(
        4, [("own", "pp=2,tp=2,sp=1", 0.35), ("own+adam", "dp=2,cp=2,zero=3", 0.26), ("own", "dp=2,pp=2,zero=1", 0.3)]
    )


@pytest.mark.many_ranks
def test_other_architectures():
    layouts = {"tp=2": 0.8, "cp=2,zero=1": 0.51, "pp=2": 0.8, "zero=3": 0.51}
    names = ["mistral", "mixtral", "jamba", "mamba", "images"]
    check(
        2,
        [(x, layout, most) for x in names for layout, most in layouts.items() if (x, layout[:2]) != ("mamba", "cp")],
        900,
    )


@pytest.mark.many_ranks
def test_all_four_axes():
    axes = "dp=2,pp=2,tp=2,cp=2"
    check(
        16,
        [
            ("own", axes, 0.35),
            ("own+adam", f"{axes},sp=1,zero=3,schedule=zb-h1", 0.1),
            ("own", f"{axes},zero=1,schedule=interleaved,virtual=2", 0.1),
        ],
        900,
    )


class Chain(nn.Module):
    def __init__(self):
        self.layers = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(2)))

    def loss(self, x):
        return tb.square(tb.tanh(self.layers(x)) - 0.5).mean()


def pipedream():
    tb.seed(1)
    model, batches = Chain(), [np.random.default_rng(i).normal(size=(3, 4)).astype("f4") for i in range(6)]
    history = [[layer.weight.numpy().astype("f8")] for layer in model.layers]
    for number, x in enumerate(batches):  # the first of two stages works with weights that are one update old
        first, second = history[0][max(number - 1, 0)], history[1][number]
        y = np.tanh(x @ first.T @ second.T)
        slope = 2 * (y - 0.5) * (1 - y * y) / y.size
        for versions, gradient in zip(history, ((slope @ second).T @ x, slope.T @ (x @ first.T))):
            versions.append(versions[-1] - 0.5 * gradient)
    optimizer = optim.SGD(parallel.shard(model, "pp=2,schedule=pipedream").parameters(), 0.5)
    parallel.backward(model, model.loss, batches, [1.0] * 6, lambda: (optimizer.step(), optimizer.zero_grad()))
    for found, versions in zip(parallel.whole_state_dict(model).values(), history):
        np.testing.assert_allclose(found.numpy(), versions[-1], 1e-5, 1e-6)


def per_example_graphs():
    """The ranks use different experts, in a plain loop, and one expert is used by none."""

    def step(experts, optimizer, choices):
        x = [tb.full((3,), 1.0 + i) for i in range(len(choices))]
        optimizer.zero_grad()
        tb.stack([tb.tanh(experts[c](each)).sum() for c, each in zip(choices, x)]).mean().backward()

    choices = [[0] * 9, [1, 0, 1] * 3]
    for zero in range(3):
        pair = []
        for _ in range(2):
            tb.seed(2)
            pair.append(nn.ModuleList(nn.Linear(3, 3) for _ in range(3)))
        alone, shared = pair
        own, theirs = (
            optim.AdamW(alone.parameters(), 0.1),
            optim.AdamW(parallel.shard(shared, f"zero={zero}").parameters(), 0.1),
        )
        for _ in range(2):
            step(shared, theirs, choices[distributed.init().rank])
            theirs.step()
            own.zero_grad()
            losses = [tb.tanh(alone[c](tb.full((3,), 1.0 + i))).sum() for each in choices for i, c in enumerate(each)]
            tb.stack(losses).mean().backward()
            own.step()
        assert shared[2].weight.grad is None
        for a, b in zip(alone.parameters(), shared.parameters()):
            np.testing.assert_allclose(a.numpy(), b.numpy(), 1e-4, 1e-5)


def bytes_of_a_step():
    sent = []
    for zero in range(4):
        model = parallel.shard(nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4))), f"zero={zero}")
        optimizer, x = optim.SGD(model.parameters()), nn.Parameter(np.ones((2, 64), "f4"))
        for _ in range(2):
            distributed.traffic.clear()
            model(x).sum().backward()
            optimizer.step()
        sent.append(distributed.traffic.total())
    weights = 4 * 64 * 64 * 4
    assert np.allclose(np.array(sent) / weights, [1, 1, 1, 1.5], atol=1e-3), sent


def bytes_of_tensor_and_context_ranks():
    """Four all-reduces of the activations for each layer, and keys and values once round the ring in each direction."""
    x = tb.random.normal((2, 32, 64))
    for layout, operations, expected in [
        ("tp=2", ["all_reduce"], 4),
        ("tp=2,sp=1", ["all_gather", "reduce_scatter"], 4),
        ("cp=2", ["exchange"], 3),  # they are sent again for the backward pass, and their gradients return
    ]:
        block = parallel.shard(Block(64), layout)
        block(x)
        block.requires_grad_(False)
        distributed.traffic.clear()
        block.norm1.requires_grad_(True)
        block(x).sum().backward()
        sent = sum(distributed.traffic[name] for name in operations) / (x.size * 4)
        assert abs(sent - expected) < 0.1, (layout, distributed.traffic)


def refusals():
    rank, ids = distributed.init().rank, np.zeros((2, LENGTH), int)
    with pytest.raises(ValueError, match=r"rank 0 has weight float32\[1, 2\] and rank 1 weight float32\[2, 2\]"):
        parallel.shard(nn.Linear(2, rank + 1), "dp=2")
    with pytest.raises(ValueError, match="finds nothing to split: it needs attention"):
        parallel.shard(nn.Linear(2, 2), "cp=2")(tb.ones((4, 2)))
    with pytest.raises(ValueError, match="4 pipeline stages need as many blocks with weights, and the model has 2"):
        parallel.shard(Chain(), "pp=2,schedule=interleaved,virtual=2")
    with pytest.raises(tb.GradientError, match=r"trains through tb\.parallel\.backward"):
        parallel.shard(Own(), "pp=2")(ids)
    model = parallel.shard(Own(), "tp=2")
    model.loss(ids, ids).backward()
    with pytest.raises(tb.TraceError, match="whole_state_dict"):
        model.blocks[0].up.weight.numpy()
    with pytest.raises(ValueError, match="Muon needs whole weights"):
        optim.Muon.for_model(model).step()


def evaluation():
    """A result is whole on every rank, and reading it on one alone communicates nothing."""
    ids = batch_of("own", 0)[0]
    for layout in ("tp=2", "cp=2", "pp=2", "zero=3,dp=2"):
        alone, shared = built("llama"), parallel.shard(built("llama"), layout)
        with tb.no_grad():
            found = shared(ids)
            if distributed.init().rank == 0:
                np.testing.assert_allclose(found.numpy(), alone(ids).numpy(), 1e-4, 1e-5)
            shared.load_state_dict({name: x * 2 for name, x in alone.state_dict().items()})
            alone.load_state_dict({name: x * 2 for name, x in alone.state_dict().items()})
            np.testing.assert_allclose(shared(ids).numpy(), alone(ids).numpy(), 1e-4, 1e-5)


def the_rest():
    for part in (
        pipedream,
        per_example_graphs,
        bytes_of_a_step,
        bytes_of_tensor_and_context_ranks,
        refusals,
        evaluation,
    ):
        part()


def test_pipedream_ragged_graphs_traffic_refusals_and_evaluation():
    on_ranks(2, the_rest)
