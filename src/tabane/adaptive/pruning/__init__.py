"""Channel pruning: finding the channels that go together, choosing how many to keep, and cutting the rest out."""

from tabane.adaptive.pruning.channels import Channels
from tabane.adaptive.pruning.files import load_pruned, save_pruned
from tabane.adaptive.pruning.groups import ChannelGroup
from tabane.adaptive.pruning.search import Pruning

__all__ = ["ChannelGroup", "Channels", "Pruning", "load_pruned", "save_pruned"]
