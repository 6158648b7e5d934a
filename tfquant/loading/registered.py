"""What a converted Keras 2 model may hold beyond Keras 3's own layers. Saved files refer to these by name."""

import functools
import json
import re
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfquant.errors import TfquantError
from tfquant.layers.arguments import decode, encode
from tfquant.registry import QuantizeConfig, register

# TensorFlow's modules of functions from tensors to tensors.
_PURE_MODULES = re.compile(
    r"tensorflow\.python\.ops\.(signal\.\w+|linalg\.linalg_impl|array_ops_stack|nn_impl|image_ops_impl"
    r"|tensor_getitem_override|tensor_math_operator_overrides|override_binary_operator"
    r"|(gen_)?(array|bitwise|clip|image|linalg|manip|math|nn|random|sort|special_math|spectral|stateless_random)_ops)"
)
# Their few members that read or write files, or take a function.
_IMPURE = re.compile(r"immutable_?const|debug|copy|vectorized", re.IGNORECASE)


@keras.saving.register_keras_serializable(package="tfquant")
def hard_sigmoid_v2(x: tf.Tensor) -> tf.Tensor:
    """Keras 2's hard sigmoid, `clip(0.2 x + 0.5, 0, 1)`. In Keras 3 the slope is 1/6."""
    return keras.ops.clip(x * 0.2 + 0.5, 0.0, 1.0)


def tensor_function(name: str) -> Callable[..., tf.Tensor]:
    """The function with a name such as "tf.math.cumsum", provided that all it does is compute tensors."""
    function = None
    if re.fullmatch(r"tf(\.__operators__)?(\.[A-Za-z]\w*)+", name) and not _IMPURE.search(name):
        function = functools.reduce(lambda home, part: getattr(home, part, None), name.split(".")[1:], tf)
    if not callable(function) or not _PURE_MODULES.fullmatch(str(getattr(function, "__module__", ""))):
        raise TfquantError(
            f"The model calls {name[:100]}, which is not among TensorFlow's pure tensor functions. "
            "Move that step out of the model, or into a custom layer."
        )
    return function


@keras.saving.register_keras_serializable(package="tfquant")
class TensorFlowFunction(keras.Layer):
    """Calls a TensorFlow function that `keras.ops` has no twin of, on a list of tensors.

    Args:
        function: its name, such as "tf.nn.space_to_depth".
        keywords: its arguments as JSON, from `encode_arguments`.
        results: the shape and dtype of each result, as JSON.
    """

    def __init__(self, function: str, keywords: str, results: str, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        tensor_function(function)
        self.function, self.keywords, self.results = function, keywords, results

    def call(self, inputs: list[tf.Tensor]) -> tf.Tensor | list[tf.Tensor]:
        outputs = tf.nest.flatten(tensor_function(self.function)(**decode(json.loads(self.keywords), inputs)))
        # Keras 2 followed values through tf.shape, so it may have known more of a shape than TensorFlow does here.
        for output, (shape, _) in zip(outputs, json.loads(self.results), strict=True):
            output.set_shape(shape)
        return outputs[0] if len(outputs) == 1 else outputs

    def compute_output_spec(self, inputs: list[keras.KerasTensor]) -> keras.KerasTensor | list[keras.KerasTensor]:
        outputs = [keras.KerasTensor(shape, dtype) for shape, dtype in json.loads(self.results)]
        return outputs[0] if len(outputs) == 1 else outputs

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "function": self.function, "keywords": self.keywords, "results": self.results}


def encode_arguments(arguments: dict[str, object]) -> tuple[str, list[keras.KerasTensor]]:
    """The `keywords` of a `TensorFlowFunction`, and the symbolic tensors to call it on."""
    tensors: list[keras.KerasTensor] = []
    return json.dumps({"keywords": encode(list(map(list, arguments.items())), tensors, "input")}), tensors


register(TensorFlowFunction, QuantizeConfig(output="float", reason="keras.ops has no twin of this TensorFlow function"))
