import pytest

from tabane.primitiv import Device, Graph, config, devices


@pytest.fixture(autouse=True)
def graph(monkeypatch):
    """A fresh default Device and Graph for each test."""
    monkeypatch.setattr(Device, "_default", devices.Naive(0))
    monkeypatch.setattr(Graph, "_default", Graph())
    yield Graph.get_default()
    config.set_encoding()
