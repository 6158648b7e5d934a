"""Bias correction: cancelling the drift of each layer's mean output, from all the rounding before it."""

from collections import Counter
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfquant import _internals
from tfquant.diagnosis.errors import Judge
from tfquant.graph import Graph, Node
from tfquant.graph.rerunning import Rerunner, round_activation
from tfquant.layers import QuantizeWrapper
from tfquant.ptq.editing import has_offset, shift_outputs
from tfquant.ptq.preview import Preview, means_of
from tfquant.ptq.threads import one_blas_thread
from tfquant.registry import config_for


@np.errstate(invalid="ignore", over="ignore")
@one_blas_thread()
def correct_biases(graph: Graph, preview: Preview) -> list[tf.Tensor]:
    """Shifts each bias so that the layer's mean output is the float model's, unless that moves the outputs away.

    Rounding errors do not average out where activations repeat, as over an image's background. But where a few
    clipped values make the mean, the shift moves all others off, and each later layer makes that worse. Returns the
    outputs for the preview's first part, as they are afterwards.
    """
    calls = Counter(node.layer for node in graph.nodes)
    rerun = Rerunner(round_activation)
    # A shift would take the smallest probabilities below zero.
    probabilities = {node.inputs[0] for node in graph.nodes if getattr(node.layer, "probabilities", ())}
    shifts: dict[QuantizeWrapper, np.ndarray] = {}

    def run_shifted(node: Node, args: tuple, kwargs: dict[str, Any]) -> Any:
        y = rerun(node, args, kwargs)
        if calls[node.layer] > 1 or node.outputs[0] not in preview.channels or not _is_correctable(node.layer):
            return y
        if node.outputs[0] in probabilities:
            return y
        wanted = preview.channels[node.outputs[0]].means * np.array(graph.gains.get(node.name, 1), np.float32)
        errors = wanted - means_of(y)
        drift = errors.mean(0)
        # As much of the drift as chance alone would give is left in place (James and Stein).
        chance = errors.var(0).sum() / max(len(errors) - 1, 1)
        if len(errors) < 2 or not chance < np.square(drift).sum() < np.inf:
            return y
        shift = drift * (1 - chance / np.square(drift).sum())
        shifts[node.layer] = _in_whole_steps(shift, node.layer, kwargs.get("input_scale"))
        shifted = y + tf.cast(shifts[node.layer], y.dtype)
        _internals.set_mask(shifted, _internals.get_mask(y))
        return shifted

    shifted_outputs = graph.run(preview.parts[0], run_shifted)
    if not shifts:
        return shifted_outputs
    outputs = graph.run(preview.parts[0], rerun)
    judge, count = Judge(graph, preview.outputs[0]), len(preview.parts[0][0])
    harm = judge.noise_by_sample(shifted_outputs, count) - judge.noise_by_sample(outputs, count)
    # A few samples make most of a classifier's noise, so harm within two standard errors is taken for chance.
    if not harm.mean() <= 2 * harm.std() / np.sqrt(len(harm)):
        return outputs
    for wrapper, shift in shifts.items():
        shift_outputs(wrapper, shift)
    graph.shifts = {node.name: shifts[node.layer] for node in graph.nodes if node.layer in shifts}
    return shifted_outputs


def _in_whole_steps(shift: np.ndarray, wrapper: QuantizeWrapper, input_scale: tf.Tensor | None) -> np.ndarray:
    """As much of it as an integer bias will hold, so that the outputs of this run are those of the shifted model."""
    if input_scale is None or not (wrapper.bias_quantizer and wrapper.scales_bias):
        return shift
    step = np.asarray(input_scale) * np.ravel(wrapper.weight_quantizers[0].grid().scale)
    return np.rint(shift / step) * step


def _is_correctable(layer: keras.Layer) -> bool:
    if not isinstance(layer, QuantizeWrapper) or not config_for(layer.layer).linear or not has_offset(layer):
        return False
    # A bias with a range of its own has too few bits for so small a shift.
    is_fine = not (layer.bias_quantizer and layer.bias_quantizer.has_range)
    return is_fine and getattr(layer.layer, "data_format", None) != "channels_first"
