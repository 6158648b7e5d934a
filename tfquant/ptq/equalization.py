"""Cross-layer equalization: scale a layer's output channels, and undo that in the next layer's weights."""

import itertools
from collections import Counter
from collections.abc import Mapping

import keras
import numpy as np

from tfquant.formats import Integer
from tfquant.graph import Graph, Node, Tensor
from tfquant.graph.rewriting import tied_layers
from tfquant.layers import Quantizer, QuantizeWrapper
from tfquant.layers.grid import Values
from tfquant.ptq.editing import scale_outputs
from tfquant.ptq.moments import as_kernel, as_matrices, is_matrix_product
from tfquant.ptq.preview import Channels
from tfquant.recipe import Precision
from tfquant.registry import activation_of, computes_as, config_for

# The powers of a channel's sizes that are tried as its gain, from none to all.
_EXPONENTS = (0.0, 0.25, 0.5, 0.75, 1.0)
# A channel that is nearly dead on the sample may be alive on other data.
_LARGEST_GAIN = 32
# The estimate of the noise is rough, so a small promise is not worth changing the weights for.
_WORTHWHILE = 0.9
# The preview may not have seen a channel's largest value.
_RELU6_HEADROOM = 1.5

_KEEP_CHANNELS = [
    getattr(keras.layers, f"{name}{rank}D")
    for name in ("MaxPooling", "AveragePooling", "GlobalAveragePooling", "GlobalMaxPooling", "ZeroPadding")
    for rank in (1, 2, 3)
] + [keras.layers.Dropout, keras.layers.Identity]


