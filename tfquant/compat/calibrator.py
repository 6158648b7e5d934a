"""TFLite's `Calibrator`, for Keras models."""

import glob
import math
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from tfquant.data import batches
from tfquant.errors import TfquantError, check_choice, summary
from tfquant.exporting import export
from tfquant.graph import Graph, Node, is_float
from tfquant.graph.graph import substitute
from tfquant.graph.replaying import to_model
from tfquant.loading import as_model
from tfquant.loading.types import ModelLike
from tfquant.ptq import quantize
from tfquant.quiet import quiet
from tfquant.recipe import Recipe, Rule
from tfquant.tracing import Copier, example_for, trace

DatasetGen = Callable[[], Iterable]
DType: TypeAlias = str | type | np.dtype | tf.DType

_PRESETS = {"int8": "w8a8", "int16": "w8a16"}


class Calibrator:
    """Calibrates a float model, or the one at a path, and quantizes it to TFLite bytes. The model is left untouched.

    >>> content = Calibrator(model).calibrate_and_quantize(dataset_gen, tf.int8, tf.int8, allow_float=False)

    `dataset_gen` is a function that yields samples: each a list with an array for every input, batch axis included,
    or a dict of them by name. Types are TensorFlow's, NumPy's or their names. With `resize_input`, the file's
    inputs take the shape of the first sample.
    """

    def __init__(self, model: ModelLike) -> None:
        self._model = as_model(model)

    @quiet()
    def calibrate(self, dataset_gen: DatasetGen) -> dict[str, tuple[float, float]]:
        """The minimum and maximum of every float input and layer output, by name. Further outputs are "name:1"..."""
        graph = self._resized(dataset_gen, to_sample=False)
        ranges: dict[str, tuple[float, float]] = {}

        def observe(name: str, x: tf.Tensor) -> None:
            low, high = ranges.get(name, (math.inf, -math.inf))
            ranges[name] = float(np.min(x, initial=low)), float(np.max(x, initial=high))

        def run(node: Node, args: tuple, kwargs: dict[str, Any]) -> Any:
            outputs = node.run(args, kwargs)
            for index, (tensor, y) in enumerate(zip(node.outputs, keras.tree.flatten(outputs), strict=True)):
                if is_float(tensor):
                    observe(f"{node.name}:{index}" if index else node.name, y)
            return outputs

        for batch in batches(dataset_gen, graph.inputs):
            for tensor, x in zip(graph.flat_inputs, batch.inputs, strict=True):
                if is_float(tensor):
                    observe(tensor.name, x)
            graph.run(batch.inputs, run)
        return ranges

    def calibrate_and_quantize(
        self,
        dataset_gen: DatasetGen,
        input_type: DType,
        output_type: DType,
        allow_float: bool,
        activations_type: DType = "int8",
        resize_input: bool = True,
    ) -> bytes:
        """The model with 8-bit weights, and int8 or int16 activations."""
        name = getattr(activations_type, "name", None) or getattr(activations_type, "__name__", activations_type)
        check_choice("activations_type", name, _PRESETS)
        recipe = Recipe.preset(_PRESETS[str(name)])
        return self._convert(dataset_gen, recipe, input_type, output_type, allow_float, resize_input)

    def calibrate_and_quantize_single(
        self,
        dataset_gen: DatasetGen,
        input_type: DType,
        output_type: DType,
        allow_float: bool,
        op_output_name: str,
        resize_input: bool = True,
    ) -> bytes:
        """The model with one layer in int8. `op_output_name` is its name, or a tensor's such as "dense/BiasAdd"."""
        name = glob.escape(str(op_output_name).partition("/")[0])
        recipe = Recipe([Rule(name=name, weight="int8_narrow", bias="int32", activation="uint8")], equalize=False)
        return self._convert(dataset_gen, recipe, input_type, output_type, allow_float, resize_input)

    @quiet()
    def _convert(
        self, data: DatasetGen, recipe: Recipe, input_type: DType, output_type: DType, allow_float: bool, resize: bool
    ) -> bytes:
        options: dict[str, Any] = {"input_type": input_type, "output_type": output_type, "allow_float": allow_float}
        graph = self._resized(data, to_sample=resize)
        try:
            model = to_model(graph) if resize else self._model
        except ValueError as error:
            shapes = [x.shape for x in graph.flat_inputs]
            raise TfquantError(f"The model cannot take the samples' shapes {shapes}: {summary(error)}.") from error
        with tempfile.TemporaryDirectory() as folder:
            report = export(quantize(model, data, recipe), Path(folder, "model.tflite"), data, steps=1, **options)
            return report.path.read_bytes()

    def _resized(self, data: DatasetGen, *, to_sample: bool) -> Graph:
        """A copy of the model whose inputs have the first sample's shape, or else take any."""
        if not callable(data):
            raise TfquantError(f"dataset_gen must be a function that yields samples, not a {type(data).__name__}.")
        graph = trace(self._model, example_for(self._model, data)[0], copier=Copier())
        _set_input_shapes(graph, [(None,) * x.ndim for x in graph.flat_inputs])
        if to_sample:
            first = next(batches(data, graph.inputs, steps=1, batch_size=2**31))
            _set_input_shapes(graph, [x.shape for x in first.inputs])
        return graph


def _set_input_shapes(graph: Graph, shapes: list[tuple]) -> None:
    pairs = zip(graph.flat_inputs, shapes, strict=True)
    moved = {x: keras.KerasTensor(shape, x.dtype, name=x.name) for x, shape in pairs}
    graph.inputs, graph.outputs = substitute((graph.inputs, graph.outputs), moved)
    for node in graph.nodes:
        node.args, node.kwargs = substitute((node.args, node.kwargs), moved)
