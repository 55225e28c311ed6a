import json

import pytest
from support.training import at_step, new_trainer

from tabane.adaptive import Policy


class Thirds(Policy):
    name, period = "thirds", 3

    def _after_step(self):
        if self.steps_done % self.period == 0:
            self._decide("the run", "noted", "it is due")


class Evens(Thirds):
    name, period = "evens", 2


def train(folder, steps, **options):
    trainer = new_trainer(policies=[Thirds(), Evens()], **options)
    with trainer.resumable(folder, save_every=4):
        trainer.fit(steps, progress=False)


def logged(folder):
    return [json.loads(line) for line in (folder / "decisions.jsonl").read_text().splitlines()]


def test_the_log_of_decisions_follows_the_checkpoint(tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, 9, callbacks=[at_step(7, lambda: 1 / 0)])
    assert [line["step"] for line in logged(tmp_path)] == [2, 3, 4, 6, 6]
    train(tmp_path, 4)
    assert [line["step"] for line in logged(tmp_path)] == [2, 3, 4]
    train(tmp_path, 9)
    assert [line["step"] for line in logged(tmp_path)] == [2, 3, 4, 6, 6, 8, 9]
    last = {"step": 9, "policy": "thirds", "subject": "the run", "action": "noted", "reason": "it is due"}
    assert logged(tmp_path)[-1] == last
