import json
import re
import shlex
from pathlib import Path

import pytest

from tabane.cli import main
from tabane.parallel.layout import Layout

LLAMA = "--model llama-3.1-8b"
QWEN_EXPERTS = {  # Qwen3-30B-A3B
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "max_position_embeddings": 40960,
    "mlp_only_layers": [],
}


@pytest.fixture
def plan(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        assert main(["plan", *shlex.split(line)]) == status
        out, err = capsys.readouterr()
        assert re.fullmatch(r"error: .+\n" if status else "", err)
        return err or (json.loads(out) if "--json" in line else out)

    return run


def test_json_has_the_estimate(plan):
    [row] = plan(f"{LLAMA} --gpus 4 --gpu-memory 80 --sequence 8192 --tp 2 --cp 1 --pp 1 --micro-batch 1 --json")
    sizes = {"tp": 2, "cp": 1, "pp": 1, "dp": 2, "micro_batch": 1, "accumulation": 512, "batch": 1024}
    assert row == row | sizes | {"state_gib": 44.87260437011719, "activation_gib": 22.64453125, "verdict": "risky"}
    assert Layout.parse(row["parallel"]) == Layout(dp=2, tp=2, sp=True, zero=1)


def test_the_largest_cluster_is_ranked(plan):
    rows = plan("--model llama-3.1-70b --gpus 16384 --batch 2048 --json")
    assert {row["tp"] * row["cp"] * row["pp"] * row["dp"] for row in rows} == {16384}
    assert rows[0]["verdict"] == "safe"
    assert all(0 < row["simulated_mfu"] < 0.6 for row in rows)


def test_the_report_draws_the_best_layout_and_gives_its_flags(plan):
    out = plan(f"{LLAMA} --gpus 16 --tp 2 --cp 1 --pp 4 --micro-batch 1 --batch 64 --virtual-stages 2")
    assert "simulated" in out
    assert re.search(r"^  optimizer +\| +#+ +\| [\d.]+$", out, re.M)
    rows = re.findall(r"^  rank \d +([FBfb.]+)$", out, re.M)
    assert len(rows) == 4 and len(set(map(len, rows))) == 1
    assert rows[0][0] == "F" and rows[3][0] == rows[3][-1] == "."
    assert "--parallel dp=2,tp=2,pp=4,zero=1,sp=1,virtual=2,schedule=interleaved --batch 64 --accumulate 32" in out
    for flag in ("pipeline-model-parallel-size 4", "num-layers-per-virtual-pipeline-stage 4", "num-query-groups 8"):
        assert f" --{flag} " in out


@pytest.mark.parametrize("name", ["gpipe", "pipedream", "chimera", "zb-h1"])
def test_megatron_gets_no_flags_for_a_schedule_that_it_lacks(plan, name):
    assert plan(f"--model gpt2 --schedule {name} --pp 2").endswith(f"It has no {name} schedule.\n")


def test_it_says_when_nothing_fits(plan):
    assert "None fits" in plan("--model llama-3.1-405b")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--tp 3", "8 is not a multiple of tp = 3"),
        ("--tp 2 --cp 1 --pp 2 --dp 4", "8 is not tp × cp × pp × dp = 2 × 1 × 2 × 4 = 16"),
        ("--gpus 6 --tp 3", "the heads must divide by tp, and 32 % 3 = 2"),
        ("--gpus 16 --tp 16", "the key and value heads must divide by tp, and 8 % 16 = 8"),
        ("--gpus 6 --pp 3", "the layers must divide by pp × virtual stages, and 32 % 3 = 2"),
        ("--pp 4 --virtual-stages 3", "32 % 12 = 8"),
        ("--tp 2 --cp 1 --pp 4 --virtual-stages 2 --batch 6", "a multiple of pp micro-batches, and 6 % 4 = 2"),
        ("--tp 1 --cp 1 --pp 1 --micro-batch 2 --batch 24", "24 is not a multiple of micro-batch × dp = 2 × 8 = 16"),
        ("--dp 8 --batch 12", "the global batch must divide by dp, and 12 % 8 = 4"),
        ("--cp 4 --sequence 100", "100 % 8 = 4"),
        ("--sequence 200000", "200000 > 131072"),
        ("--tp 1 --sp", "sequence parallelism needs tp ≥ 2"),
        ("--ep 2", "this model is dense"),
        ("--virtual-stages 2 --schedule gpipe", "virtual=2 needs schedule=interleaved"),
        ("--gpu-memory nan", "gpu_memory must be a number above 0"),
        ("--model llama-3.1-8", "the nearest is 'llama-3.1-8b'"),
        ("--model missing.json", "missing.json: No such file"),
        ("--model .", "has no config.json"),
    ],
)
def test_a_bad_layout_shows_the_arithmetic(plan, flags, words):
    assert words in plan(f"{LLAMA} {flags}", 1)


@pytest.mark.parametrize("name", ["num_experts", "num_local_experts"])
def test_a_config_file_with_experts(plan, name):
    Path("config.json").write_text(json.dumps(QWEN_EXPERTS).replace('"num_experts"', f'"{name}"'))
    out = plan("--model config.json --gpus 64 --ep 32 --tp 1 --cp 1")
    assert " 30,532," in out  # published as 30.5 billion
    assert "--expert-model-parallel-size 32" in out and "--kv-channels 128" in out


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "deepseek_v3"}, 'model_type="deepseek_v3"'),
        ({"mlp_only_layers": [0]}, "mlp_only_layers=[0]"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": "2048"}, "must be of type int"),
        ({"num_hidden_layers": 0}, "layers must be 1 or more"),
    ],
)
def test_what_the_formulas_do_not_cover_is_refused(plan, changes, words):
    Path("config.json").write_text(json.dumps(QWEN_EXPERTS | changes))
    assert words in plan("--model config.json", 1)


def test_a_cluster_file_changes_the_network_and_the_flag_wins(plan):
    Path("slow.toml").write_bytes(
        "\ufeff# Ethernet\r\nrack-bandwidth = 1\r\ngpus_per_node = 4.0\r\ngpu_memory = 8".encode()
    )
    line = f"{LLAMA} --tp 8 --micro-batch 1 --json"
    [usual], [slow] = plan(line), plan(f"{line} --cluster slow.toml")
    assert slow["simulated_step_seconds"] > 5 * usual["simulated_step_seconds"]
    assert (usual["verdict"], slow["verdict"]) == ("safe", "oom")
    assert plan(f"{line} --cluster slow.toml --gpu-memory 80")[0]["verdict"] == "safe"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("gpu_per_node = 4", "the nearest known one is 'gpus-per-node'"),
        ("[node]\ngpus = 4", "has a table [node]"),
        ("gpus_per_node = 2.5", "in c.toml, a cluster's gpus_per_node must be a whole number"),
        ("tflops = '989'", "tflops must be a number above 0, got '989'"),
        ("rack_bandwidth = 0", "above 0"),
        ("efficiency = 60", "at most 1"),
        ("tflops 989", "is not TOML"),
    ],
)
def test_a_bad_cluster_file_is_refused(plan, text, words):
    Path("c.toml").write_text(text)
    assert words in plan(f"{LLAMA} --cluster c.toml", 1)
