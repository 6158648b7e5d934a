"""Recurrent layers as a file holds them: without a loop."""

from collections.abc import Callable

import keras
import tensorflow as tf

from tfquant import _internals
from tfquant.errors import TfquantError
from tfquant.graph import Graph, Node, quantizers_in
from tfquant.graph.target import Target
from tfquant.layers import QuantizedCell, QuantizeWrapper
from tfquant.layers.loops import is_plain, loop_options, loops_in, with_loops
from tfquant.tracing import Copier

States = list[tf.Tensor]


class Loopless(keras.layers.RNN):
    """Stands for `loop` when it is traced. Called eagerly, as in a file's check, it is still Keras's own loop."""

    def __init__(self, loop: keras.layers.RNN) -> None:
        super().__init__(loop.cell, name=loop.name, **loop_options(loop))
        self.build((None, None, None))

    def call(
        self, sequences: tf.Tensor, initial_state: States | None = None, mask: tf.Tensor | None = None, **_: object
    ) -> tf.Tensor | tuple[tf.Tensor, ...]:
        if tf.executing_eagerly():
            return super().call(sequences, initial_state, mask)
        states = self.get_initial_state(keras.ops.shape(sequences)[0])
        if initial_state is not None:
            states = keras.tree.pack_sequence_as(states, keras.tree.flatten(initial_state))
        mask = keras.tree.flatten(mask)[0]
        output, states = self.run(sequences, states, None if mask is None else tf.cast(mask, tf.bool))
        return (output, *states) if self.return_state else output

    def run(self, x: tf.Tensor, states: States, mask: tf.Tensor | None) -> tuple[tf.Tensor, States]:
        raise NotImplementedError


class Unrolled(Loopless):
    """One call of the cell for each step. Keras's own unrolling calls a stack of cells once more than that."""

    def run(self, x: tf.Tensor, states: States, mask: tf.Tensor | None) -> tuple[tf.Tensor, States]:
        steps, outputs = list(enumerate(tf.unstack(x, axis=1))), list[tf.Tensor]()
        for time, step in steps[::-1] if self.go_backwards else steps:
            y, after = self.cell(step, states)
            if mask is not None:
                live = mask[:, time, None]
                y = tf.where(live, y, outputs[-1] if outputs and not self.zero_output_for_mask else 0.0)
                pairs = zip(*map(keras.tree.flatten, (after, states)), strict=True)
                after = [tf.where(live, new, old) for new, old in pairs]
            states = keras.tree.pack_sequence_as(states, keras.tree.flatten(after))
            outputs.append(y)
        return tf.stack(outputs, 1) if self.return_sequences else outputs[-1], states


def replace_loops(graph: Graph, choose: Callable[[keras.layers.RNN, Node], type[Loopless] | None]) -> None:
    """`choose` says what stands for a recurrent layer. None keeps its loop."""

    def replace(loop: keras.layers.RNN) -> keras.Layer:
        cls = choose(loop, node) if is_plain(loop) else None
        return cls(loop) if cls else loop

    for node in graph.nodes:
        if loops_in(node.layer):
            node.layer = with_loops(node.layer, replace)


def unroll_loops(graph: Graph, target: Target) -> None:
    """Unrolls the loops that round inside, and all of them for a target that has no loops."""

    def choose(loop: keras.layers.RNN, node: Node) -> type[Loopless] | None:
        if not (target.cell_format or quantizers_in(loop)):
            return None
        if node.inputs[0].shape[1] is None:
            raise TfquantError(
                f"{node.name} has to be unrolled for this file, and the length of its sequences is open. Give the "
                "input a fixed length, or set stateful=True and run the file step by step."
            )
        return Unrolled

    for node in graph.nodes if target.cell_format else ():
        is_integer = any(
            isinstance(each, QuantizedCell) and each.precision for each in _internals.all_layers(node.layer)
        )
        if node.config.family == "recurrent" and isinstance(node.layer, QuantizeWrapper) and not is_integer:
            raise TfquantError(
                f"{node.name} computes its gates and state in float, and {target.name} needs them on integers. "
                f"Quantize the float model with the recipe {target.name!r}, which covers SimpleRNN, LSTM and GRU."
            )
    replace_loops(graph, choose)


def unroll_all(graph: Graph) -> None:
    """For a file that can hold no loop: unrolls every one whose length is fixed."""

    def has_fixed_length(node: Node) -> bool:
        return bool(node.inputs) and None not in node.inputs[0].shape[1:2]

    replace_loops(graph, lambda loop, node: Unrolled if has_fixed_length(node) else None)
    for node in filter(has_fixed_length, graph.nodes):
        if _rolled_loops(node.layer):  # It is of an unknown class, or inside a block. So Keras has to do it.
            node.layer = Copier()(node.layer)
            for loop in _rolled_loops(node.layer):
                _check_keras_can_unroll(graph, loop)
                loop.unroll = True


def has_loop(graph: Graph) -> bool:
    """Whether a file would hold a loop."""
    return any(_rolled_loops(node.layer) for node in graph.nodes)


def _rolled_loops(layer: keras.Layer) -> list[keras.layers.RNN]:
    loops = (each for each in _internals.all_layers(layer) if isinstance(each, keras.layers.RNN))
    return [loop for loop in loops if not (loop.unroll or isinstance(loop, Loopless))]


def _check_keras_can_unroll(graph: Graph, loop: keras.layers.RNN) -> None:
    layers = (layer for node in graph.nodes for layer in _internals.all_layers(node.layer))
    is_masked = any(isinstance(layer, keras.layers.Masking) or getattr(layer, "mask_zero", False) for layer in layers)
    if is_masked and loop.go_backwards and loop.zero_output_for_mask and loop.return_sequences:
        raise TfquantError(
            f"{loop.name} reads a masked sequence backwards, and Keras zeroes the wrong steps when it unrolls "
            "that. Export to .onnx, or drop the mask."
        )
