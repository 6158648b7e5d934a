"""From a Keras model to a flat graph."""

import inspect
from dataclasses import dataclass, field, replace
from typing import Any

import keras
import tensorflow as tf

from tfquant import _internals
from tfquant.errors import TfquantError
from tfquant.graph import Annotations, Record, annotate, read_record
from tfquant.graph.graph import RENAMED, Graph, Loss, Node, Tensor, is_float, like, site_of, substitute, tensors_in
from tfquant.graph.members import Member
from tfquant.layers import Operation, Regroup
from tfquant.layers.losses import AddLoss
from tfquant.layers.masks import PutMask
from tfquant.recipe import Site
from tfquant.registry import computes_as, config_for, registered_class
from tfquant.tracing.copying import Copier
from tfquant.tracing.fragments import is_matrix
from tfquant.tracing.inputs import inputs_for, named_like
from tfquant.tracing.lifting import Opened
from tfquant.tracing.members import finish_members, port_for, register_members
from tfquant.tracing.opening import calls_in, open_by_recording, open_symbolically
from tfquant.tracing.recording import Opaque, output_masks

# Far above any real model, and within Python's limit on recursion.
MAX_NESTING = 32

# Activations become layers, so that one set of configs and passes covers them.
_ACTIVATIONS = {"Relu": "relu", "Relu6": "relu6", "Sigmoid": "sigmoid", "Tanh": "tanh", "Silu": "silu"}


def trace(model: keras.Model, example: Any = None, *, copier: Copier | None = None) -> Graph:
    """Flattens a model, nested ones included.

    With a `copier`, the graph holds copies, and subclassed models and custom blocks are opened too. Without,
    it holds the model's own layers and must not be replayed. `example` is a batch, for a model that does not
    declare its inputs.
    """
    functional, original = _internals.functional_of(model), model
    if functional is not None:
        inputs, outputs = _internals.interface_of(functional)
        graph = Graph(model.name, keras.tree.map_structure(named_like, inputs))
        names = list(functional.output_names)
        graph.names.update(
            {layer.name: (copier or _same)(layer) for layer in _internals.flat_layers(functional) if _is_leaf(layer)}
        )
    else:
        graph = Graph(model.name, inputs_for(model, example))
        model = (copier or _same)(model)
        outputs = model(graph.inputs)
        names = list(outputs) if isinstance(outputs, dict) else []
        count = len(keras.tree.flatten(outputs))
        names = sorted(names) if len(names) == count else [f"output_{index}" for index in range(count)]
    graph.names.update({tensor.name: tensor for tensor in graph.flat_inputs})

    tracer = _Tracer(graph, copier, bool(copier) and any(map(_makes_masks, _internals.all_layers(model))))
    if copier:
        register_members(graph, original)
    scope = _Scope("", Site(), is_opened=functional is not None and _makes_its_layers(model), member=graph.root)
    if functional is not None:
        results = tracer.inline(calls_in(functional), graph.flat_inputs, scope)
    else:
        results = tracer.call(model, (graph.inputs,), {}, keras.tree.flatten(outputs), scope)
    graph.outputs = keras.tree.pack_sequence_as(outputs, results)
    graph.output_names = [
        name if name not in names[:index] else graph.claim(object(), name) for index, name in enumerate(names)
    ]
    if copier:
        finish_members(graph, original, copier, tracer.top_level)
    graph.drop_idle_layers()
    _set_losses_aside(graph)
    return graph


def trace_quantized(model: keras.Model, example: Any = None) -> tuple[Annotations, Record]:
    """The annotated graph of a quantized model's own layers, and what the model remembers."""
    record = read_record(model)
    return annotate(record.restore(trace(model, example))), record


