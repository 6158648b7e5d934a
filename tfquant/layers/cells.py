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
from tfquant.layers.step_quantizer import StepQuantizer
from tfquant.recipe import SettingsLike, complete
from tfquant.recipe.precision import Settings
from tfquant.registry import QuantizeConfig, computes_as, function_name, register

CELL_FAMILIES = ("matmul", "multiply", "sigmoid", "tanh")
_FIXED_RANGES = {"sigmoid": (0.0, 1.0), "tanh": (-1.0, 1.0)}

Families = Mapping[str, Mapping[str, SettingsLike]]
Masks = list[tf.Tensor | None]


def operations_in(cell: keras.Layer) -> dict[str, str | None]:
    """The family of each operation in one step of a built-in cell, by the operation's name. Empty for other cells."""
    if computes_as(cell, keras.layers.LSTMCell):
        products, multiplies, sums = "", "kept added output", "carry"
        gates, activations = "input_gate forget_gate output_gate", "candidate squashed"
    elif computes_as(cell, keras.layers.GRUCell):
        products, multiplies = "" if cell.reset_after else "candidate_product", "reset kept added"
        gates, activations, sums = "update_gate reset_gate", "candidate", "candidate_sum complement"
    elif computes_as(cell, keras.layers.SimpleRNNCell):
        products, multiplies, gates, activations, sums = "", "", "", "candidate", ""
    else:
        return {}
    groups = [
        (f"input_product recurrent_product {products}", "matmul"),
        (multiplies, "multiply"),
        (gates, function_name(getattr(cell, "recurrent_activation", None))),
        (activations, function_name(cell.activation)),
        (f"input sum {sums} state", None),
    ]
    return {name: family if family in CELL_FAMILIES else None for names, family in groups for name in names.split()}


