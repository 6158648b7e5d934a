"""The changes to a model that Vitis options ask for and a recipe does not express."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras

from tfquant import _internals
from tfquant.compat.vitis.options import Options
from tfquant.errors import TfquantError, check_choice
from tfquant.exporting import export
from tfquant.files import as_path, draft_beside, replacing
from tfquant.graph import Tensor, quantizers_in
from tfquant.graph.replaying import to_model
from tfquant.graph.sites import downstream
from tfquant.layers import QuantizeWrapper
from tfquant.model import save_model
from tfquant.registry import activation_of
from tfquant.tracing import Copier, trace

Shapes = Sequence | Mapping[str, Sequence[int | None]]


def check_target(target: str | None, target_type: str | None) -> None:
    """Raises for a chip that tfquant does not model."""
    if target not in (None, "ryzen-ai") or target_type not in (None, "name"):
        raise TfquantError(f"The target {target!r} is unknown: only the Ryzen AI NPU is modelled. Leave target out.")


def with_input_shape(model: keras.Model, input_shape: Shapes | None) -> keras.Model:
    """Takes a shape, or a list or dict of them, with or without the batch axis."""
    if input_shape is None:
        return model
    functional = _internals.functional_of(model)
    if isinstance(input_shape, Mapping):
        shapes = {**input_shape}
    else:
        several = all(isinstance(shape, list | tuple) for shape in input_shape)
        listed = list(input_shape) if several else [input_shape]
        names = [x.name for x in functional.inputs] if functional else [f"input_{i}" for i in range(len(listed))]
        if len(names) != len(listed):
            raise TfquantError(f"The model has the inputs {names}. Give input_shape a shape for each.")
        shapes = dict(zip(names, listed, strict=True))
    if functional is None:
        inputs = {name: keras.Input(tuple(shape), name=name) for name, shape in shapes.items()}
        given = inputs if isinstance(input_shape, Mapping) else list(inputs.values()) if several else inputs["input_0"]
        return keras.Model(given, Copier()(model)(given), name=model.name)
    for name in shapes:
        check_choice("input", name, (x.name for x in functional.inputs))

    def reshaped(x: keras.KerasTensor) -> keras.KerasTensor:
        shape = tuple(shapes.get(x.name, x.shape))
        shape = shape if len(shape) == x.ndim else (x.shape[0], *shape)
        if len(shape) != x.ndim or any(old not in (None, new) for old, new in zip(x.shape, shape, strict=True)):
            raise TfquantError(f"The input {x.name!r} takes shape {x.shape}, not {shape}. Correct input_shape.")
        return keras.Input(batch_shape=shape, dtype=x.dtype, name=x.name)

    inputs = keras.tree.map_structure(reshaped, _internals.interface_of(functional)[0])
    return keras.models.clone_model(model, input_tensors=inputs, clone_function=Copier())


def without_relu6(model: keras.Model, example: Any) -> keras.Model:
    """A copy with a plain ReLU for each ReLU6."""
    graph = trace(model, example, copier=Copier())
    for layer in (layer for node in graph.nodes for layer in _internals.all_layers(node.layer)):
        if getattr(layer, "activation", None) is keras.activations.relu6:
            layer.activation = keras.activations.relu
        elif activation_of(layer) == "relu6":
            layer.max_value = None
    return to_model(graph)


def layers_between(model: keras.Model, example: Any, first: list[str], last: list[str]) -> list[str] | None:
    """The layers from those in `first` to those in `last`. An empty list stands for that end of the model."""
    if not (first or last):
        return None
    graph = trace(model, example, copier=Copier())
    inputs = {x.name: x for x in graph.flat_inputs}
    for name in (*first, *last):
        check_choice("layer", name, [*inputs, *(word for node in graph.nodes for word in sorted(node.site.names))])
    starts = {
        node
        for node in graph.nodes
        if not first
        or not node.site.names.isdisjoint(first)
        or any(inputs.get(n) in node.inputs for n in first if n in inputs)
    }
    reached, names = downstream(graph.nodes, starts), []
    needed: set[Tensor] = set()
    for node in reversed(graph.nodes):
        if not last or not node.site.names.isdisjoint(last) or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            names += [node.name] if reached.issuperset(node.outputs) else []
    if not names:
        raise TfquantError(
            f"No layer lies between input_layers {first} and output_layers {last}. Swap or correct them."
        )
    return names[::-1]


def without_dropout(quantized: keras.Model) -> keras.Model:
    """Shares all other layers with `quantized`."""

    def call(layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        is_dropped = isinstance(layer, keras.layers.Dropout) and layer.name not in quantized.output_names
        return args[0] if is_dropped else layer(*args, **kwargs)

    return keras.models.clone_model(quantized, clone_function=lambda layer: layer, call_function=call)


def with_live_norms(quantized: keras.Model, steps: int | None) -> keras.Model:
    """Lets the folded batch norms train, for `steps` if given. Done last, since live layers are not equalized."""

    def enliven(layer: keras.Layer) -> keras.Layer:
        if not (isinstance(layer, QuantizeWrapper) and layer.norm):
            return layer
        config = layer.get_config()
        config.update(layer=layer.layer, norm=layer.norm, live=True, live_steps=steps)
        del config["format_version"]
        live = QuantizeWrapper(**config)
        live.build()
        for new, old in zip(quantizers_in(live), quantizers_in(layer), strict=True):
            new.set_weights(old.get_weights())
        return live

    return keras.models.clone_model(quantized, clone_function=enliven)


def write_output(quantized: keras.Model, options: Options, data: Any = None) -> None:
    """Saves the model under Vitis's file name for `output_format`."""
    kind, path = options["output_format"], as_path(options["output_dir"]) / "quantized_model"
    if kind in ("onnx", "pb"):
        export(quantized, f"{path}.{kind}", data, opset=options["onnx_opset_version"] if kind == "onnx" else None)
    elif kind == "h5":
        save_model(quantized, f"{path}.h5")
    elif kind == "tf":
        with draft_beside(path) as earlier, replacing(path) as draft:
            quantized.export(str(draft), format="tf_saved_model", verbose=False)
            # A folder cannot be renamed over a full one. Any but an earlier SavedModel stays, and is an error.
            if (path / "saved_model.pb").is_file():
                path.rename(earlier)
