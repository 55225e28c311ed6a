import dataclasses
import itertools
import json

import pytest

from tabane import models
from tabane.parallel.layout import Layout
from tabane.parallel.planner import (
    FLOAT32,
    PRESETS,
    Architecture,
    Choices,
    Cluster,
    Job,
    architecture_of,
    best_layout,
    plans_for,
    simulate,
    this_machine,
)
from tabane.parallel.planner.memory import GIB, Memory, held_by
from tabane.parallel.planner.timing import Timing
from tabane.parallel.schedules import NAMES, schedule

LLAMA = architecture_of("llama-3.1-8b")
PUBLISHED_PARAMETERS = {
    "gpt2": 124_439_808,
    "gpt2-xl": 1_557_611_200,
    "llama-2-7b": 6_738_415_616,
    "llama-3.2-1b": 1_235_814_400,
    "llama-3.2-3b": 3_212_749_824,
    "llama-3.1-8b": 8_030_261_248,
    "llama-3.1-70b": 70_553_706_496,
    "llama-3.1-405b": 405_853_388_800,
    "mistral-7b": 7_241_732_096,
    "mixtral-8x7b": 46_702_792_704,
}


def plan(gpus, tp=1, cp=1, pp=1, micro_batch=1, model=LLAMA, batch=1024, cluster=None, **others):
    choices = Choices(tp=tp, cp=cp, pp=pp, micro_batch=micro_batch, **{"ep": 1} | others)
    [only] = plans_for(Job(model, batch, min(8192, model.context), gpus), cluster or Cluster(), choices)
    return only


def activations(*sizes, **others):
    memory = plan(*sizes, **others).memory
    return (memory.activations + memory.logits) / GIB


def test_the_presets_have_their_published_sizes():
    assert {name: architecture_of(name).parameters for name in PRESETS} == PUBLISHED_PARAMETERS


@pytest.mark.parametrize("name", ["gpt", "llama", "mistral", "mixtral"])
def test_a_models_parameters_are_counted_from_its_config_or_its_file(name, tmp_path):
    cls = models.LANGUAGE_MODELS[name]
    changes = {
        "gpt": {"bias": True},
        "llama": {"attention_bias": True, "mlp_bias": True, "head_width": 6, "tied": True},
    }
    model = cls(cls.config_class().preset("tiny", 50, **changes.get(name, {})))
    architecture = Architecture.of(model.config)
    assert architecture.parameters == sum(p.size for p in model.parameters())
    (tmp_path / "config.json").write_text(json.dumps({"model_type": cls.hub_type, **model.hub_config()}))
    assert architecture_of(str(tmp_path)) == architecture_of(str(tmp_path / "config.json")) == architecture


@pytest.mark.parametrize(
    ("sizes", "state", "activation"),
    [
        ((4, 2, 1, 1, 1), 44.87260437011719, 22.64453125),
        ((4, 1, 2, 1, 1), 67.30887222290039, 22.64453125),
        ((128, 2, 1, 2, 1), 11.919273376464844, 20.75),
        ((128, 2, 2, 1, 2), 23.137436628341675, 22.64453125),
    ],
)
def test_the_memory_is_that_of_fujiis_own_tests(sizes, state, activation):
    assert (plan(*sizes).memory.state / GIB, activations(*sizes)) == (state, activation)


@pytest.mark.parametrize(
    ("model", "sizes", "totals"),
    [
        ("8b", (4, 1, 2, 1), {8: 27.20, 16: 21.59, 64: 17.39, 256: 16.33}),
        ("8b", (4, 1, 2, 2), {8: 37.58, 16: 31.97, 64: 27.76, 256: 26.71}),
        ("8b", (4, 2, 1, 1), {8: 28.10, 16: 22.49, 64: 18.28, 256: 17.23}),
        ("8b", (2, 1, 1, 1), {8: 56.30, 16: 50.69, 64: 46.48, 256: 45.43}),
        ("70b", (8, 1, 8, 1), {64: 45.94, 256: 35.88}),
        ("70b", (8, 2, 4, 1), {64: 38.16, 256: 28.64}),
    ],
)
def test_totals_worked_out_from_the_formulas(model, sizes, totals):
    model = architecture_of(f"llama-3.1-{model}")
    assert {gpus: round(plan(gpus, *sizes, model=model).memory.total / GIB, 2) for gpus in totals} == totals


def test_activations_follow_the_micro_batches_in_flight():
    usual = activations(4, pp=4)
    assert activations(4, pp=4, batch=2) == usual * 2 / 4
    assert activations(4, pp=4, virtual=2, schedule="interleaved") == usual * (1 + 3 / 8)
    assert activations(4, pp=4, batch=16, schedule="gpipe") >= usual * 4
    assert activations(2, tp=2, sp=False) > activations(2, tp=2)


def test_each_stage_of_zero_shards_one_more_part():
    n, block = LLAMA.parameters, LLAMA.block_weights
    states = [plan(8, zero=zero).memory.state for zero in range(4)]
    assert states == [18 * n, (6 + 12 / 8) * n, (2 + 16 / 8) * n + 4 * block, 18 / 8 * n + 8 * block]


def test_experts_are_spread_over_the_data_ranks():
    mixtral = architecture_of("mixtral-8x7b")
    experts = 32 * 8 * 3 * 4096 * 14336
    spread, copied = plan(8, model=mixtral, ep=8), plan(8, model=mixtral)
    assert copied.memory.weights - spread.memory.weights == 2 * experts * 7 / 8
    assert copied.memory.optimizer == spread.memory.optimizer
    assert spread.time.expert > copied.time.expert == 0


