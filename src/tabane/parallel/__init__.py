"""One model on many ranks: sharding, pipelines, checkpoints and the planner."""

from tabane.distributed import init
from tabane.parallel.api import across, backward, shard, sharing_of, whole_state_dict
from tabane.parallel.layout import Layout

__all__ = ["Layout", "across", "backward", "init", "shard", "sharing_of", "whole_state_dict"]
