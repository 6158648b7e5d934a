"""The quantized form of a task."""

import base64
import json
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.saving import deserialize_keras_object, serialize_keras_object

from tfquant import _internals
from tfquant.errors import TfquantError
from tfquant.model.generation import complete, without_prompt
from tfquant.model.model import QuantizedModel, stored_model
from tfquant.tasks.preprocessing import Preprocessing

Sampler = Callable[..., tf.Tensor]


@stored_model
class QuantizedTask(Preprocessing, QuantizedModel):
    """A Functional model with a `preprocessor`, and for a language model a `sampler`.

    `parts` is both as JSON, with their vocabularies, since an `.h5` file has no other place for those.
    """

    def __init__(self, *args: Any, parts: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        stored = json.loads(parts or "{}")
        self._preprocessor: keras.Layer | None = deserialize_keras_object(stored.get("preprocessor"))
        self._unread_parts = parts
        self.sampler: Sampler | None = deserialize_keras_object(stored.get("sampler"))

    @property
    def preprocessor(self) -> keras.Layer | None:
        # A tokenizer reads no file while a config is being loaded, so it gets its vocabulary at its first use.
        if self._unread_parts:
            stored, self._unread_parts = json.loads(self._unread_parts), None
            for layer in self._layers_with_assets():
                if tokens := stored.get("special_tokens", {}).get(layer.name):
                    _internals.set_special_tokens(layer, tokens)
                _load_assets(layer, stored["assets"][layer.name])
        return self._preprocessor

    @preprocessor.setter
    def preprocessor(self, layer: keras.Layer | None) -> None:
        self._preprocessor, self._unread_parts = layer, None

    def compile(self, *args: Any, sampler: Sampler | str | None = None, **kwargs: Any) -> None:
        """Also takes a KerasHub sampler or its name. Given nothing else, it keeps the optimizer and the loss."""
        if sampler is not None:
            self._check_generates()
            self.sampler = sys.modules["keras_hub"].samplers.get(sampler) if isinstance(sampler, str) else sampler
        if sampler is None or args or kwargs:
            kept = self.sampler  # The task's own `compile` would choose its default.
            super().compile(*args, **kwargs)
            self.sampler = kept

    def generate(
        self,
        inputs: Any,
        max_length: int | None = None,
        stop_token_ids: Sequence[int] | str | None = "auto",
        strip_prompt: bool = False,
    ) -> Any:
        """Continues each prompt with the quantized arithmetic. The arguments are those of KerasHub's `generate`."""
        self._check_generates()
        assert self.sampler is not None
        preprocessor = self.preprocessor
        if isinstance(stop_token_ids, str):
            if preprocessor is None:
                raise TfquantError("Without a preprocessor the end token is unknown. Pass stop_token_ids, or None.")
            ends = (getattr(preprocessor.tokenizer, name, None) for name in ("end_token_id", "end_token2_id"))
            stop_token_ids = [token for token in ends if token is not None]
        is_single = preprocessor is not None and all(isinstance(x, str) for x in _parts_of(inputs))
        if is_single:
            inputs = keras.tree.map_structure(lambda text: [text], inputs)
        results = []
        for batch in inputs.as_numpy_iterator() if isinstance(inputs, tf.data.Dataset) else [inputs]:
            prompts = preprocessor.generate_preprocess(batch, sequence_length=max_length) if preprocessor else batch
            outputs = complete(self, self.sampler, prompts, stop_token_ids)
            outputs = without_prompt(outputs, prompts) if strip_prompt else outputs
            results.append(preprocessor.generate_postprocess(outputs) if preprocessor else outputs)
        if isinstance(results[0], Mapping):
            return {name: np.concatenate([batch[name] for batch in results]) for name in results[0]}
        texts = [text for batch in results for text in batch]
        return texts[0] if is_single else texts

    def _check_generates(self) -> None:
        if self.sampler is None:
            raise TfquantError(f"{self.name!r} generates no text. Quantize a causal language model for that.")

    def _layers_with_assets(self) -> list[keras.Layer]:
        layers = _internals.all_layers(self.preprocessor) if self.preprocessor else []
        return [layer for layer in layers if hasattr(layer, "save_assets")]

    def get_config(self) -> dict[str, Any]:
        parts = {
            "preprocessor": serialize_keras_object(self.preprocessor),
            "sampler": serialize_keras_object(self.sampler),
            "assets": {layer.name: _saved_assets(layer) for layer in self._layers_with_assets()},
            "special_tokens": {layer.name: _internals.special_tokens(layer) for layer in self._layers_with_assets()},
        }
        return {**super().get_config(), "parts": json.dumps(parts)}


def _parts_of(inputs: Any) -> list[Any]:
    return list(inputs.values()) if isinstance(inputs, Mapping) else [inputs]


def _saved_assets(layer: keras.Layer) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        layer.save_assets(folder)
        return {path.name: base64.b64encode(path.read_bytes()).decode() for path in Path(folder).iterdir()}


def _load_assets(layer: keras.Layer, files: dict[str, str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, Path(name).name).write_bytes(base64.b64decode(content))
        layer.load_assets(folder)
