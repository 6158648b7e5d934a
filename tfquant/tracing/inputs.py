"""The symbolic inputs to trace a model on."""

from typing import Any

import keras

from tfquant import _internals
from tfquant.data import peek
from tfquant.errors import TfquantError
from tfquant.graph import Tensor
from tfquant.streaming import state_variables
from tfquant.tasks import preprocessed


def example_for(model: keras.Model, data: Any) -> tuple[Any, Any]:
    """A batch, if the model needs one to know its inputs, and the data as its `call` takes it, with nothing used up."""
    data = preprocessed(model, data)
    return (None, data) if data is None or _internals.functional_of(model) else peek(data)


def inputs_for(model: keras.Model, example: Any) -> Any:
    """Symbolic inputs for a subclassed or unbuilt model, like the example or like the model's first call."""
    if example is None:
        shapes = (model.get_build_config() or {}).get("input_shape")
        if shapes is None:
            raise TfquantError(f"The input shape of {model.name!r} is unknown. Pass data, or call the model once.")
        example = keras.tree.map_shape_structure(keras.KerasTensor, shapes)
    inputs, streams = [], next((state.shape[0] for state in state_variables(model)), None)
    for index, (path, x) in enumerate(keras.tree.flatten_with_path(example)):
        dtype = keras.backend.standardize_dtype(x.dtype)
        name = path[-1] if path and isinstance(path[-1], str) else f"input_{index}"
        inputs.append(
            keras.Input(x.shape[1:], streams, "float32" if dtype in ("float64", "uint8") else dtype, name=name)
        )
    return keras.tree.pack_sequence_as(example, inputs)


def named_like(tensor: Tensor) -> Tensor:
    """An unnamed input's tensor has a name of its own, which no summary shows."""
    source = _internals.origin(tensor)[0]
    name = source.name if isinstance(source, keras.layers.InputLayer) else tensor.name
    return keras.KerasTensor(tensor.shape, tensor.dtype, name=name)
