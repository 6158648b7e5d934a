"""A model as a flat list of layer calls, which can be rewritten, run, and replayed as a Keras model."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from tfquant.errors import listed, warn
from tfquant.graph.fixed_batch import join_batches, split_batches
from tfquant.graph.members import BeforeNorm, Member, Port
from tfquant.layers import Quantizer, QuantizeWrapper, Smoothing, unwrapped
from tfquant.recipe import Site
from tfquant.registry import QuantizeConfig, config_for
from tfquant.streaming.carry import carried

Tensor: TypeAlias = keras.KerasTensor
"""An edge of the graph, used for its identity, shape and dtype."""

RENAMED = "_unquantized"
"""The suffix of a layer that had to give its name to the model's output."""


class Note(NamedTuple):
    """Something that the user should know about one layer."""

    layer: str
    text: str

    def __str__(self) -> str:
        return f"{self.layer}: {self.text}"


@dataclass(eq=False)
class Node:
    """One call of a layer."""

    layer: keras.Layer
    name: str
    args: tuple
    kwargs: dict[str, Any]
    outputs: list[Tensor]
    site: Site = field(default_factory=Site)
    """The names and classes of the user's layers that this call is, or is a part of."""
    norm: "Node | None" = None
    """The batch norm that is to be folded in."""
    stays_float: str | None = None
    """Why this call stays float, whatever its layer's config says."""
    is_untrained: bool = False
    """Whether placement found that the layer has yet to be trained."""
    member: Member | None = None
    """The user's layer that this call is, or is a part of."""

    @property
    def config(self) -> QuantizeConfig:
        return QuantizeConfig(output="float", reason=self.stays_float) if self.stays_float else config_for(self.layer)

    @property
    def inputs(self) -> list[Tensor]:
        return tensors_in([*self.args, *self.kwargs.values()])

    @property
    def operands(self) -> list[Tensor]:
        """The float values that it computes with, without masks and the scale that is handed on for a bias."""
        return [x for x in self.inputs[: self.config.inputs] if is_float(x) and x is not self.kwargs.get("input_scale")]

    @property
    def names(self) -> list[str]:
        return [self.name, self.norm.name] if self.norm else [self.name]

    @property
    def sources(self) -> tuple[str, ...]:
        """For a quantizer's call: the layer that made the tensor, and then those that are fused into it."""
        sources = getattr(self.layer, "sources", None)
        return sources[self.kwargs.get("site", 0)] if sources else (self.name,)

    def run(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Runs the call for inference. Preprocessing layers would otherwise take it for training."""
        # Some augmentations draw random numbers even when they do not use them, and no file can hold that.
        if self.config.training_only and not kwargs.get("training") and not keras.tree.is_nested(args[0]):
            return keras.ops.cast(args[0], self.outputs[0].dtype)
        with carried(self.layer):
            steps = self._steps(args, kwargs)
            outputs = join_batches([self.layer(*args, **{"training": False, **kwargs}) for args, kwargs in steps])
        return self.norm.layer(outputs) if self.norm and not isinstance(self.layer, QuantizeWrapper) else outputs

    def _steps(self, args: tuple, kwargs: dict[str, Any]) -> list[tuple[tuple, dict[str, Any]]]:
        """A layer may depend on its fixed batch, so it gets a multiple of that in parts: a stream's steps, in order."""
        is_per_sample = isinstance(self.layer, Quantizer) or self.config.family in ("dense", "convolution")
        if is_per_sample or not tf.executing_eagerly():
            return [(args, kwargs)]
        return split_batches((args, kwargs), (self.args, self.kwargs))


@dataclass
class Loss:
    """What one call of a block adds to the loss. It has no bearing on inference."""

    results: list[Tensor]
    """The block's."""
    terms: list[Tensor]
    when: str = "always"
    """As `AddLoss` takes it."""
    regularizer: keras.Regularizer | None = None
    """For the activity of the only result."""


Runner = Callable[[Node, tuple, dict[str, Any]], Any]


@dataclass(eq=False)
class Graph:
    """`inputs` and `outputs` are nested as the model's are; `nodes` are in running order."""

    name: str
    inputs: Any
    outputs: Any = None
    output_names: list[str] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    names: dict[str, object] = field(default_factory=dict)
    """Each name in use, and the layer that has it."""
    gains: dict[str, list[float]] = field(default_factory=dict)
    """By layer, what equalization multiplied its output channels by."""
    shifts: dict[str, np.ndarray] = field(default_factory=dict)
    """By layer, what bias correction added to its output channels. A model does not store these."""
    columns: Sequence[str] = ()
    """The names of the table's columns that the model was calibrated on."""
    hub_name: str | None = None
    """Where on Hugging Face the model, and so its tokenizer, came from."""
    repairs: list[dict[str, object]] = field(default_factory=list)
    """The rules that repairs added to the recipe, as JSON has them."""
    reasons: dict[str, str] = field(default_factory=dict)
    """By layer, why it stays float."""
    origins: dict[str, tuple[str, str]] = field(default_factory=dict)
    """For each layer that a pass added, the name and class of the user's layer that it stands for."""
    states: dict[str, str] = field(default_factory=dict)
    """After `open_states`: for each input that is a state, the output that is its next value."""
    own_names: tuple[Any, Any] = (None, None)
    """After `open_states`: the names of the model's own inputs and outputs, nested as it has them."""
    root: Member | None = None
    """The user's model, if the graph holds copies of its layers."""
    members: dict[int, Member] = field(default_factory=dict)
    """By the id of each of the user's layers, and of its copy."""
    ports: dict[Member, Port] = field(default_factory=dict)
    losses: list[Loss] = field(default_factory=list)
    loss_nodes: list[Node] = field(default_factory=list)
    """The calls without weights that only `losses` need. Passes and placement leave them alone."""

    @property
    def flat_inputs(self) -> list[Tensor]:
        return keras.tree.flatten(self.inputs)

    @property
    def flat_outputs(self) -> list[Tensor]:
        return keras.tree.flatten(self.outputs)

    def note(self, layer: str, text: str) -> None:
        if Note(layer, text) not in self.notes:
            self.notes.append(Note(layer, text))

    def note_float(self, layer: str, text: str) -> None:
        """A note that says why the layer stays float."""
        self.reasons.setdefault(layer, text)
        self.note(layer, text)

    def warn_of_notes(self, heading: str, *further: Note) -> None:
        layers = defaultdict(list)
        for note in (*self.notes, *further):
            layers[note.text].append(note.layer)
        lines = [
            f"  {name}: {text}"
            for text, names in layers.items()
            for name in (names if len(names) < 4 else [listed(names)])
        ]
        if lines:
            warn("\n".join([f"{heading}:", *lines]))

    def claim(self, layer: object, *wishes: str) -> str:
        """The first wish that is free or already this layer's, or else the last with a number."""
        numbered = (f"{wishes[-1]}_{number}" for number in itertools.count(1))
        return next(name for name in itertools.chain(wishes, numbered) if self.names.setdefault(name, layer) is layer)

    def add(self, layer: keras.Layer, *args: Any, of: Node, part: str | None = None, **kwargs: Any) -> Any:
        """Appends a call that stands for the node `of`, or for a named part of it."""
        # Of a shared layer's calls, the first to be replaced gets the name.
        if part is None and self.names.get(of.name, of.layer) is of.layer:
            self.names[of.name] = layer
        name = layer.name = self.claim(layer, of.name if part is None else f"{of.name}_{part}")
        self.origins[name] = self.origins.get(of.name, (of.name, type(unwrapped(of.layer)).__name__))
        outputs = layer(*args, **kwargs)
        site, member = of.site | site_of(layer, name), self.members.get(id(layer), of.member)
        self.nodes.append(Node(layer, name, args, kwargs, keras.tree.flatten(outputs), site, member=member))
        return outputs

    def rewrite(self, replace: Callable[[Node], Any]) -> None:
        """Visits each node in order. `replace` returns None to keep it, or adds nodes and returns new outputs."""
        nodes, self.nodes = self.nodes, []
        moved: dict[Tensor, Tensor] = {}
        for node in nodes:
            node.args, node.kwargs = substitute((node.args, node.kwargs), moved)
            outputs = node.outputs
            if (replacement := replace(node)) is None:
                self.nodes.append(node)
            else:
                moved.update(zip(outputs, keras.tree.flatten(replacement), strict=True))
        if moved:
            self.move(moved)

    def move(self, moved: Mapping[Tensor, Any]) -> None:
        """Has the outputs, ports and losses follow their tensors."""
        self.outputs = substitute(self.outputs, moved)
        self.ports = {member: Port(*substitute(list(port), moved)) for member, port in self.ports.items()}
        for loss in self.losses:
            loss.results, loss.terms = substitute([loss.results, loss.terms], moved)
        for node in self.loss_nodes:
            node.args, node.kwargs = substitute((node.args, node.kwargs), moved)

    def read_by_losses(self) -> set[Tensor]:
        """The tensors that a loss term is computed from."""
        terms = (x for loss in self.losses for x in (loss.results if loss.regularizer else loss.terms))
        return {*terms, *(x for node in self.loss_nodes for x in node.inputs)}

    def exposed(self) -> set[Tensor]:
        """The tensors whose values must stay the float model's: those of losses, and those between nested models."""
        edges = [port for member, port in self.ports.items() if member.is_model]
        return self.read_by_losses() | set(tensors_in(edges))

    def needed_for(self, tensors: Iterable[Tensor]) -> list[Node]:
        """The calls that these depend on, in running order."""
        wanted, needed = set(tensors), []
        for node in reversed(self.nodes):
            if not wanted.isdisjoint(node.outputs):
                wanted.update(node.inputs)
                needed.append(node)
        return needed[::-1]

    def drop_idle_layers(self) -> None:
        """Takes out the calls that only keep a place in the Keras model."""
        self.rewrite(lambda node: node.inputs[0] if isinstance(node.layer, Smoothing) and node.layer.is_idle else None)

    def consumers(self) -> dict[Tensor, list[Node | None]]:
        """The nodes that read each tensor. None stands for the model's output."""
        readers: dict[Tensor, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for tensor in node.inputs:
                readers[tensor].append(node)
        for tensor in self.flat_outputs:
            readers[tensor].append(None)
        return readers

    def followers(self) -> dict[Node, Node]:
        """For each node whose one output has one reader, that reader."""
        readers = self.consumers()
        found = {node: readers[node.outputs[0]] for node in self.nodes if len(node.outputs) == 1}
        return {node: only[0] for node, only in found.items() if len(only) == 1 and only[0] is not None}

    def run(self, inputs: Iterable[Any], runner: Runner = Node.run) -> list[tf.Tensor]:
        """Computes the flat outputs from flat inputs, real or symbolic. `runner` stands in for each call."""
        tensors = (tf.convert_to_tensor(x) if isinstance(x, np.ndarray) else x for x in inputs)
        values = dict(zip(self.flat_inputs, tensors, strict=True))
        last_reader = {tensor: readers[-1] for tensor, readers in self.consumers().items() if readers}
        for node in self.nodes:
            args, kwargs = substitute((node.args, node.kwargs), values)
            outputs = runner(node, args, kwargs)
            values.update(zip(node.outputs, keras.tree.flatten(outputs), strict=True))
            for tensor in node.inputs:
                if last_reader[tensor] is node:
                    values.pop(tensor, None)
        return [values[tensor] for tensor in self.flat_outputs]


def site_of(layer: keras.Layer, *names: str) -> Site:
    """Without the family, which the parts of a layer do not inherit."""
    classes = [cls.__name__ for cls in type(layer).__mro__ if issubclass(cls, keras.Layer)]
    return Site(frozenset(names), frozenset([*classes, getattr(layer, "kind", classes[0])]))


def scope_name(name: str) -> str:
    """Keras opens a scope with each layer's name, and a TensorFlow graph takes no spaces or accents there."""
    return re.sub(r"[^\w./>-]", "_", name, flags=re.ASCII)


def tensors_in(structure: Any) -> list[Tensor]:
    """The symbolic tensors among nested arguments, flat."""
    return [x for x in keras.tree.flatten(structure) if isinstance(x, keras.KerasTensor)]


def is_float(tensor: Tensor) -> bool:
    """Whether it has any floating-point type."""
    return "float" in tensor.dtype


def like(tensor: Tensor) -> Tensor:
    """A new tensor of the same shape and type."""
    return keras.KerasTensor(tensor.shape, tensor.dtype)


def substitute(structure: Any, values: Mapping[Tensor, Any]) -> Any:
    """Replaces the tensors that `values` has. Unlike `keras.tree`, it reaches into slices."""
    if isinstance(structure, keras.KerasTensor):
        return values.get(structure, structure)
    if isinstance(structure, slice):
        return slice(*substitute([structure.start, structure.stop, structure.step], values))
    if isinstance(structure, dict):
        return {key: substitute(item, values) for key, item in structure.items()}
    if isinstance(structure, list | tuple) and not isinstance(structure, BeforeNorm):
        items = [substitute(item, values) for item in structure]
        return tuple(items) if isinstance(structure, tuple) else items
    return structure


def output_names(graph: Graph) -> list[str]:
    """The names that exported files use: a dict's keys, else the last layers' names."""
    is_flat_dict = isinstance(graph.outputs, dict) and len(graph.outputs) == len(graph.output_names)
    if not is_flat_dict:
        return graph.output_names
    return [str(path[0]) for path, _ in keras.tree.flatten_with_path(graph.outputs)]