@dataclass(frozen=True)
class _Scope:
    """Where in the user's model the tracer is."""

    name: str
    site: Site
    training: bool | None = None
    depth: int = 0
    is_opened: bool = False
    """Whether this is inside a block or a model that makes its own layers, so that files need not name them."""
    member: Member | None = None

    def enter(self, layer: keras.Layer, kwargs: dict[str, Any]) -> "_Scope":
        if self.depth >= MAX_NESTING:
            raise TfquantError(f"Models are nested more than {MAX_NESTING} deep at {layer.name!r}. Flatten them.")
        name = f"{self.name}_{layer.name}".lstrip("_")
        site = self.site | site_of(layer, layer.name)
        is_opened = self.is_opened or _makes_its_layers(layer)
        return _Scope(name, site, kwargs.get("training"), self.depth + 1, is_opened, self.member)


@dataclass
class _Tracer:
    graph: Graph
    copier: Copier | None
    masked: bool
    """Whether any layer may make a Keras mask."""
    masks: dict[Tensor, tf.TensorSpec] = field(default_factory=dict)
    made: dict[object, keras.Layer] = field(default_factory=dict)
    opened_classes: set[type] = field(default_factory=set)
    top_level: dict[Tensor, Tensor] = field(default_factory=dict)
    """The graph's tensor for each of a Functional model's own."""
    nesting: Any = None
    """The structure of the outputs of the block that was opened last."""

    def inline(self, opened: Opened, inputs: list[Tensor], scope: _Scope) -> list[Tensor]:
        values = dict(zip(opened.inputs, inputs, strict=True))
        for operation, args, kwargs, outputs in opened.calls:
            args, kwargs = substitute((args, kwargs), values)
            if not isinstance(operation, keras.Layer):
                operation, args, kwargs = _as_layer(operation, args, kwargs)
            values.update(zip(outputs, self.call(operation, args, kwargs, outputs, scope), strict=True))
        results, self.nesting = [values[tensor] for tensor in opened.outputs], opened.nesting
        if opened.losses:
            terms = [values[tensor] for tensor in opened.losses]
            self.graph.losses.append(Loss(results, terms, opened.when))
        if not scope.depth:
            self.top_level = values
        return results

    def call(
        self, layer: keras.Layer, args: tuple, kwargs: dict[str, Any], outputs: list[Tensor], scope: _Scope
    ) -> list[Tensor]:
        # `base(x, training=False)` holds for everything inside `base`; None must not hide what `fit` passes.
        kwargs = {key: value for key, value in kwargs.items() if not _is_unset(value)}
        if not args:
            args = (kwargs.pop(next(iter(inspect.signature(layer.call).parameters))),)
        if scope.training is not None and _takes(layer, "training"):
            kwargs.setdefault("training", scope.training)

        member = self.graph.members.get(id(self.copier.original(layer))) if self.copier else None
        scope = replace(scope, member=member or scope.member)
        results, nesting = self._inside(layer, args, kwargs, outputs, scope), self.nesting
        if results is None:
            results, nesting = self._whole(layer, args, kwargs, outputs, scope), None
        elif layer.activity_regularizer:
            self.graph.losses += [Loss([y], [], regularizer=layer.activity_regularizer) for y in results]
        if member:
            self.graph.ports.setdefault(member, port_for(args, kwargs, results, nesting))
        return results

    def _inside(
        self, layer: keras.Layer, args: tuple, kwargs: dict[str, Any], outputs: list[Tensor], scope: _Scope
    ) -> list[Tensor] | None:
        """Adds the calls that the layer makes, if it can be opened."""
        functional = _internals.functional_of(layer)
        if functional is not None and (inputs := _match_inputs(functional, args, kwargs)):
            return self.inline(calls_in(functional), inputs, scope.enter(layer, kwargs))
        return self._open(self.copier(layer), args, kwargs, outputs, scope) if self.copier else None

    def _whole(
        self, layer: keras.Layer, args: tuple, kwargs: dict[str, Any], outputs: list[Tensor], scope: _Scope
    ) -> list[Tensor]:
        copy = (self.copier or _same)(layer)
        wish = layer.name if self.copier else layer.name.removesuffix(RENAMED)
        name = self.graph.claim(copy, wish, f"{scope.name}_{wish}".lstrip("_")) if self.copier else wish
        site = scope.site | site_of(layer, wish, name) | _site_inside(layer)
        node = Node(copy, name, args, kwargs, [like(y) for y in outputs], site, member=scope.member)
        self.graph.nodes.append(node)
        if self.copier and (self.masked or self.masks or isinstance(layer, PutMask)):
            found = zip(node.outputs, output_masks(copy, args, kwargs, self.masks), strict=False)
            self.masks |= {y: mask for y, mask in found if mask is not None}
        return node.outputs

    def _open(
        self, layer: keras.Layer, args: tuple, kwargs: dict[str, Any], outputs: list[Tensor], scope: _Scope
    ) -> list[Tensor] | None:
        if computes_as(layer, keras.layers.TimeDistributed):
            return self._distribute(layer, args[0], outputs[0], scope.enter(layer, kwargs))
        tensors = list(dict.fromkeys(tensors_in([args, kwargs])))
        is_unknown, is_block = registered_class(layer) is None, bool(_internals.sublayers(layer))
        has_masks = any(x in self.masks for x in tensors) or any(map(_makes_masks, _internals.all_layers(layer)))
        ways = []
        if not has_masks and ((is_unknown and is_block) or computes_as(layer, keras.layers.Lambda)):
            ways.append(lambda: open_symbolically(layer, args, kwargs))
        # A small layer of the user's stays whole, so that they can register it, unless blocks are made of it.
        has_matrix = any(map(is_matrix, layer.weights))
        is_part = scope.is_opened or type(layer) in self.opened_classes
        if (is_unknown and (is_block or has_matrix or is_part)) or _is_other_attention(layer):
            ways.append(lambda: open_by_recording(layer, args, kwargs, self.masks, self.made))
        reason = None
        for way in ways:
            try:
                if len((opened := way()).outputs) != len(outputs):
                    raise Opaque("it returns other outputs than it declares")
            except Opaque as error:
                reason = str(error)
            else:
                self.opened_classes.add(type(layer))
                for text in opened.notes:
                    self.graph.note(layer.name, text)
                return self.inline(opened, tensors, replace(scope.enter(layer, kwargs), is_opened=True))
        if reason:
            what = "only the weights of its known layers are quantized" if is_block else "stays float"
            advice = "Compute with layers and keras.ops alone, or describe it with tfquant.register"
            self.graph.note(layer.name, f"{what}, since {reason}. {advice}")
        return None

    def _distribute(self, layer: keras.Layer, x: Tensor, y: Tensor, scope: _Scope) -> list[Tensor] | None:
        """Runs the inner layer once, with time merged into the batch."""
        if None in (*x.shape[2:], *y.shape[2:]) or (x in self.masks and _takes(layer.layer, "mask")):
            return None
        whole = Node(
            layer, self.graph.claim(layer, layer.name, scope.name), (), {}, [], scope.site, member=scope.member
        )
        merged = self.graph.add(Regroup(0, (-1, *x.shape[2:])), x, x, of=whole, part="merge")
        (result,) = self.call(layer.layer, (merged,), {}, [keras.KerasTensor((None, *y.shape[2:]), y.dtype)], scope)
        y = self.graph.add(Regroup(2, y.shape[2:], keep_mask=True), result, x, of=whole)
        self.masks |= {y: self.masks[x]} if x in self.masks else {}
        self.nesting = None
        return [y]


