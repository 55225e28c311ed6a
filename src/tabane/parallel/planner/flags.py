"""A plan as the flags of the programs that can run it."""

from __future__ import annotations

from tabane.parallel.planner.architecture import Architecture
from tabane.parallel.planner.job import Job
from tabane.parallel.planner.search import Plan

_SHARDED = "--use-distributed-optimizer --use-megatron-fsdp --no-gradient-accumulation-fusion"
_MEGATRON_ZERO = (
    "--overlap-grad-reduce",
    "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather",
    f"{_SHARDED} --data-parallel-sharding-strategy optim_grads",
    f"{_SHARDED} --data-parallel-sharding-strategy optim_grads_params",
)


def tabane_flags(job: Job, plan: Plan) -> str:
    """For `tabane train`."""
    return f"--parallel {plan.layout} --batch {job.batch} --accumulate {plan.accumulation} --window {job.sequence}"


def megatron_flags(job: Job, plan: Plan) -> str | None:
    """For Megatron-LM's pretrain_gpt.py: the layout, and the model's sizes. None if it lacks the schedule."""
    layout = plan.layout
    if layout.schedule not in ("1f1b", "interleaved"):
        return None
    chunk = job.model.layers // (layout.pp * layout.virtual)
    flags = {
        f"--tensor-model-parallel-size {layout.tp}": True,
        f"--context-parallel-size {layout.cp}": True,
        f"--pipeline-model-parallel-size {layout.pp}": True,
        f"--expert-model-parallel-size {layout.ep}": job.model.experts > 0,
        f"--num-layers-per-virtual-pipeline-stage {chunk}": layout.virtual > 1,
        "--sequence-parallel": layout.sp,
        _MEGATRON_ZERO[layout.zero]: True,
        f"--micro-batch-size {plan.micro_batch} --global-batch-size {job.batch}": True,
        f"--seq-length {job.sequence} --bf16": True,
        **_megatron_model(job.model),
    }
    return " ".join(flag for flag, applies in flags.items() if applies)


def _megatron_model(model: Architecture) -> dict[str, bool]:
    return {
        f"--num-layers {model.layers} --hidden-size {model.width} --ffn-hidden-size {model.hidden}": True,
        f"--num-attention-heads {model.heads} --max-position-embeddings {model.context}": True,
        f"--group-query-attention --num-query-groups {model.kv_heads}": model.kv_heads < model.heads,
        f"--kv-channels {model.head_width}": model.query_width != model.width,
        f"--num-experts {model.experts} --moe-router-topk {model.top_k}": model.experts > 0,
        "--moe-token-dispatcher-type alltoall": model.experts > 0,
        "--swiglu --normalization RMSNorm": model.gated,
        "--position-embedding-type rope": not model.learned_positions,
        "--disable-bias-linear": not model.biases,
        "--untie-embeddings-and-output-weights": not model.tied,
    }
