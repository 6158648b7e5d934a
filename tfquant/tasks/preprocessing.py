"""Raw data, such as strings or images of any size, through a task's preprocessor."""

import functools
import inspect
import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.utils import pack_x_y_sample_weight, unpack_x_y_sample_weight

from tfquant.data import Data, read_data
from tfquant.data.sources import Chunks, without_only_name
from tfquant.errors import TfquantError, summary
from tfquant.tasks.texts import is_text_file, read_texts

# Keras's default.
_BATCH_SIZE = 32


def preprocessor_of(model: keras.Model) -> keras.Layer | None:
    """The layer that a task runs in `fit` and `predict`, but not in its `call`."""
    return model.preprocessor if hasattr(model, "preprocess_samples") and hasattr(model, "preprocessor") else None


def preprocessed(model: keras.Model, data: Data, batch_size: int | None = None) -> Data:
    """`data` as the model's `call` takes it. A tuple holds inputs, labels and sample weights."""
    if data is None or preprocessor_of(model) is None:
        return data
    convert = functools.partial(_preprocess, model)
    if is_text_file(data):
        data = read_texts(model, data)
    elif isinstance(data, str | os.PathLike):
        data = read_data(data, model.input)
    if isinstance(data, Chunks):
        return _ConvertedChunks(data, convert)
    if isinstance(data, tf.data.Dataset):
        return data.map(lambda *parts: convert(parts))
    if isinstance(data, keras.utils.PyDataset):
        return _Batches(lambda index: convert(data[index]), data.num_batches, data.on_epoch_end)
    if callable(data):
        return lambda: preprocessed(model, data())
    if isinstance(data, Iterator):
        return (convert(element) for element in data)
    if not isinstance(data, tuple | list | Mapping) and not hasattr(data, "shape"):
        return lambda: map(convert, data)
    size = batch_size or _BATCH_SIZE
    count = math.ceil(_length(data) / size)
    return _Batches(lambda index: convert(_rows(data, slice(index * size, (index + 1) * size))), count)


def fit_options(model: object, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """The arguments of a call to `fit`, all by name."""
    options = inspect.signature(keras.Model.fit).bind(model, *args, **kwargs).arguments
    del options["self"]
    return options


class Preprocessing:
    """Makes a model's `fit`, `evaluate` and `predict` take raw data. It needs a `preprocessor`, which may be None.

    It goes on to Keras's own methods, past those of a KerasHub task, which would preprocess again.
    """

    def preprocess_samples(self, x: Any, y: Any = None, sample_weight: Any = None) -> Any:
        element = pack_x_y_sample_weight(x, y, sample_weight)
        return element if preprocessor_of(self) is None else _preprocess(self, element)

    def fit(self, x: Data = None, y: Any = None, batch_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        options = fit_options(self, x, y, batch_size, *args, **kwargs)
        if preprocessor_of(self) is not None:
            data = pack_x_y_sample_weight(x, y, options.pop("sample_weight", None))
            validation = options.get("validation_data")
            if (share := options.pop("validation_split", None)) and validation is None:
                split = math.floor(_length(data) * (1 - share))
                data, validation = _rows(data, slice(split)), _rows(data, slice(split, None))
            validation = preprocessed(self, validation, options.pop("validation_batch_size", None) or batch_size)
            options |= {"x": preprocessed(self, data, batch_size), "validation_data": validation}
            options |= {"y": None, "batch_size": None}
        return super().fit(**options)  # type: ignore[misc]

    def evaluate(self, x: Data = None, y: Any = None, batch_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        # `fit` passes its validation data with an option of Keras's own, which starts with an underscore.
        if preprocessor_of(self) is not None and not any(option.startswith("_") for option in kwargs):
            data = pack_x_y_sample_weight(x, y, kwargs.pop("sample_weight", None))
            x, y, batch_size = preprocessed(self, data, batch_size), None, None
        return keras.Model.evaluate(self, x, y, batch_size, *args, **kwargs)

    def predict(self, x: Data, batch_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        if preprocessor_of(self) is not None:
            x, batch_size = preprocessed(self, x, batch_size), None
        return keras.Model.predict(self, x, batch_size, *args, **kwargs)

    def predict_step(self, data: Any) -> Any:
        """A task's own step expects the bare inputs, and a `PyDataset` gives them in a tuple."""
        is_wrapped = isinstance(data, tuple) and len(data) == 1
        return super().predict_step(data[0] if is_wrapped else data)  # type: ignore[misc]

    def train_on_batch(self, x: Any, y: Any = None, sample_weight: Any = None, **kwargs: Any) -> Any:
        batch = unpack_x_y_sample_weight(self.preprocess_samples(x, y, sample_weight))
        return keras.Model.train_on_batch(self, *batch, **kwargs)

    def test_on_batch(self, x: Any, y: Any = None, sample_weight: Any = None, **kwargs: Any) -> Any:
        batch = unpack_x_y_sample_weight(self.preprocess_samples(x, y, sample_weight))
        return keras.Model.test_on_batch(self, *batch, **kwargs)

    def predict_on_batch(self, x: Any) -> Any:
        return keras.Model.predict_on_batch(self, unpack_x_y_sample_weight(self.preprocess_samples(x))[0])


class _ConvertedChunks(Chunks):
    def __init__(self, chunks: Chunks, convert: Callable[[Data], Data]) -> None:
        self._chunks, self._convert = chunks, convert

    def __iter__(self) -> Iterator[Data]:
        for inputs, labels in self._chunks:
            yield self._convert((without_only_name(inputs), labels))


class _Batches(keras.utils.PyDataset):
    def __init__(self, batch: Callable[[int], Any], count: int | None, after_epoch: Callable[[], None] | None = None):
        super().__init__()
        self.batch, self.count, self.after_epoch = batch, count, after_epoch

    def __getitem__(self, index: int) -> tuple:
        batch = self.batch(index)
        return batch if isinstance(batch, tuple) else (batch,)

    @property
    def num_batches(self) -> int | None:
        return self.count

    def on_epoch_end(self) -> None:
        if self.after_epoch:
            self.after_epoch()


def _preprocess(model: keras.Model, element: Any) -> Any:
    x, y, sample_weight = unpack_x_y_sample_weight(element) if isinstance(element, tuple) else (element, None, None)
    if isinstance(x, Mapping) and any(name.endswith("token_ids") for name in x):
        return element  # It is tokenized already.
    preprocessor = model.preprocessor
    x = x.tolist() if isinstance(x, np.ndarray) and x.dtype.kind in "OSU" else x
    try:
        if "y" in inspect.signature(preprocessor.call).parameters:
            return preprocessor(x, y=y, sample_weight=sample_weight)
        return pack_x_y_sample_weight(preprocessor(x), y, sample_weight)
    except (ValueError, TypeError, tf.errors.OpError) as error:
        raise TfquantError(
            f"The preprocessor of {model.name!r} cannot take this data: {summary(error)}. Pass what its predict takes."
        ) from error


def _length(data: Any) -> int:
    """Tuples and dicts hold parts of the data; a list holds samples."""
    if isinstance(data, tuple | Mapping):
        return _length(next(iter(data.values() if isinstance(data, Mapping) else data)))
    return len(data)


def _rows(data: Any, rows: slice) -> Any:
    if isinstance(data, tuple):
        return tuple(_rows(part, rows) for part in data)
    if isinstance(data, Mapping):
        return {key: _rows(part, rows) for key, part in data.items()}
    if isinstance(data, list) and all(isinstance(item, int | float) for item in data[rows]):
        return np.asarray(data[rows])
    return None if data is None else data[rows]