def _set_losses_aside(graph: Graph) -> None:
    """Takes out of the graph what only losses need. What has weights stays, and is quantized like the rest."""
    if any(isinstance(node.layer, AddLoss) for node in graph.nodes):  # The trace of a quantized model is for inference.
        graph.rewrite(lambda node: node.inputs[0] if isinstance(node.layer, AddLoss) else None)
        graph.nodes = graph.needed_for(graph.flat_outputs)
    needed = {y for node in graph.needed_for(graph.flat_outputs) for y in node.outputs} | set(graph.flat_inputs)
    for member, port in graph.ports.items():
        # Training code may read an output of a nested model that `call` ignores, such as a variance.
        results = tensors_in(port.outputs)
        if member.is_model and not needed.issuperset(results):
            graph.losses.append(Loss(results, [y for y in results if y not in needed], "never"))
    if graph.losses:
        weighted = [y for node in graph.nodes if node.layer.weights for y in node.outputs]
        kept = set(graph.needed_for([*graph.flat_outputs, *weighted]))
        graph.loss_nodes = [node for node in graph.nodes if node not in kept]
        graph.nodes = [node for node in graph.nodes if node in kept]


def _as_layer(operation: keras.Operation, args: tuple, kwargs: dict[str, Any]) -> tuple[keras.Layer, tuple, dict]:
    kind, common = type(operation).__name__, {"name": operation.name, "autocast": False}
    if kind == "ReLU":
        return keras.layers.ReLU(operation.max_value, operation.negative_slope, operation.threshold, **common), args, {}
    if kind == "Softmax" and operation.axis is not None:
        if operation.axis == -1:
            return keras.layers.Activation("softmax", **common), args, {}
        return keras.layers.Softmax(operation.axis, **common), args, {}
    if kind in _ACTIVATIONS:
        return keras.layers.Activation(_ACTIVATIONS[kind], **common), args, {}
    layer, tensors = Operation.lift(operation, args, kwargs)
    return layer, (tensors,), {}