@serializable
class QuantizedCell(StoredLayer, _internals.DropoutRNNCell):
    """One step of `cell`, with each operation's operands, its result, or the gradient of its result rounded.

    Args:
        cell: A `SimpleRNNCell`, `LSTMCell` or `GRUCell`. It keeps the weights, for a `QuantizeWrapper` to quantize.
        families: For each of `CELL_FAMILIES`, the settings for "input" and "gradient", as in a `Rule`. For "cell",
            those for "activation", which round the step's input, every result and the state, as integer kernels do.
    """

    def __init__(self, cell: keras.Layer, families: Families, **kwargs: Any) -> None:
        super().__init__(**{"dtype": cell.dtype_policy, **kwargs})
        self.cell = cell
        self.families = {family: dict(roles) for family, roles in families.items()}
        self.state_size, self.output_size = cell.state_size, cell.output_size
        self.quantizers: dict[str, Quantizer] = {}
        self.precision = results = complete(families.get("cell", {}).get("activation"), "activation")
        for operation, family in operations_in(cell).items():
            roles = families.get(family or "", {})
            for index in range(2 if family == "multiply" else 1) if roles.get("input") else ():
                self._add_quantizer(f"{operation}_{index}", Quantizer, roles["input"])
            if roles.get("gradient"):
                self._add_quantizer(f"{operation}_gradient", Quantizer, None, gradient=roles["gradient"])
            # An LSTM's "output" is rounded once, as the state.
            if results and operation != "output":
                self._add_quantizer(operation, StepQuantizer, results, fixed_range=_FIXED_RANGES.get(family or ""))

    def _add_quantizer(self, key: str, cls: type[Quantizer], precision: SettingsLike | None, **options: Any) -> None:
        if precision and dict(Settings(precision)).get("update") != "fixed":
            # A gradient cannot change a variable from inside a loop, so nothing here is learned.
            precision = {**Settings(precision), "update": "tracked"}
        self.quantizers[key] = cls(precision, name=f"{self.name}_{key}_quantizer", **options)

    def build(self, input_shape: Sequence[int | None]) -> None:
        if not self.cell.built:
            self.cell.build(input_shape)
        for quantizer in self.quantizers.values():
            quantizer.build((None, None))

    def call(self, x: tf.Tensor, states: list[tf.Tensor], training: bool = False) -> tuple[tf.Tensor, list[tf.Tensor]]:
        cell, (h, *carry) = self.cell, keras.tree.flatten(states)
        x, h = self._round("input", x), self._round("state", h)
        masks = (self.get_dropout_mask(x), self.get_recurrent_dropout_mask(h)) if training else (None, None)
        input_masks, state_masks = map(keras.tree.flatten, masks)
        bias = cell.bias[0] if cell.use_bias and cell.bias.ndim == 2 else cell.bias
        z = self._product("input_product", x, cell.kernel, input_masks, bias)
        if isinstance(cell, keras.layers.GRUCell):
            h = self._gru(z, h, state_masks)
        else:
            z = self._round("sum", z + self._product("recurrent_product", h, cell.recurrent_kernel, state_masks))
            h, *carry = self._lstm(z, *carry) if carry else [self._operate("candidate", cell.activation, z)]
        h = self._round("state", h)
        return h, [h, *carry]

    def _lstm(self, z: tf.Tensor, c: tf.Tensor) -> list[tf.Tensor]:
        i, f, g, o = ops.split(z, 4, axis=-1)
        i, f, o = self._gate("input_gate", i), self._gate("forget_gate", f), self._gate("output_gate", o)
        g = self._operate("candidate", self.cell.activation, g)
        c = self._round("carry", self._multiply("kept", f, self._round("carry", c)) + self._multiply("added", i, g))
        return [self._multiply("output", o, self._operate("squashed", self.cell.activation, c)), c]

    def _gru(self, z: tf.Tensor, h: tf.Tensor, masks: Masks) -> tf.Tensor:
        cell, sizes = self.cell, [2 * self.cell.units, self.cell.units]
        z, proposed = tf.split(z, sizes, -1)
        if cell.reset_after:
            bias = cell.bias[1] if cell.use_bias else None
            inner = self._product("recurrent_product", h, cell.recurrent_kernel, masks, bias)
            inner, recalled = tf.split(inner, sizes, -1)
        else:
            gate_kernel = tf.slice(cell.recurrent_kernel, (0, 0), (cell.units, sizes[0]))
            inner = self._product("recurrent_product", h, gate_kernel, masks[:2])
        update, reset = ops.split(self._round("sum", z + inner), 2, axis=-1)
        update, reset = self._gate("update_gate", update), self._gate("reset_gate", reset)
        if cell.reset_after:
            recalled = self._multiply("reset", reset, recalled)
        else:
            recalled = self._multiply("reset", reset, h)
            kernel = tf.slice(cell.recurrent_kernel, (0, sizes[0]), (cell.units, cell.units))
            recalled = self._product("candidate_product", recalled, kernel, masks[-1:])
        candidate = self._operate("candidate", cell.activation, self._round("candidate_sum", proposed + recalled))
        complement = self._round("complement", 1 - update)
        return self._multiply("kept", update, h) + self._multiply("added", complement, candidate)

    def _product(
        self, name: str, x: tf.Tensor, kernel: tf.Tensor, masks: Masks, bias: tf.Tensor | None = None
    ) -> tf.Tensor:
        """`x @ kernel + bias`. There is one dropout mask, which may be None, or one for each gate's columns."""
        parts = ops.split(kernel, len(masks), axis=-1) if len(masks) > 1 else [kernel]
        products = [
            self._compute(name, functools.partial(ops.matmul, x2=columns), x if mask is None else x * mask)
            for mask, columns in zip(masks, parts, strict=True)
        ]
        y = ops.concatenate(products, axis=-1)
        return self._round(name, y if bias is None else y + bias)

    def _gate(self, name: str, x: tf.Tensor) -> tf.Tensor:
        return self._operate(name, self.cell.recurrent_activation, x)

    def _multiply(self, name: str, left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
        return self._operate(name, ops.multiply, left, right)

    def _operate(self, name: str, function: Callable[..., tf.Tensor], *operands: tf.Tensor) -> tf.Tensor:
        return self._round(name, self._compute(name, function, *operands))

    def _compute(self, name: str, function: Callable[..., tf.Tensor], *operands: tf.Tensor) -> tf.Tensor:
        result = function(*(self._round(f"{name}_{index}", x) for index, x in enumerate(operands)))
        return self._round(f"{name}_gradient", result)

    def _round(self, key: str, x: tf.Tensor) -> tf.Tensor:
        return self.quantizers[key](x) if key in self.quantizers else x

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


register(QuantizedCell, QuantizeConfig(inputs=1, family="recurrent"))
