"""The runs of `time_to_score.py` in Tabane, with a loop of the user's own."""

import contextlib

from score_tasks import BETAS, CONTEXT, LLAMA, MOMENTUM, SMOOTHING

import tabane as tb
from tabane import adaptive, models, optim
from tabane.nn import functional as F


def new_model(task, seed):
    tb.seed(seed)
    if task.name == "llama":
        return models.Llama(models.LlamaConfig(vocabulary=65, context=CONTEXT, **LLAMA))
    if task.name == "resnet18":
        return models.from_pretrained("timm/resnet18.a1_in1k").reset_classifier(10).train()
    return models.ResNet(models.ResNetConfig(classes=10, channels=1, depths=(3, 3, 3), width=16, small_images=True))


def prepare(task, entry, seed):
    """Functions that train on a batch at a rate, and that give a batch's logits."""
    model = new_model(task, seed)
    matrices, others = ([p for p in model.parameters() if (p.ndim > 1) == wide] for wide in (True, False))
    groups = [{"params": matrices, "weight_decay": task.decay}, {"params": others, "weight_decay": 0}]
    optimizer = (
        optim.AdamW(groups, betas=BETAS) if task.takes_adam else optim.SGD(groups, momentum=MOMENTUM, nesterov=True)
    )
    policies = [adaptive.AutoPrecision(model)] if entry in ("widths", "together") else []
    policies += (
        [adaptive.GradientSkip(model, optimizer, task.steps, drift=task.drift)] if entry in ("skip", "together") else []
    )

    def train(x, y, rate):
        for group in optimizer.param_groups:
            group["lr"] = rate
        with contextlib.ExitStack() as step:
            for policy in policies:
                step.enter_context(policy.step())
            loss = F.cross_entropy(model(x), y, axis=-1, label_smoothing=0 if task.is_text else SMOOTHING)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return loss.item()

    @tb.no_grad()
    def logits(x):
        return model.eval()(x).numpy()

    return train, logits