def _match_inputs(model: keras.Function, args: tuple, kwargs: dict[str, Any]) -> list[Tensor] | None:
    """A nested model's inputs in its own order, unless Keras would have to convert them."""
    given = args[0]
    if isinstance(given, dict) and not isinstance(_internals.interface_of(model)[0], dict):
        given = [given.get(tensor.name) for tensor in model.inputs]
    inputs = tensors_in(given)
    if "mask" in kwargs or len(inputs) != len(model.inputs):
        return None
    pairs = zip(inputs, model.inputs, strict=True)
    fits = all(x.ndim == y.ndim and (x.dtype == y.dtype or (is_float(x) and is_float(y))) for x, y in pairs)
    return inputs if fits else None


def _makes_its_layers(model: keras.Layer) -> bool:
    """A subclass that builds its graph in `__init__`."""
    return isinstance(model, _internals.Functional) and type(model) is not _internals.Functional


def _is_leaf(layer: keras.Layer) -> bool:
    return not isinstance(layer, keras.Model | keras.layers.InputLayer)


def _site_inside(layer: keras.Layer) -> Site:
    """Rules for dense layers and convolutions also select a block of them that stays whole."""
    inner = _internals.all_layers(layer) if registered_class(layer) is None else []
    return Site(kinds=frozenset({"dense", "convolution"}) & {config_for(each).family for each in inner})


def _is_unset(argument: object) -> bool:
    """Keras fills in a mask of None for each tensor of a nested input."""
    leaves = keras.tree.flatten(argument)
    return bool(leaves) and all(leaf is None for leaf in leaves)


def _makes_masks(layer: keras.Layer) -> bool:
    is_custom = registered_class(layer) is None and type(layer).compute_mask is not keras.Layer.compute_mask
    return is_custom or getattr(layer, "mask_zero", False) or isinstance(layer, keras.layers.Masking)


def _is_other_attention(layer: keras.Layer) -> bool:
    """Attention that `expand_attention` does not know: a subclass, grouped queries, or the one operation."""
    if registered_class(layer) is keras.layers.MultiHeadAttention:
        return not computes_as(layer, keras.layers.MultiHeadAttention)
    is_operation = isinstance(layer, Operation) and layer.kind == "DotProductAttention"
    return is_operation or registered_class(layer) is keras.layers.GroupQueryAttention


def _takes(layer: keras.Layer, argument: str) -> bool:
    return argument in inspect.signature(layer.call).parameters


def _same(layer: keras.Layer) -> keras.Layer:
    return layer
