"""Predicts the memory and step time of layouts, and ranks them."""

from tabane.parallel.planner.architecture import Architecture
from tabane.parallel.planner.cluster import Cluster
from tabane.parallel.planner.cpu import FLOAT32, best_layout, this_machine
from tabane.parallel.planner.job import Job
from tabane.parallel.planner.presets import PRESETS, architecture_of
from tabane.parallel.planner.search import Choices, Plan, plans_for
from tabane.parallel.planner.simulator import StageTime, simulate

__all__ = [
    "FLOAT32",
    "PRESETS",
    "Architecture",
    "Choices",
    "Cluster",
    "Job",
    "Plan",
    "StageTime",
    "architecture_of",
    "best_layout",
    "plans_for",
    "simulate",
    "this_machine",
]
