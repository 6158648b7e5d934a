"""Logging ranges, clipping and rounding error during training."""

import importlib.util
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfquant import _internals
from tfquant.data import Columns, batches
from tfquant.errors import TfquantError
from tfquant.files import PathLike, as_path
from tfquant.graph import quantizers_in, read_record
from tfquant.graph.graph import RENAMED
from tfquant.layers import Grid, Quantizer, QuantizeWrapper, intercept
from tfquant.layers.usage import Usage
from tfquant.tracing import example_for, trace

# An exact tensor has an infinite SQNR, which would spoil a plot.
_HIGHEST_SQNR = 150.0
# How the tensors of one layer are combined: the widest range, and the worst of the rest.
_COMBINE = {"range_min": min, "range_max": max, "clipped": max, "activation_sqnr": min, "weight_sqnr": min}


class Monitor(keras.callbacks.Callback):
    """After each epoch, adds each layer's range, clipping and rounding error to the logs.

    The keys are `LAYER/range_min`, `/range_max`, `/clipped`, `/activation_sqnr` and `/weight_sqnr`. `History`
    and every callback listed after this one see them.

    >>> quantized.fit(images, labels, callbacks=[Monitor(images, log_dir="logs")])

    Args:
        data: Inputs to measure on, of any kind that `quantize` takes. Callbacks do not see the training batches.
        steps: The batches to keep from `data`.
        log_dir: A folder to write the same figures to, for TensorBoard.
    """

    def __init__(self, data: Any, *, steps: int = 1, log_dir: PathLike | None = None) -> None:
        super().__init__()
        if log_dir is not None and not importlib.util.find_spec("tensorboard"):
            raise TfquantError("Writing to log_dir needs TensorBoard. Run: pip install tensorboard")
        self.data, self.steps, self.log_dir = data, steps, log_dir
        self._sample: list[list[np.ndarray]] = []

    def on_train_begin(self, logs: dict[str, float] | None = None) -> None:
        quantized: keras.Model = getattr(self.model, "student", self.model)
        if not quantizers_in(quantized):
            raise TfquantError(f"Monitor finds no quantizer in {quantized.name!r}. Train the result of quantize.")
        if not self._sample:
            self._example, self.data = example_for(quantized, self.data)
        self._graph = trace(quantized, self._example)
        record = read_record(quantized)
        if not self._sample:  # Read only once, so that a generator serves a second `fit` too.
            stream = batches(self.data, self._graph.inputs, steps=self.steps, columns=Columns(record.columns))
            self._sample = [batch.inputs for batch in stream]
        self._origins = record.origins
        self._wrapped = {
            quantizer: wrapper.name.removesuffix(RENAMED)
            for wrapper in _internals.all_layers(quantized)
            if isinstance(wrapper, QuantizeWrapper)
            for quantizer in wrapper.weight_quantizers
        }

    def on_epoch_end(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        figures = self._figures()
        if logs is not None:
            logs.update(figures)
        if self.log_dir is not None:
            writer = tf.summary.create_file_writer(str(as_path(self.log_dir)))
            with writer.as_default(epoch):
                for key, value in figures.items():
                    tf.summary.scalar(key, value)
            writer.close()

    def _figures(self) -> dict[str, float]:
        figures: dict[str, float] = {}
        for (quantizer, site), usage in self._usages().items():
            sqnr = min(usage.gap.sqnr, _HIGHEST_SQNR)
            values: dict[str, float | None] = {"weight_sqnr": sqnr}
            if quantizer.role == "activation":
                low, high = usage.range or (None, None)
                values = {"range_min": low, "range_max": high, "clipped": usage.clipped, "activation_sqnr": sqnr}
            part = quantizer.sources[site][0] if quantizer.sources else self._wrapped.get(quantizer) or quantizer.name
            name = self._origins.get(part, [part])[0]
            for what, value in values.items():
                if value is not None:
                    figures[f"{name}/{what}"] = _COMBINE[what](value, figures.get(f"{name}/{what}", value))
        return figures

    def _usages(self) -> dict[tuple[Quantizer, int], Usage]:
        usages: dict[tuple[Quantizer, int], Usage] = {}

        def observe(quantizer: Quantizer, x: tf.Tensor, grid: Grid, site: int) -> tf.Tensor:
            if quantizer.role == "bias" or not tf.executing_eagerly():
                return grid.round(x)
            return usages.setdefault((quantizer, site), Usage(grid)).add(quantizer.activate(x))

        with intercept(observe):
            for inputs in self._sample:
                self._graph.run(inputs)
        return usages
