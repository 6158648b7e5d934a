"""A Keras model as the exporters see it: a function, its grids, and its quantized constants."""

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfquant import _internals
from tfquant.data import input_names
from tfquant.errors import TfquantError
from tfquant.graph import Annotations, Graph, Node, Record, annotate
from tfquant.graph.graph import Tensor, output_names, scope_name
from tfquant.graph.rerunning import RoundedWeights
from tfquant.graph.target import Target
from tfquant.layers import Grid, Quantizer, QuantizeWrapper, intercept
from tfquant.streaming import Function
from tfquant.tracing.recording import inlined_functions

_SEED = "seed_generator_state"
_SCOPE = re.compile(r"tfq(\d+)_")


@dataclass(frozen=True, eq=False)
class Rounding:
    """One use of a quantizer, with its grid as NumPy values."""

    layer: str
    node: Node
    quantizer: Quantizer
    grid: Grid
    weights: tf.Tensor | None
    """A weight's or bias's values before rounding, which share their variable's memory. None for an activation."""

    @property
    def values(self) -> np.ndarray:
        """The weights on the grid. They are not kept, since they would be one more copy of the model."""
        with tf.init_scope():
            return self.grid.rounded(self.weights)


Marker = Callable[[Rounding, tf.Tensor], tf.Tensor]
StandIn = Callable[[Node, tuple], tf.Tensor | None]
"""Gives a call's result in a form of the file's own, or None to run the layer."""


