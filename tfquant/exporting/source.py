"""A Keras model as the exporters see it: a function, its grids, and its quantized constants."""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfquant.data import input_names
from tfquant.errors import TfquantError
from tfquant.exporting.target import Target, with_files
from tfquant.graph import Annotations, Graph, Node, Record, annotate
from tfquant.layers import Grid, Quantizer, intercept

_SCOPE = re.compile(r"tfq(\d+)_")


@dataclass(frozen=True, eq=False)
class Rounding:
    """One use of a quantizer, with its grid as NumPy values."""

    layer: str
    node: Node
    quantizer: Quantizer
    grid: Grid
    values: np.ndarray | None
    """A weight's or bias's values on the grid. None for an activation."""


Marker = Callable[[Rounding, tf.Tensor], tf.Tensor]


@dataclass
class Source:
    """`sample` is a batch of inputs, flat."""

    graph: Graph
    record: Record
    sample: list[np.ndarray]

    @property
    def target(self) -> Target:
        return with_files(self.record.target)

    @cached_property
    def annotations(self) -> Annotations:
        return annotate(self.graph)

    @property
    def input_names(self) -> list[str]:
        return input_names(self.graph.inputs)

    @property
    def output_names(self) -> list[str]:
        outputs = self.graph.outputs
        is_flat_dict = isinstance(outputs, dict) and len(outputs) == len(self.graph.output_names)
        return (
            [str(key) for key in keras.tree.flatten({k: k for k in outputs})]
            if is_flat_dict
            else self.graph.output_names
        )

    def signature(self, batch_size: int | None) -> list[tf.TensorSpec]:
        return [tf.TensorSpec((batch_size or x.shape[0], *x.shape[1:]), x.dtype) for x in self.graph.flat_inputs]

    @cached_property
    def roundings(self) -> dict[tuple[Node, Quantizer], Rounding]:
        """Found by running one sample, since a bias's grid only exists during a call."""
        found = {}

        def note(node: Node, quantizer: Quantizer, x: tf.Tensor, grid: Grid, site: int) -> tf.Tensor:
            rounded, is_constant = grid.round(x), quantizer.role != "activation"
            scale, zero_point = (
                None if value is None else np.asarray(value) for value in (grid.scale, grid.zero_point)
            )
            layer = quantizer.sources[site][0] if quantizer.sources else node.name
            grid = grid._replace(scale=scale, zero_point=zero_point)
            found[node, quantizer] = Rounding(layer, node, quantizer, grid, rounded.numpy() if is_constant else None)
            return rounded

        rows = [x[: spec.shape[0] or 1] for x, spec in zip(self.sample, self.graph.flat_inputs, strict=True)]
        self._run(rows, note)
        return found

    def call(self, inputs: list[tf.Tensor], mark: Marker) -> list[tf.Tensor]:
        """Traces the outputs, with `mark(rounding, x)` in place of each quantizer. Read `roundings` first."""
        roundings = self.roundings
        with _inlined():
            outputs = self._run(inputs, lambda node, quantizer, x, grid, site: mark(roundings[node, quantizer], x))
        for op in inputs[0].graph.get_operations():
            if op.type.startswith("Assign"):
                raise TfquantError(
                    f"{self.layer_of(op.name) or op.name} changes its state at inference, which an exported file "
                    "cannot. Build it without training=True or stateful=True, and pass any state as an input."
                )
        return outputs

    def layer_of(self, *operation_names: str) -> str | None:
        """The Keras layer that an operation of `call`'s graph came from, by its or its tensors' names."""
        match = next(filter(None, map(_SCOPE.search, operation_names)), None)
        if match is None:
            return None
        return self.graph.nodes[int(match[1])].sources[-1]

    def _run(self, inputs: list[Any], interceptor: Callable[..., tf.Tensor]) -> list[tf.Tensor]:
        numbers = {node: number for number, node in enumerate(self.graph.nodes)}

        def run(node: Node, args: tuple, kwargs: dict[str, Any]) -> Any:
            # Converters keep scopes in their names, and a number survives where a Keras name is mangled.
            with tf.name_scope(f"tfq{numbers[node]}_"), intercept(lambda *given: interceptor(node, *given)):
                return node.run(args, kwargs)

        return self.graph.run(inputs, run)


@contextlib.contextmanager
def _inlined() -> Iterator[None]:
    """Keras wraps some convolutions in XLA functions, which no converter looks into."""
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)
