"""A quantized language model's next logits, from a key-value cache."""

from collections.abc import Callable, Mapping

import keras
import tensorflow as tf

from tfquant.caching import Cached, with_cache, with_shared_tables
from tfquant.caching.cache import IDS, MASK
from tfquant.graph.graph_def import pruned
from tfquant.tracing.recording import inlined_functions


class Stepper:
    """Raises `Uncacheable` if the model can have no cache. `others` are its inputs that are not `sequences`.

    What does not depend on the tokens, such as the rounded weights and an encoder's output, is computed once.
    """

    def __init__(self, model: keras.Model, sequences: list[str], others: Mapping[str, tf.Tensor]) -> None:
        cached, given = _traced(model, [*sequences, *others])
        given |= {tensor: others[name] for tensor, name in cached.inputs.items() if name in others}
        tensors = {name: tensor for tensor, name in cached.inputs.items()}
        changing = [tensors[name] for name in (IDS, MASK, *cached.states)]
        whole = tf.compat.v1.wrap_function(lambda: tf.import_graph_def(cached.graph_def, name=""), [])
        steady = _steady_tensors(whole.graph, changing)
        self._steady: list[tf.Tensor] = whole.prune(list(given), steady)(*given.values())
        self._step: Callable[..., list[tf.Tensor]] = whole.prune([*changing, *steady], list(cached.outputs))
        self._shapes = [whole.graph.get_tensor_by_name(past).shape for past in changing[2:]]

    def empty_cache(self, rows: int, length: int) -> list[tf.Tensor]:
        """It has its full length from the start, since a sampler's loop keeps each shape."""
        return [tf.zeros((rows, heads, length, size)) for _, heads, _, size in self._shapes]

    def __call__(self, tokens: tf.Tensor, cache: list[tf.Tensor], start: tf.Tensor, stop: tf.Tensor) -> tuple:
        """Reads the tokens from `start` to `stop`. Returns the last one's logits, and the cache with them in it."""
        ids = tf.cast(tokens[:, :stop], tf.int64)
        pasts = (kept[:, :, :start] for kept in cache)
        logits, *presents = self._step(ids[:, start:], tf.ones_like(ids), *pasts, *self._steady)
        room = [[0, 0], [0, 0], [0, tf.shape(cache[0])[2] - stop], [0, 0]]
        pairs = zip(presents, cache, strict=True)
        return logits[:, -1], [tf.ensure_shape(tf.pad(present, room), kept.shape) for present, kept in pairs]


def _traced(model: keras.Model, names: list[str]) -> tuple[Cached, dict[str, tf.Tensor]]:
    """The graph with a cache, and the values of its weights by tensor."""
    values = [(variable, tf.convert_to_tensor(variable.value)) for variable in model.variables]

    def call(inputs: list[tf.Tensor]) -> tf.Tensor:
        with inlined_functions(), keras.StatelessScope(values):
            return model(dict(zip(names, inputs, strict=True)), training=False)

    specs = [tf.TensorSpec(model.input[name].shape, model.input[name].dtype) for name in names]
    traced = tf.function(call, autograph=False).get_concrete_function(specs)
    inputs, output = dict(zip((x.name for x in traced.inputs), names, strict=False)), traced.outputs[0].name
    graph_def = with_shared_tables(pruned(traced.graph.as_graph_def(), [*inputs, output]), inputs, [output])
    cached = with_cache(graph_def, inputs, {output: "logits"})
    present = {node.name for node in cached.graph_def.node}
    return cached, {x.name: value for value, x in traced.graph.captures if x.op.name in present}


def _steady_tensors(graph: tf.Graph, changing: list[str]) -> list[str]:
    """Those that a step reads, and that depend on an input but on none of the `changing` ones."""
    moving, fed, found = {graph.get_tensor_by_name(name).op for name in changing}, set(), dict[str, None]()
    for op in graph.get_operations():
        if any(x.op in moving for x in op.inputs):
            moving.add(op)
            found |= dict.fromkeys(x.name for x in op.inputs if x.op in fed)
        elif op not in moving and (op.type == "Placeholder" or any(x.op in fed for x in op.inputs)):
            fed.add(op)
    return list(found)
