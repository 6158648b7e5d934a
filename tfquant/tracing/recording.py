"""Running one layer in a TensorFlow graph, and noting each call that it makes to the layers inside it.

Open dimensions, weights and masks are all ordinary tensors there, which they are not in a symbolic Keras call.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfquant import _internals
from tfquant.graph.graph import Tensor, substitute, tensors_in
from tfquant.layers.masks import PutMask, TakeMask
from tfquant.registry import computes_as, registered_class
from tfquant.sharing import shared

Masks = Mapping[Tensor, tf.TensorSpec]
"""The tensors that carry a Keras mask when the model runs, and what that mask looks like."""


class Opaque(Exception):
    """Says why a layer cannot be opened."""


class Call(NamedTuple):
    """The tensors are TensorFlow's in a recording, and symbolic Keras tensors in an opened layer."""

    operation: keras.Operation
    args: tuple
    kwargs: dict[str, Any]
    outputs: list[Any]


@dataclass
class Recording:
    """What one call of a block did in a TensorFlow graph."""

    graph: tf.Graph
    inputs: list[tf.Tensor]
    variables: dict[tf.Operation, keras.Variable]
    """By the placeholder that each one reads as."""
    outputs: list[tf.Tensor] = field(default_factory=list)
    calls: dict[tf.Operation, Call] = field(default_factory=dict)
    """By the operations that stand for their outputs."""
    losses: list[tf.Tensor] = field(default_factory=list)
    """Those that the layer adds itself."""
    nesting: Any = None
    """The outputs' structure."""

    def add(self, layer: keras.Layer, args: tuple, kwargs: dict[str, Any], results: Any) -> Any:
        """Notes a call. Returns its results as new tensors, which carry no masks."""
        outputs = _map_tensors(tf.identity, results)
        call = Call(layer, args, kwargs, graph_tensors(outputs))
        self.calls.update({y.op: call for y in call.outputs})
        return outputs

    def take_mask(self, x: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
        """`x`, with a mask that comes out of a call."""
        y, visible = self.add(TakeMask(mask.shape.rank), (x,), {}, (x, tf.cast(mask, tf.bool)))
        _internals.set_mask(y, visible)
        return y

    def put_mask(self, x: tf.Tensor) -> tf.Tensor:
        mask = _internals.get_mask(x)
        return x if mask is None else self.add(PutMask(), (x, mask), {}, x)


def record(layer: keras.Layer, args: tuple, kwargs: dict[str, Any], masks: Masks) -> Recording:
    """The recording's inputs stand for the distinct tensors of the call, in their order."""
    variables, own = layer.weights, set(map(id, _internals.own_variables(layer)))
    with _internals.scratch_graph().as_default() as graph, inlined_functions():
        given = _placeholders(tensors_in([args, kwargs]), masks)
        values = [(variable, tf.compat.v1.placeholder(variable.dtype, variable.shape)) for variable in variables]
        recording = Recording(graph, list(given.values()), {x.op: variable for variable, x in values})
        given |= {x: recording.take_mask(y, _internals.get_mask(y)) for x, y in given.items() if x in masks}
        with keras.StatelessScope(values, collect_losses=True) as scope, _noting_calls(layer, recording, scope.losses):
            results = layer(*substitute(args, given), **substitute(kwargs, given))
        recording.outputs = [recording.put_mask(y) for y in graph_tensors(results)]
    recording.losses, recording.nesting = list(scope.losses), nesting_of(results)
    if any(scope.get_current_value(variable) is not x for variable, x in values if id(variable) in own):
        raise Opaque("it updates its weights")
    return recording


def output_masks(layer: keras.Layer, args: tuple, kwargs: dict[str, Any], masks: Masks) -> list[tf.TensorSpec | None]:
    """The mask of each output. Symbolic tensors lack those that a layer sets in its `call`."""
    with _internals.scratch_graph().as_default(), keras.StatelessScope():
        given = _placeholders(tensors_in([args, kwargs]), masks)
        results = layer(*substitute(args, given), **substitute(kwargs, given))
    found = map(_internals.get_mask, graph_tensors(results))
    return [None if mask is None else tf.TensorSpec(mask.shape, mask.dtype) for mask in found]


@shared
def inlined_functions() -> Iterator[None]:
    """Keras wraps some operations in XLA functions, which would hide them in a traced graph."""
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)


def nesting_of(results: Any) -> Any:
    """The same structure, with zeros."""
    return keras.tree.map_structure(lambda _: 0, results)


def graph_tensors(structure: Any) -> list[tf.Tensor]:
    """The TensorFlow tensors in a nested structure, flat."""
    return [x for x in keras.tree.flatten(structure) if tf.is_tensor(x)]


def _placeholders(tensors: list[Tensor], masks: Masks) -> dict[Tensor, tf.Tensor]:
    given = {x: tf.compat.v1.placeholder(x.dtype, x.shape) for x in dict.fromkeys(tensors)}
    for x in given.keys() & masks.keys():
        _internals.set_mask(given[x], tf.compat.v1.placeholder(masks[x].dtype, masks[x].shape))
    return given


@contextlib.contextmanager
def _noting_calls(block: keras.Layer, recording: Recording, losses: list[tf.Tensor]) -> Iterator[None]:
    """Notes the outermost calls of the layers in `block`. Keras has filled in `training` and the masks by then."""
    depth = 0

    def noted(layer: keras.Layer, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal depth
        if depth:
            return call(*args, **kwargs)
        # A constant or a weight becomes a tensor of the graph.
        args, kwargs = _map_tensors(lambda x: x if tf.is_symbolic_tensor(x) else tf.identity(x), (args, kwargs))
        known = [_internals.get_mask(x) for x in graph_tensors([args, kwargs])]
        given = _map_tensors(recording.put_mask, (args, kwargs)) if _sees_masks(layer) else (args, kwargs)
        depth, count = 1, len(losses)
        results = call(*args, **kwargs)
        depth, losses[count:] = 0, []
        outputs = recording.add(layer, given[0], given[1], results)

        def with_mask(result: Any, y: Any) -> Any:
            if not tf.is_tensor(result) or (mask := _internals.get_mask(result)) is None:
                return y
            if not any(mask is each for each in known):
                return recording.take_mask(y, mask)
            _internals.set_mask(y, mask)
            return y

        return keras.tree.map_structure(with_mask, results, outputs)

    inner = _internals.all_layers(block)[1:]
    for layer in inner:
        vars(layer)["call"] = functools.wraps(layer.call)(functools.partial(noted, layer, layer.call))
    try:
        yield
    finally:
        for layer in inner:
            del vars(layer)["call"]


def _sees_masks(layer: keras.Layer) -> bool:
    """Whether the layer may look for masks on its inputs. Keras's simple layers get them as arguments."""
    return bool(_internals.sublayers(layer)) or not computes_as(layer, registered_class(layer) or keras.Layer)


def _map_tensors(function: Callable[[tf.Tensor], tf.Tensor], structure: Any) -> Any:
    return keras.tree.map_structure(lambda x: function(x) if tf.is_tensor(x) else x, structure)
