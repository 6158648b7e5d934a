"""A recurrent cell whose every operation has quantizers."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras import ops

from tfquant import _internals
from tfquant.layers.base import StoredLayer, serializable
from tfquant.layers.quantizer import Quantizer
from tfquant.recipe import SettingsLike
from tfquant.registry import computes_as, function_name

CELL_FAMILIES = ("matmul", "multiply", "sigmoid", "tanh")

Families = Mapping[str, Mapping[str, SettingsLike]]
Masks = list[tf.Tensor | None]


def operations_in(cell: keras.Layer) -> dict[str, str]:
    """The family of each operation in one step of a built-in cell, by the operation's name. Empty for other cells."""
    if computes_as(cell, keras.layers.LSTMCell):
        products, multiplies = "", "kept added output"
        gates, activations = "input_gate forget_gate output_gate", "candidate squashed"
    elif computes_as(cell, keras.layers.GRUCell):
        products, multiplies = "" if cell.reset_after else "candidate_product", "reset kept added"
        gates, activations = "update_gate reset_gate", "candidate"
    elif computes_as(cell, keras.layers.SimpleRNNCell):
        products, multiplies, gates, activations = "", "", "", "candidate"
    else:
        return {}
    groups = [
        (f"input_product recurrent_product {products}", "matmul"),
        (multiplies, "multiply"),
        (gates, function_name(getattr(cell, "recurrent_activation", None))),
        (activations, function_name(cell.activation)),
    ]
    return {name: family for names, family in groups for name in names.split() if family and family in CELL_FAMILIES}


@serializable
class QuantizedCell(StoredLayer, _internals.DropoutRNNCell):
    """One step of `cell`, with each operation's operands, and the gradient of its result, rounded.

    Args:
        cell: A `SimpleRNNCell`, `LSTMCell` or `GRUCell`. It keeps the weights, for a `QuantizeWrapper` to quantize.
        families: For each of `CELL_FAMILIES`, the settings for "input" and "gradient", as in a `Rule`.
    """

    def __init__(self, cell: keras.Layer, families: Families, **kwargs: Any) -> None:
        super().__init__(**{"dtype": cell.dtype_policy, **kwargs})
        self.cell = cell
        self.families = {family: dict(roles) for family, roles in families.items()}
        self.state_size, self.output_size = cell.state_size, cell.output_size
        self.quantizers: dict[str, Quantizer] = {}
        for operation, family in operations_in(cell).items():
            roles = families.get(family, {})
            for index in range(2 if family == "multiply" else 1) if roles.get("input") else ():
                self._add_quantizer(f"{operation}_{index}", roles["input"], None)
            if roles.get("gradient"):
                self._add_quantizer(f"{operation}_gradient", None, roles["gradient"])

    def _add_quantizer(self, key: str, precision: SettingsLike | None, gradient: SettingsLike | None) -> None:
        self.quantizers[key] = Quantizer(precision, gradient=gradient, name=f"{self.name}_{key}_quantizer")

    def build(self, input_shape: Sequence[int | None]) -> None:
        if not self.cell.built:
            self.cell.build(input_shape)
        for quantizer in self.quantizers.values():
            quantizer.build((None, None))

    def call(self, x: tf.Tensor, states: list[tf.Tensor], training: bool = False) -> tuple[tf.Tensor, list[tf.Tensor]]:
        states = keras.tree.flatten(states)
        masks = (self.get_dropout_mask(x), self.get_recurrent_dropout_mask(states[0])) if training else (None, None)
        input_masks, state_masks = map(keras.tree.flatten, masks)
        z = self._product("input_product", x, self.cell.kernel, input_masks)
        if self.cell.use_bias:
            z += self.cell.bias[0] if self.cell.bias.ndim == 2 else self.cell.bias
        if isinstance(self.cell, keras.layers.GRUCell):
            h = self._gru(z, states[0], state_masks)
            return h, [h]
        z += self._product("recurrent_product", states[0], self.cell.recurrent_kernel, state_masks)
        if isinstance(self.cell, keras.layers.LSTMCell):
            h, c = self._lstm(z, states[1])
            return h, [h, c]
        h = self._operate("candidate", self.cell.activation, z)
        return h, [h]

    def _lstm(self, z: tf.Tensor, c: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        i, f, g, o = ops.split(z, 4, axis=-1)
        i, f, o = self._gate("input_gate", i), self._gate("forget_gate", f), self._gate("output_gate", o)
        g = self._operate("candidate", self.cell.activation, g)
        c = self._multiply("kept", f, c) + self._multiply("added", i, g)
        return self._multiply("output", o, self._operate("squashed", self.cell.activation, c)), c

    def _gru(self, z: tf.Tensor, h: tf.Tensor, masks: Masks) -> tf.Tensor:
        cell, gates = self.cell, 2 * self.cell.units
        if cell.reset_after:
            inner = self._product("recurrent_product", h, cell.recurrent_kernel, masks)
            inner = inner + cell.bias[1] if cell.use_bias else inner
        else:
            inner = self._product("recurrent_product", h, cell.recurrent_kernel[:, :gates], masks[:2])
        update, reset = ops.split(z[:, :gates] + inner[:, :gates], 2, axis=-1)
        update, reset = self._gate("update_gate", update), self._gate("reset_gate", reset)
        if cell.reset_after:
            recalled = self._multiply("reset", reset, inner[:, gates:])
        else:
            recalled = self._multiply("reset", reset, h)
            recalled = self._product("candidate_product", recalled, cell.recurrent_kernel[:, gates:], masks[-1:])
        candidate = self._operate("candidate", cell.activation, z[:, gates:] + recalled)
        return self._multiply("kept", update, h) + self._multiply("added", 1 - update, candidate)

    def _product(self, name: str, x: tf.Tensor, kernel: tf.Tensor, masks: Masks) -> tf.Tensor:
        """`x @ kernel`. There is one dropout mask, which may be None, or one for each gate's columns."""
        products = [
            self._operate(name, functools.partial(ops.matmul, x2=columns), x if mask is None else x * mask)
            for mask, columns in zip(masks, ops.split(kernel, len(masks), axis=-1), strict=True)
        ]
        return ops.concatenate(products, axis=-1)

    def _gate(self, name: str, x: tf.Tensor) -> tf.Tensor:
        return self._operate(name, self.cell.recurrent_activation, x)

    def _multiply(self, name: str, left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
        return self._operate(name, ops.multiply, left, right)

    def _operate(self, name: str, function: Callable[..., tf.Tensor], *operands: tf.Tensor) -> tf.Tensor:
        def rounded(key: str, x: tf.Tensor) -> tf.Tensor:
            return self.quantizers[key](x) if key in self.quantizers else x

        return rounded(f"{name}_gradient", function(*(rounded(f"{name}_{i}", x) for i, x in enumerate(operands))))

    # `RNN` calls these to draw the masks once for all steps.
    def get_dropout_mask(self, x: tf.Tensor) -> tf.Tensor | Masks | None:
        return self.cell.get_dropout_mask(x)

    def get_recurrent_dropout_mask(self, h: tf.Tensor) -> tf.Tensor | Masks | None:
        return self.cell.get_recurrent_dropout_mask(h)

    def reset_dropout_mask(self) -> None:
        self.cell.reset_dropout_mask()

    def reset_recurrent_dropout_mask(self) -> None:
        self.cell.reset_recurrent_dropout_mask()

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "cell": keras.saving.serialize_keras_object(self.cell),
            "families": self.families,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "QuantizedCell":
        return super().from_config({**config, "cell": keras.layers.deserialize(config["cell"])})
