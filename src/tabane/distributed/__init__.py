"""Ranks, the groups that they form, and what they send each other over MPI."""

from tabane.distributed.engine import CommunicationError, Work
from tabane.distributed.group import Group, traffic
from tabane.distributed.mesh import Mesh
from tabane.distributed.world import init

__all__ = ["CommunicationError", "Group", "Mesh", "Work", "init", "traffic"]
