"""A causal model that reads whole sequences, as one that reads new tokens and a key-value cache."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from tfquant.caching.attention import KEY, QUERY, Attention, Operand, find_attention, token_ops
from tfquant.caching.sizes import LENGTH, Sizes, as_shape, sequences_first
from tfquant.caching.tables import BROADCASTING, Tables
from tfquant.errors import TfquantError
from tfquant.graph.graph_def import GraphDef, Rewiring, repeated

IDS, MASK = "input_ids", "attention_mask"
_RUNNING_TOTALS = ("Cumsum", "Cumprod", "CumulativeLogsumexp")


class Uncacheable(TfquantError):
    """The model computes something that a key-value cache cannot hold. `place` names the operation, if one does."""

    def __init__(self, reason: str, place: str = "") -> None:
        super().__init__(reason)
        self.place = place


class Cached(NamedTuple):
    """The graph, and the names of its inputs and outputs by tensor."""

    graph_def: GraphDef
    inputs: dict[str, str]
    outputs: dict[str, str]
    states: dict[str, str]
    """For each past, by name, its present."""
    ids: str
    mask: str | None
    """The model's own names for the two inputs that were replaced."""


Step = Callable[[list[tf.Tensor]], list[tf.Tensor]]
"""Rewires one attention to read its past keys and values. Returns the present ones."""
Fuser = Callable[["Decoder"], list[Step] | None]
"""Gives a step for each attention that uses an operator of the runtime's own, or None if it cannot."""


class Decoder:
    """A graph while it gets its cache. `inputs` are the model's names, by tensor."""

    def __init__(self, graph_def: GraphDef, inputs: dict[str, str], outputs: Sequence[str]) -> None:
        self.rewiring = Rewiring(graph_def)
        graph = self.rewiring.graph
        names, self.sizes = _find_sequences(graph_def, graph, inputs, outputs)
        self.sequences: list[tf.Tensor] = list(map(graph.get_tensor_by_name, names))
        """The model's ids, and its mask if it has one."""
        self.tokens = token_ops(self.rewiring.ops, self.sequences[0])
        self.places = {op: index for index, op in enumerate(self.rewiring.ops)}
        self.attentions = find_attention(self.rewiring.ops, self.tokens, self.sizes)
        self.masks: dict[str, tf.Tensor] = {}
        """By name, each table that has a value for each query and key, as the new tokens read it."""
        self._others = {graph.get_tensor_by_name(name).op for name in inputs if name not in names}
        for op in self.rewiring.ops:
            if any(x.op in self._others for x in op.inputs):
                self._others.add(op)

        with graph.as_default():
            self.ids, self.mask = (tf.compat.v1.placeholder(tf.int64, (None, None), name) for name in (IDS, MASK))
            is_real = tf.cast(self.mask, tf.int32)
            self.last_positions = tf.reduce_sum(is_real, 1) - 1
            self.batch, new, self.total = tf.shape(self.ids)[0], tf.shape(self.ids)[1], tf.shape(self.mask)[1]
            self.lengths = {QUERY: new, KEY: self.total}
            counted = tf.cumsum(is_real, 1)
            # Padding is put after its row's last token, where the model's own causal mask hides it.
            keys = is_real * (counted - 1) + (1 - is_real) * counted[:, -1:]
            queries = tf.maximum(counted[:, self.total - new :] - 1, 0)
            self.tables = Tables(self.sizes, self.sequences, self.total, {QUERY: queries, KEY: keys})
            for old, given in zip(self.sequences, (self.ids, self.mask[:, self.total - new :]), strict=False):
                self.rewiring.replace(old, tf.cast(given, old.dtype))

    def tables_of(self, op: tf.Operation) -> list[tf.Tensor]:
        """The operation's inputs that depend on the positions, and on no token and no encoder."""
        unrelated = (x for x in op.inputs if x.op not in self.tokens and x.op not in self._others)
        return [x for x in unrelated if self.sizes.length_axes(x)]

    def heads_of(self, operand: Operand) -> tuple[int, int]:
        """Their number, and the size of each."""
        axes = self.sizes.of(operand.heads) or []
        *heads, size = (axes[axis].factor for axis in operand.order if not axes[axis].is_open)
        return heads[0] if heads else 1, size

    def check(self) -> None:
        """Raises unless attention is all that lets one token see another."""
        inside = {op for attention in self.attentions for op in attention.scores}
        for op in filter(self.tokens.__contains__, self.rewiring.ops):
            given = [x for x in op.inputs if x.op in self.tokens and self.sizes.length_axes(x)]
            kept = {len(self.sizes.length_axes(y)) for y in op.outputs}
            is_mixed = bool(given) and kept != {1} and op not in inside
            if op.type in _RUNNING_TOTALS and given:
                axis = int(tf.get_static_value(op.inputs[1])) % len(self.sizes.axes(given[0].name))
                is_mixed |= axis in self.sizes.length_axes(given[0])
            if is_mixed or (given and self.tables_of(op) and op.type not in BROADCASTING):
                raise Uncacheable(f"its {op.type} mixes positions other than by attention", op.name)
        if not self.attentions:
            raise Uncacheable("it has no self-attention")

    def read_tables(self) -> None:
        """Has each table that meets the tokens read at their positions."""
        scores = {op: roles for attention in self.attentions for op, roles in attention.scores.items()}
        for op in self.rewiring.ops:
            if op not in self.tokens:
                continue
            layout, roles = self.sizes.of(op.outputs[0]) or [], scores.get(op, [QUERY])
            if op in scores and op.type in ("Reshape", "BroadcastTo"):
                shape = as_shape(layout, self.batch, map(self.lengths.__getitem__, roles))
                self.rewiring.feed(op, 1, tf.cast(shape, op.inputs[1].dtype))
            for table in self.tables_of(op) if op.type in BROADCASTING else ():
                if layout.count(LENGTH) != len(roles) or not layout[0].batch or not self.sizes.of(table):
                    raise Uncacheable("it meets positions in a layout that does not start with the batch", op.name)
                remaining = iter(roles)
                by_axis = tuple(next(remaining) if size == LENGTH else None for size in layout)
                rows = self.tables.read(table, layout, by_axis)
                if op in scores and len(self.sizes.length_axes(table)) == 2:
                    self.masks[table.name] = rows
                for place in (place for place, x in enumerate(op.inputs) if x is table):
                    self.rewiring.feed(op, place, rows)

    def join(self, operand: Operand, past: tf.Tensor) -> tf.Tensor:
        """Has the product read the past and the new keys or values. Returns them together."""
        has_heads = len(operand.order) == 4
        new = tf.cast(tf.transpose(operand.heads, operand.order), past.dtype)
        present = tf.concat([past, new if has_heads else new[:, None]], 2)
        y = tf.transpose(present if has_heads else tf.squeeze(present, 1), tf.math.invert_permutation(operand.order))
        y = tf.cast(y, operand.heads.dtype)
        for move in operand.moves:
            arguments = list(move.inputs)[1:]
            if move.type in ("Reshape", "BroadcastTo"):
                shape = as_shape(self.sizes.of(move.outputs[0]) or [], self.batch, itertools.repeat(self.total))
                arguments = [tf.cast(shape, arguments[0].dtype)]
            (y,) = repeated(move, [y, *arguments])
        self.rewiring.feed(operand.product, operand.place, y)
        return present


