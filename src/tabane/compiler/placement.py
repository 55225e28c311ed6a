"""Where each node's value is: an expression until something needs it in memory, and then a view in some layout."""

from __future__ import annotations

from collections.abc import Callable

from tabane.compiler.expressions import Expression, Form, load
from tabane.compiler.fusion import Schedule
from tabane.compiler.layout import Layout
from tabane.compiler.loops import elementwise_loop, transposition
from tabane.compiler.views import Storage, View
from tabane.ir import Node, Program
from tabane.runtime.device import Convention


def _streams(value: Expression) -> list[View]:
    """The arrays of which it loads a different element for each point."""
    loaded = (part.view for part in value.parts() if part.form is Form.LOAD and part.view)
    return [view for view in dict.fromkeys(loaded) if view.storage and view.footprint == view.size]


def _crosses(view: View, guide: View) -> bool:
    """Whether the two are contiguous along different axes."""
    return 1 in view.strides and 1 in guide.strides and view.strides.index(1) != guide.strides.index(1)


class Placement:
    def __init__(self, program: Program, convention: Convention) -> None:
        self.layout = Layout(program)
        self.inputs = [Storage(x.type.nbytes) for x in program.inputs]
        self._donated = {self.inputs[i] for i in convention.donated}
        self.schedule = Schedule(self._donated, convention.placed)
        self.values = {x: load(View.dense(storage, x.type)) for x, storage in zip(program.inputs, self.inputs)}
        self.outputs = set(program.outputs)
        self._relaid: dict[tuple[View, tuple[int, ...]], View] = {}

    def home(self, node: Node, suits: Callable[[View], bool] = lambda _: True) -> View:
        home = self.layout.homes.get(node)
        return home if home and suits(home) else View.fresh(node.type)

    def _aligned(self, value: Expression, guide: View) -> Expression:
        """`value`, reading copies of the arrays that lie across `guide`."""

        def relaid(view: View) -> View:
            key = view, tuple(guide.order)
            if key not in self._relaid:
                if not (kernel := transposition(copy := guide.fresh_alike(view.dtype), view)):
                    return view
                self.schedule.add(kernel)
                self._relaid[key] = copy
            return self._relaid[key]

        crossing = [view for view in _streams(value) if _crosses(view, guide)]
        return (crossing and value.moved(lambda view: relaid(view) if view in crossing else view)) or value

    def write(self, destination: View, value: Expression, is_output: bool = False) -> View:
        source = value.view if value.form is Form.LOAD else None
        if destination.size and source != destination:
            kernel = source and source.storage and transposition(destination, source)
            self.schedule.add(kernel or elementwise_loop(destination, self._aligned(value, destination)), is_output)
        return destination

    def stored(self, node: Node, suits: Callable[[View], bool] = lambda _: True) -> View:
        """A view of the node in memory, writing it there unless it is already, in a form that `suits`.

        Unless a place is planned for it, it takes the layout of its operands, so that channels-last stays so.
        """
        value = self.values[node]
        if not node.size:
            return View.fresh(node.type)
        if value.form is Form.LOAD and value.view and value.view.storage:
            if suits(value.view):
                return value.view
            # Later readers keep the original, whose layout is that of its neighbours.
            keys = (value.view, ()), (value.view, tuple(range(node.ndim)))
            if found := next((self._relaid[x] for x in keys if x in self._relaid and suits(self._relaid[x])), None):
                return found
            self._relaid[keys[0]] = self.write(self.home(node, suits), value, node in self.outputs)
            return self._relaid[keys[0]]
        home, streams = self.home(node, suits), _streams(value)
        crossing = [view for view in streams if _crosses(view, home)]
        # An update in place keeps its own layout, whatever its gradient's is.
        has_place = node in self.layout.homes or any(x.storage in self._donated and x not in crossing for x in streams)
        if crossing and (not has_place or len(crossing) == len(streams)):
            self.values[node] = load(self.write(crossing[0].fresh_alike(node.dtype), value))
            return self.stored(node, suits)
        self.values[node] = load(self.write(home, value, node in self.outputs))
        return home

    def contiguous(self, node: Node) -> View:
        return self.stored(node, lambda view: view.is_contiguous)

    def in_one_layout(self, value: Expression) -> Expression:
        """Where layouts differ, the row-major arrays give way: they are so only because they came from outside."""
        streams = _streams(value)
        return self._aligned(value, min(streams, key=lambda view: view.is_contiguous)) if streams else value
