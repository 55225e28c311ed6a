"""The lazy front end: Tensors, the pending graph, the tape and the public array functions."""

from tabane.tensors import core as core  # first, because it and the array functions refer to each other