def with_cache(
    graph_def: GraphDef, inputs: dict[str, str], outputs: dict[str, str], fuse: Fuser | None = None
) -> Cached:
    """`inputs` and `outputs` are the model's names, by tensor. Its tables must be shared already."""
    decoder = Decoder(graph_def, inputs, list(outputs))
    decoder.check()
    replaced = [x.name for x in decoder.sequences]
    new_inputs = {decoder.ids.name: IDS, decoder.mask.name: MASK}
    new_inputs |= {tensor: name for tensor, name in inputs.items() if tensor not in replaced}
    new_outputs = dict(outputs) if len(outputs) > 1 else dict.fromkeys(outputs, "logits")
    states = {}
    with decoder.rewiring.graph.as_default():
        decoder.read_tables()
        steps = fuse(decoder) if fuse else None
        for index, attention in enumerate(decoder.attentions):
            pasts = [_past_for(decoder, operand) for operand in (attention.key, attention.value)]
            presents = steps[index](pasts) if steps else _joined(decoder, attention, pasts)
            for kind, past, present in zip(("key", "value"), pasts, presents, strict=True):
                output = tf.identity(tf.ensure_shape(present, past.shape))
                new_inputs[past.name] = f"past_key_values.{index}.{kind}"
                new_outputs[output.name] = states[new_inputs[past.name]] = f"present.{index}.{kind}"
    ids, mask = [*map(inputs.__getitem__, replaced), None][:2]
    return Cached(
        decoder.rewiring.finished([*new_inputs, *new_outputs]), new_inputs, new_outputs, states, str(ids), mask
    )


def _past_for(decoder: Decoder, operand: Operand) -> tf.Tensor:
    heads, size = decoder.heads_of(operand)
    return tf.compat.v1.placeholder(tf.float32, (None, heads, None, size), "past")


def _joined(decoder: Decoder, attention: Attention, pasts: list[tf.Tensor]) -> list[tf.Tensor]:
    with tf.name_scope(f"{attention.key.product.name}/"):
        return list(map(decoder.join, (attention.key, attention.value), pasts))


def _find_sequences(
    graph_def: GraphDef, graph: tf.Graph, inputs: dict[str, str], outputs: Sequence[str]
) -> tuple[list[str], Sizes]:
    """The ids whose length the outputs have, and their mask."""
    tensors = {name: graph.get_tensor_by_name(name) for name in inputs}
    is_open = {name: x.shape.as_list() == [None, None] for name, x in tensors.items()}
    masks = [name for name in inputs if is_open[name] and "mask" in inputs[name].lower()]
    candidates = list(filter(is_open.get, sequences_first(graph, inputs)))
    if not candidates:
        raise Uncacheable("no input takes tokens of any length and batch size. Build it with keras.Input((None,))")

    def likeness(first: str, second: str) -> int:
        """The words that their names share, such as "decoder"."""
        return len(set(inputs[first].split("_")) & set(inputs[second].split("_")))

    rivals = [name for name in inputs if name not in masks]
    for ids in candidates:
        own = [mask for mask in masks if likeness(mask, ids) == max(likeness(mask, rival) for rival in rivals)]
        sizes = Sizes(graph_def, list(inputs), [ids, *own[:1]])
        if all(sizes.axes(name)[1:2] == [LENGTH] for name in outputs):
            return [ids, *own[:1]], sizes
    raise Uncacheable("not every output has a row for each token. Make a model that returns only the logits")