def test_a_pipelines_ranks_hold_the_model_between_them():
    for name, copies in (("1f1b", 1), ("chimera", 2)):
        layout = Layout(pp=4, schedule=name)
        assert sum(held_by(rank, LLAMA, layout).whole for rank in range(4)) == copies * LLAMA.parameters


def test_verdicts_change_at_80_and_100_percent():
    assert [Memory(x, 0, 0, 0, 0).verdict(100) for x in (80, 81, 100, 101)] == ["safe", "risky", "risky", "oom"]


def test_the_search_finds_every_valid_layout_and_keeps_the_batch():
    model = dataclasses.replace(LLAMA, layers=12, heads=24, kv_heads=6, width=3072, hidden=8184)
    plans = plans_for(Job(model, 20, 1200, 24), Cluster(gpu_memory=8), Choices())
    valid = {
        (tp, cp, pp, dp, micro)
        for tp, cp, pp, dp in itertools.product(range(1, 25), repeat=4)
        if tp * cp * pp * dp == 24 and not (6 % tp or 12 % pp or 1200 % (2 * cp) or 1200 % (cp * tp))
        for micro in range(1, 21)
        if not 20 % (micro * dp)
    }
    assert sorted((x.layout.tp, x.layout.cp, x.layout.pp, x.layout.dp, x.micro_batch) for x in plans) == sorted(valid)
    assert {x.micro_batch * x.accumulation * x.layout.dp for x in plans} == {20}
    assert [verdict for verdict, _ in itertools.groupby(x.verdict for x in plans)] == ["safe", "risky", "oom"]
    times = [x.time.total for x in plans if x.verdict == "safe"]
    assert times == sorted(times)


@pytest.mark.parametrize("zero", range(4))
@pytest.mark.parametrize("name", NAMES)
def test_a_plans_time_is_the_simulators(name, zero):
    virtual = 2 if name == "interleaved" else 1
    job = Job(architecture_of("llama-3.2-1b"), 32, 4096, 32)
    for each in plans_for(job, Cluster(), Choices(pp=4, zero=zero, schedule=name, virtual=virtual)):
        stage, last = Timing(job, each.layout, Cluster()).stages(each.micro_batch)
        timeline = simulate(schedule(name, 4, each.accumulation, virtual), [stage] * (4 * virtual - 1) + [last])
        assert each.time.bubble == pytest.approx(timeline.bubble)
        assert min(each.time) >= 0


def test_a_group_uses_the_slowest_network_that_it_crosses():
    cluster = Cluster(gpus_per_node=4, nodes_per_rack=2, node_bandwidth=100, rack_bandwidth=10, cluster_bandwidth=1)
    layout = Layout(tp=2, cp=2, pp=2, dp=2)
    assert [cluster.link(layout, axis).pair_rate / 1e9 for axis in ("tp", "cp", "pp", "dp")] == [100, 100, 10, 1]
    assert cluster.link(layout, "dp", "cp").ring_rate == 2e9  # two of its ranks in each rack share the hop
    assert cluster.link(Layout(tp=3), "tp").pair_rate == 100e9
    assert cluster.link(Layout(tp=3, dp=2), "tp").pair_rate == 10e9  # the second group is in two nodes


def test_messages_have_the_published_volumes():
    free = {"node_latency": 0, "overlap": 0, "node_bandwidth": 1e-9}  # so that a second is a byte
    cluster, stream = Cluster(**free), 8192 * 4096 * 2
    assert plan(4, tp=4, batch=1, cluster=cluster).time.tensor == pytest.approx(32 * 8 * 3 / 4 * stream)
    assert plan(4, cp=4, batch=1, cluster=cluster).time.context == pytest.approx(32 * 3 * 2 * 3 / 4 * stream * 8 / 32)
    job = Job(LLAMA, 4, 8192, 4)
    data = [Timing(job, Layout(dp=4, zero=zero), cluster, FLOAT32).step(1).data for zero in range(4)]
    assert data == pytest.approx([n * 3 / 4 * 4 * LLAMA.parameters for n in (2, 2, 2, 3)])


def test_the_best_layout_keeps_tensor_parallelism_within_a_node():
    job = Job(architecture_of("llama-3.1-70b"), 1024, 8192, 1024)
    for size in (2, 4, 8):
        assert 1 < plans_for(job, Cluster(gpus_per_node=size, gpu_memory=94), Choices())[0].layout.tp <= size


def test_auto_takes_data_parallelism_while_it_fits_and_shards_when_it_does_not():
    config = models.LlamaConfig.preset("large", 1000)
    roomy = dataclasses.replace(this_machine(2), gpu_memory=64)
    assert best_layout(config, 8, 256, 2, machine=roomy) == Layout(dp=2)
    [plain] = plans_for(Job(Architecture.of(config), 2, 64, 2), roomy, Choices(dp=2, zero=0), FLOAT32)
    tight = dataclasses.replace(roomy, gpu_memory=plain.memory.total / GIB)
    assert best_layout(config, 2, 64, 2, machine=tight) != Layout(dp=2)
    assert best_layout(config, 2, 64, 2, machine=tight, whole_weights=True) == Layout(dp=2)
    assert best_layout(config, 3, 256, 2, machine=roomy).dp == 1
    assert best_layout(config, 3, 256, 1) == Layout()


def test_auto_gives_other_models_data_parallelism():
    config = models.MambaConfig.preset("tiny", 50)
    assert best_layout(config, 4, 32, 2) == Layout(dp=2)
    with pytest.raises(ValueError, match="accumulate × ranks = 1 × 3"):
        best_layout(config, 4, 32, 3)
    with pytest.raises(models.UnsupportedError, match="not a JambaConfig"):
        Architecture.of(models.JambaConfig.preset("tiny", 50))