@dataclass
class Source:
    """`sample` is a batch of inputs, flat."""

    graph: Graph
    record: Record
    sample: list[np.ndarray]
    step: Function | None = None
    """For a model that carries a state, a faster `run`."""
    _rounded: RoundedWeights = field(default_factory=RoundedWeights)
    """For `run`. The model rounds them itself, or the check would miss a fault in the file's `roundings`."""
    _scope: keras.StatelessScope = field(default_factory=keras.StatelessScope)
    """Takes the changes to variables, such as seeds, so that the caller's model keeps its own."""

    @property
    def target(self) -> Target:
        return self.record.target

    @cached_property
    def annotations(self) -> Annotations:
        return annotate(self.graph)

    @property
    def input_names(self) -> list[str]:
        return input_names(self.graph.inputs)

    @property
    def output_names(self) -> list[str]:
        return output_names(self.graph)

    def signature(self, batch_size: int | None) -> list[tf.TensorSpec]:
        inputs = self.graph.flat_inputs
        sized = zip(inputs, self.sample if self.target.has_static_shapes else inputs, strict=True)
        return [tf.TensorSpec((batch_size or x.shape[0], *like.shape[1:]), x.dtype) for x, like in sized]

    @cached_property
    def roundings(self) -> dict[tuple[Node, Quantizer], Rounding]:
        """Found by running one sample, since a bias's grid only exists during a call."""
        found = {}

        def note(node: Node, quantizer: Quantizer, x: tf.Tensor, grid: Grid, site: int) -> tf.Tensor:
            is_constant = quantizer.role != "activation"
            layer = quantizer.sources[site][0] if quantizer.sources else node.name
            grid = grid.as_arrays()
            found[node, quantizer] = Rounding(layer, node, quantizer, grid, x if is_constant else None)
            return tf.convert_to_tensor(grid.rounded(x))

        def run(node: Node, args: tuple, kwargs: dict[str, Any]) -> Any:
            with intercept(functools.partial(note, node)):
                return node.run(args, kwargs)

        rows = [x[: spec.shape[0] or 1] for x, spec in zip(self.sample, self.graph.flat_inputs, strict=True)]
        with self._scope:
            self.graph.run(rows, run)
        return found

    def run(self, inputs: Sequence[np.ndarray], nudge: float = 0.0) -> list[tf.Tensor]:
        """The model's outputs. A `nudge` shifts each activation before it is rounded, by that share of its range."""

        def nudged(quantizer: Quantizer, x: tf.Tensor, grid: Grid, site: int) -> tf.Tensor:
            rounded = grid.round(x)
            if quantizer.role != "activation":
                return rounded
            return grid.round(x + nudge * tf.reduce_max(tf.abs(rounded)))

        with self._scope, intercept(nudged) if nudge else contextlib.nullcontext():
            return self.graph.run(inputs, self._rounded.run)

    def call(
        self,
        inputs: list[tf.Tensor],
        mark: Marker,
        remark: Marker | None = None,
        *,
        may_draw: bool = False,
        stand_in: StandIn | None = None,
    ) -> list[tf.Tensor]:
        """Traces the outputs, with `mark(rounding, x)` in place of each quantizer. Read `roundings` first.

        `remark` gets each result that is on a grid because its layer only moves values. Variables become constants.
        """
        roundings, numbers = self.roundings, {node: number for number, node in enumerate(self.graph.nodes)}
        with tf.init_scope():
            variables = {id(each): each for node in self.graph.nodes for each in node.layer.variables}
            values = {key: tf.convert_to_tensor(variable.value) for key, variable in variables.items()}

        def run(node: Node, args: tuple, kwargs: dict[str, Any]) -> Any:
            def marked(quantizer: Quantizer | None, x: tf.Tensor, *_: object) -> tf.Tensor:
                return mark(roundings[node, quantizer], x) if quantizer and (node, quantizer) in roundings else x

            # Converters keep scopes in their names, and a number survives where a Keras name is mangled.
            with tf.name_scope(f"tfq{numbers[node]}_"), intercept(marked):
                if isinstance(node.layer, QuantizeWrapper):
                    kernels, bias = self._folded_weights(node)
                    kernels = list(map(marked, node.layer.weight_quantizers, kernels))
                    bias = marked(node.layer.bias_quantizer, bias)
                    kwargs = {**kwargs, "deployed": lambda: (kernels, bias)}
                elif rounding := roundings.get((node, node.layer)):
                    kwargs = {**kwargs, "deployed": lambda: rounding.grid}
                if (outputs := stand_in and stand_in(node, args)) is None:
                    outputs = node.run(args, kwargs)
                if remark and not isinstance(node.layer, Quantizer):
                    outputs = list(map(remarked, node.outputs, keras.tree.flatten(outputs)))
            for variable in node.layer.variables:
                if scope.get_current_value(variable) is not values[id(variable)] and variable.name != _SEED:
                    raise TfquantError(
                        f"{node.name} changes its state at inference, which an exported file cannot. "
                        "Build it without training=True, and pass any state as an input."
                    )
            return outputs

        def remarked(tensor: Tensor, x: tf.Tensor) -> tf.Tensor:
            if remark is None or not (rounders := self.annotations.rounders.get(tensor)):
                return x
            y = remark(roundings[rounders[0], rounders[0].layer], x)
            _internals.set_mask(y, _internals.get_mask(x))
            return y

        _allow_any_name(inputs[0].graph)
        with (
            inlined_functions(),
            keras.StatelessScope([(variables[key], value) for key, value in values.items()]) as scope,
        ):
            outputs = self.graph.run(inputs, run)
        for op in () if may_draw else inputs[0].graph.get_operations():
            if op.type.startswith(("StatelessRandom", "StatelessMultinomial")):
                raise TfquantError(
                    f"{self.layer_of(op.name)} changes its state to draw random numbers, which this kind of file "
                    "cannot. Pass the noise as an input, or export to .onnx."
                )
        return outputs

    def _folded_weights(self, node: Node) -> tuple[list[tf.Tensor], tf.Tensor | None]:
        """A wrapper's. If all of them are rounded, `roundings` has them already."""
        known = [
            self.roundings.get((node, each)) for each in (*node.layer.weight_quantizers, node.layer.bias_quantizer)
        ]
        if all(known):
            *kernels, bias = (rounding.weights for rounding in filter(None, known))
            return kernels, bias
        with tf.init_scope():
            return node.layer.folded_weights()

    def layer_of(self, *operation_names: str) -> str | None:
        """The Keras layer that an operation of `call`'s graph came from, by its or its tensors' names."""
        match = next(filter(None, map(_SCOPE.search, operation_names)), None)
        if match is None:
            return None
        return self.graph.nodes[int(match[1])].sources[-1]


def _allow_any_name(graph: tf.Graph) -> None:
    name_scope = graph.name_scope
    graph.name_scope = lambda name: name_scope(name and scope_name(name))
