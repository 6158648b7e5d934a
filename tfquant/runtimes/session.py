"""A file loaded in its runtime, and what the file says about the model that it was written from."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from tfquant.data import Nested
from tfquant.graph import Graph
from tfquant.layers.arguments import decode, encode
from tfquant.streaming import Links

METADATA_KEY = "tfquant"


@dataclass(frozen=True)
class Metadata:
    """What a caller needs beyond the file's own names, shapes and types. It is stored in the file, as JSON."""

    inputs: Nested[str] | None = None
    outputs: Nested[str] | None = None
    """The names of the Keras model's own, nested as it has them."""
    states: Mapping[str, str] = field(default_factory=dict)
    """For each input that is a state, the output that is its next value."""
    grids: Mapping[str, dict] = field(default_factory=dict)
    """The dtype, scale and zero point of each integer input and output that stands for real numbers."""
    channels_first: Sequence[str] = ()
    columns: Sequence[str] = ()
    """The names of the table's columns that the model was calibrated on."""

    @classmethod
    def of(
        cls, graph: Graph, grids: Mapping[str, dict] | None = None, channels_first: Sequence[str] = ()
    ) -> "Metadata":
        return cls(*graph.own_names, graph.states, grids or {}, channels_first, list(graph.columns))

    def to_json(self) -> str:
        return json.dumps({key: encode(value, []) for key, value in vars(self).items() if value}, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str | bytes) -> "Metadata":
        return cls(**{key: decode(value, []) for key, value in json.loads(text).items() if key in vars(cls())})


@dataclass(frozen=True)
class Session:
    """A file that is ready to run."""

    runtime: str
    call: Callable[[dict[str, np.ndarray]], Mapping[str, np.ndarray]]
    """Takes and gives arrays by name, in the file's own types and layout."""
    stored_inputs: list[keras.KerasTensor]
    outputs: list[str]
    metadata: Metadata

    @property
    def inputs(self) -> list[keras.KerasTensor]:
        """As the Keras model has them."""
        specs = []
        for x in self.stored_inputs:
            shape = (x.shape[0], *x.shape[2:], x.shape[1]) if x.name in self.metadata.channels_first else x.shape
            specs.append(keras.KerasTensor(shape, "float32" if x.name in self.metadata.grids else x.dtype, name=x.name))
        return specs

    @property
    def input_names(self) -> list[str]:
        return [x.name for x in self.stored_inputs]

    @property
    def links(self) -> Links:
        """The file's states, by position."""
        states = self.metadata.states.items()
        return {self.input_names.index(name): self.outputs.index(output) for name, output in states}

    @property
    def batch_size(self) -> int | None:
        """The only one that it takes, if the file fixes one."""
        return next(iter(self.stored_inputs[0].shape), None)

    def feed(self, arrays: list[np.ndarray]) -> dict[str, np.ndarray]:
        """The Keras model's inputs as `call` takes them."""
        fed, grids = {}, self.metadata.grids
        for spec, x in zip(self.stored_inputs, arrays, strict=True):
            x = np.moveaxis(x, -1, 1) if spec.name in self.metadata.channels_first else x
            fed[spec.name] = to_integers(x, grids[spec.name]) if spec.name in grids else x
        return fed

    def run(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        """Inputs and outputs are as the Keras model has them, whatever the file's types, layout and batch size."""
        size, count = self.batch_size, len(arrays[0])
        if size in (None, count):
            return self._run_batch(arrays)
        # A last part that is too short is filled up from the start.
        parts = [np.arange(start, start + size) % count for start in range(0, count, size)]
        results = [self._run_batch([x[rows] for x in arrays]) for rows in parts]
        return [np.concatenate(outputs)[:count] for outputs in zip(*results, strict=True)]

    def _run_batch(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        results, grids = self.call(self.feed(arrays)), self.metadata.grids
        return [from_integers(results[name], grids[name]) if name in grids else results[name] for name in self.outputs]


def to_integers(x: np.ndarray, port: dict[str, Any]) -> np.ndarray:
    """Real values as an integer input takes them. `port` is an entry of `Metadata.grids`."""
    limits = np.iinfo(port["dtype"])
    steps = np.rint(x / np.float32(port["scale"])) + port["zero_point"]
    return np.clip(steps, limits.min, limits.max).astype(port["dtype"])


def from_integers(q: np.ndarray, port: dict[str, Any]) -> np.ndarray:
    """The real values that an integer output stands for."""
    return (q.astype(np.float32) - port["zero_point"]) * np.float32(port["scale"])
