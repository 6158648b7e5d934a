"""A file loaded in its runtime, and what the file says about the model that it was written from."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import keras
import numpy as np

from tfquant.data import Nested
from tfquant.data.streams import Links
from tfquant.exporting.job import from_integers, to_integers
from tfquant.graph import Graph
from tfquant.layers.arguments import decode, encode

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

    def links(self, inputs: Sequence[str], outputs: Sequence[str]) -> Links:
        return {inputs.index(name): outputs.index(output) for name, output in self.states.items()}

    def to_json(self) -> str:
        return json.dumps({key: encode(value, []) for key, value in vars(self).items() if value}, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str | bytes) -> "Metadata":
        return cls(**{key: decode(value, []) for key, value in json.loads(text).items() if key in vars(cls())})


@dataclass(frozen=True)
class Session:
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
        """Inputs and outputs are as the Keras model has them, whatever the file's types and layout."""
        results, grids = self.call(self.feed(arrays)), self.metadata.grids
        return [from_integers(results[name], grids[name]) if name in grids else results[name] for name in self.outputs]