class Consumer:
    """A product whose input channels are to be multiplied by a gain, and its weights divided by it."""

    def __init__(self, wrapper: QuantizeWrapper, channels: int) -> None:
        self.wrapper = wrapper
        matrices = as_matrices(wrapper.layer, np.asarray(wrapper.folded_kernels()[0]))
        # As (groups, channels of a group, kernel positions, outputs).
        weights = matrices.reshape(len(matrices), channels // len(matrices), -1, matrices.shape[-1])
        self._shape, self._tops = (
            weights.shape,
            np.abs(weights[:, :, 0]) if weights.shape[2] == 1 else np.abs(weights).max(2),
        )
        self.influence = np.einsum("gcpo,gcpo->gc", weights, weights).ravel()
        self.peaks = self._tops.max(-1).ravel()

    def passed_on(self, gain: np.ndarray) -> float:
        """The output's noise for one unit of noise in each input channel."""
        return float((self.influence / gain**2).sum())

    def weight_noise(self, gain: np.ndarray, energy: np.ndarray) -> float:
        """The output's noise from rounding the weights, in squared steps."""
        precision = self.wrapper.weight_precision
        tops = (self._tops / gain.reshape(*self._shape[:2], 1).astype(np.float32)).max(1)
        tops = np.full_like(tops, tops.max()) if _is_per_tensor(precision) else tops
        steps = (step_of(precision, tops) ** 2).sum(-1)
        return float(self._shape[2] * steps @ (energy * gain**2).reshape(len(steps), -1).sum(-1))

    def undo(self, gain: np.ndarray) -> None:
        layer = self.wrapper.layer
        scaled = as_matrices(layer, layer.kernel.numpy()).reshape(self._shape)
        scaled /= gain.reshape(*self._shape[:2], 1, 1).astype(np.float32)
        layer.kernel.assign(as_kernel(layer, scaled.reshape(len(scaled), -1, scaled.shape[-1])))


def equalize(graph: Graph, seen: Mapping[Tensor, Channels]) -> None:
    """Equalizes each pair of wrapped layers with only ReLUs and pools between, where that lowers the noise."""
    # Scaling random weights would only change how the model learns from scratch.
    followers, free = _followers(graph), {node for node in rescalable(graph) if not node.is_untrained}
    exposed = graph.exposed()
    for first in filter(free.__contains__, graph.nodes):
        between, second = [], followers.get(first)
        while second and _keeps_channels(second):
            between.append(second)
            second = followers.get(second)
        is_hidden = exposed.isdisjoint(node.outputs[0] for node in (first, *between))
        if second and second in free and is_hidden and first.outputs[0] in seen:
            _equalize_pair(graph, first, between, second, seen[first.outputs[0]])


def rescalable(graph: Graph) -> set[Node]:
    """The products whose weights may be scaled along their inputs or outputs."""
    calls, tied = Counter(node.layer for node in graph.nodes), tied_layers(graph)

    def is_free(wrapper: keras.Layer) -> bool:
        if not isinstance(wrapper, QuantizeWrapper) or calls[wrapper] > 1 or wrapper in tied:
            return False
        # A constraint would undo the scaling, and a regularizer would pull at it.
        variables = [*wrapper.layer.weights, *(wrapper.norm.weights if wrapper.norm else [])]
        plain = not any(variable.constraint for variable in variables) and not wrapper.layer.activity_regularizer
        last_axis = getattr(wrapper.layer, "data_format", "channels_last") == "channels_last"
        return plain and last_axis and is_matrix_product(wrapper.layer) and config_for(wrapper.layer).linear

    return {node for node in graph.nodes if is_free(node.layer)}


def _followers(graph: Graph) -> dict[Node, Node]:
    """Unlike `graph.followers`, this looks past the scale that a quantizer hands on."""
    readers = graph.consumers()
    return {node: only[0] for node in graph.nodes if len(only := readers[node.outputs[0]]) == 1 and only[0]}


def _keeps_channels(node: Node) -> bool:
    layer = node.layer
    if isinstance(layer, Quantizer):
        return len(layer.sources) == 1 and not (layer.precision and layer.precision.scaler)
    known = activation_of(layer) in ("relu", "relu6") or any(computes_as(layer, cls) for cls in _KEEP_CHANNELS)
    return known and not layer.activity_regularizer and getattr(layer, "data_format", "") != "channels_first"


def _equalize_pair(graph: Graph, first: Node, between: list[Node], second: Node, channels: Channels) -> None:
    activations = {
        node.layer.activation if isinstance(node.layer, Quantizer) else activation_of(node.layer) for node in between
    }
    rectified = bool(activations & {"relu", "relu6"})
    peak = np.maximum(channels.high, 0 if rectified else -channels.low)
    peak = np.minimum(peak, 6) if "relu6" in activations else peak
    if not peak.max() > 0 or not np.isfinite(channels.energy).all():
        return
    producer = as_matrices(first.layer.layer, first.layer.folded_kernels()[0].numpy())
    produced, consumer = np.abs(producer).max(1).ravel(), Consumer(second.layer, len(peak))
    energy = np.minimum(channels.energy, peak**2 / 4)
    rounders = [node.layer.precision for node in between if isinstance(node.layer, Quantizer)]

    def noise(gain: np.ndarray) -> float:
        """The second layer's output noise, taking each rounding error as uniform and independent."""
        passed_on = consumer.passed_on(gain)
        total = sum(step_of(precision, (peak * gain).max(), rectified) ** 2 for precision in rounders[:1]) * passed_on
        if _is_per_tensor(precision := first.layer.weight_precision):
            inputs = np.mean(channels.energy / np.maximum(np.square(producer).mean(1).ravel(), 1e-20))
            total += step_of(precision, (produced * gain).max()) ** 2 * np.minimum(inputs, 1e20) * passed_on
        return total + consumer.weight_noise(gain, energy)

    def candidate(for_activations: float, for_weights: float) -> np.ndarray:
        balance = np.sqrt(_relative(consumer.peaks) / _relative(produced))
        gain = _relative(peak) ** -for_activations * balance**for_weights
        gain = np.clip(gain * peak.max() / (peak * gain).max(), 1 / _LARGEST_GAIN, _LARGEST_GAIN)
        if "relu6" in activations:
            # ReLU6 only commutes with scaling where it does not clip.
            room = 6 / _RELU6_HEADROOM / np.maximum(peak, 6 / _LARGEST_GAIN)
            gain = np.where(room > 1, np.minimum(gain, room), 1)
        return gain.astype(float).round(2)

    gain = min(itertools.starmap(candidate, itertools.product(_EXPONENTS, repeat=2)), key=noise)
    if noise(gain) > _WORTHWHILE * noise(np.ones_like(gain)):
        return
    scale_outputs(first.layer, gain)
    consumer.undo(gain)
    graph.gains[first.name] = gain.tolist()


def _relative(values: np.ndarray) -> np.ndarray:
    return np.maximum(values / max(values.max(), 1e-30), 1 / _LARGEST_GAIN)


def _is_per_tensor(precision: Precision | None) -> bool:
    return precision is not None and precision.granularity == "tensor"


def step_of(precision: Precision | None, peak: Values, one_sided: bool = False) -> Values:
    """The step of an integer grid that reaches `peak`; zero for any other format."""
    if precision is None or not isinstance(precision.element, Integer):
        return 0.0 * peak
    return peak / 2 ** (precision.format.bits - (not (one_sided and precision.zero_point)))
