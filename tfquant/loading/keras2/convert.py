"""Walking a `tf_keras` model's graph to build the same graph in Keras 3."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfquant import _internals
from tfquant.errors import TfquantError, summary, warn
from tfquant.loading.keras2 import custom, layers, masks, operations
from tfquant.loading.types import Objects, OldLayer, OldModel


@dataclasses.dataclass
class Step:
    """One call of a Keras 2 layer, and its results in both graphs."""

    layer: OldLayer
    old_inputs: Any
    old_outputs: list[tf.Tensor]
    new_outputs: list[keras.KerasTensor]


@dataclasses.dataclass
class ConvertedModel:
    """A Keras 2 model, its Keras 3 twin, and their calls in pairs."""

    old: OldModel
    new: keras.Model
    steps: list[Step]


class Conversion:
    """What has been converted so far, so that shared layers stay shared."""

    def __init__(self, objects: Objects) -> None:
        self.objects = objects
        self.graphs: dict[OldLayer, ConvertedModel] = {}
        self.remarks: set[str] = set()
        """The warnings that have been given, of those that are about the whole model."""
        self._names: dict[str, str] = {}
        self._made: dict[OldLayer, Callable] = {}
        self._switched: set[keras.Layer] = set()
        """The layers that hand a mask on only because of a switch, which files do not keep."""
        self._masked: dict[OldLayer, tuple[keras.Model, list[keras.KerasTensor | None]]] = {}
        """Nested models with such layers, in a form that takes its masks as inputs; and their first masks."""
        self._twins: list[tuple[OldLayer, keras.Layer]] = []

    def run(self, old: OldModel) -> ConvertedModel:
        parts = (part.name for part in (old, *old.submodules))
        self._names = {name: name for name in parts if "/" not in name}
        self.layer(old, None if _internals.keras2_nodes(old) else custom.input_specs(old))
        for source, target in self._twins:
            try:
                layers.copy_weights(source, target)
            except ValueError as error:
                raise _cannot_convert(source, error) from error
        return self.graphs[old]

    def name(self, old: str) -> str:
        """Keras 3 allows no slash in a name. It becomes an underscore, with a number if that name is taken."""
        if "/" in old and old not in self._names:
            wish, taken = old.replace("/", "_"), set(self._names.values())
            numbered = (f"{wish}_{number}" for number in itertools.count(1))
            self._names[old] = next(name for name in itertools.chain([wish], numbered) if name not in taken)
        return self._names.get(old, old)

    def layer(self, old: OldLayer, specs: Any = None) -> Callable:
        """The Keras 3 counterpart of a layer or model: a layer, or a function of the same arguments."""
        if old not in self._made:
            if hasattr(old, "keras3_layer"):
                new = old.keras3_layer()
                new.name, new.trainable = self.name(old.name), old.trainable
            elif converter := layers.converter_of(old):
                new = converter(old, self)
            else:
                self.graphs[old] = self._graph(old if _internals.keras2_nodes(old) else custom.trace(old, specs))
                new = self.graphs[old].new
                if not old.trainable:
                    new.trainable = False
            self._made[old] = new
        return self._made[old]

    def with_weights(self, old: OldLayer, new: keras.Layer) -> keras.Layer:
        """Returns `new`, which gets the weights of `old` once the graph has built it."""
        self._twins.append((old, new))
        return new

    def pass_masks_through(self, new: keras.Layer) -> None:
        """Recurrent layers and wrappers hand masks on in Keras 2. Some versions of Keras 3 have that switched off."""
        if not new.supports_masking:
            new.supports_masking = True
            if getattr(new, "return_sequences", True):
                self._switched.add(new)

    def _graph(self, old: OldModel, entering: Sequence[keras.KerasTensor | None] = ()) -> ConvertedModel:
        """With the mask that enters at each input, the model takes one list: its inputs, and then those masks."""
        tensors: dict[int, keras.KerasTensor] = {}
        named: set[keras.Operation] = set()
        steps, called_without_masks = [], set()

        def translate(value: Any) -> Any:
            if isinstance(value, tf.Variable):
                raise ValueError("it uses a variable that belongs to no layer")
            if isinstance(value, tf.TensorShape):
                return value.as_list()
            return value.numpy() if isinstance(value, tf.Tensor) else tensors.get(id(value), value)

        for tensor, name in zip(old.inputs, old.input_names, strict=True):
            if not isinstance(tensor.type_spec, tf.TensorSpec) or tensor.shape.rank is None:
                raise TfquantError(f"Input {name!r} is ragged, sparse or of unknown rank. Use a dense input.")
            shape, name = tuple(tensor.shape), self.name(name)
            tensors[id(tensor)] = keras.Input(batch_shape=shape, dtype=tensor.dtype.name, name=name)
        inputs, mask_inputs = [tensors[id(tensor)] for tensor in old.inputs], []
        for x, mask in zip(inputs, entering, strict=False):
            if mask is not None:
                mask_inputs.append(keras.Input(batch_shape=mask.shape, dtype="bool", name=f"{x.name}_mask"))
                _internals.set_mask(x, mask_inputs[-1])
        for node in _internals.keras2_nodes(old):
            if type(node.layer).__name__ in ("AddLoss", "AddMetric"):
                warn(f"{node.layer.name!r} is left out: Keras 3 has no model.add_loss() or model.add_metric().")
                continue
            try:
                args, kwargs = tf.nest.map_structure(translate, (list(node.call_args), dict(node.call_kwargs)))
                outputs = keras.tree.flatten(self._call(node, args, kwargs))
                step = Step(node.layer, node.call_args[:1], tf.nest.flatten(node.outputs), outputs)
                tensors.update(zip(map(id, step.old_outputs), outputs, strict=True))
            except TfquantError:
                raise
            except Exception as error:
                raise _cannot_convert(node.layer, error) from error
            _name_operations(outputs, keras.tree.flatten((args, kwargs)), self.name(node.layer.name), named)
            steps.append(step)
            if node.layer not in self._masked:
                called_without_masks.add(node.layer)
        if not called_without_masks.isdisjoint(self._masked):  # Every call of a nested model needs its new form.
            return self._graph(old, entering)
        try:
            nested, results = _translated((old.input, old.output), tensors)
            new = keras.Model([*inputs, *mask_inputs] if mask_inputs else nested, results, name=self.name(old.name))
        except ValueError as error:
            raise _cannot_convert(old, error) from error
        return ConvertedModel(old, new, steps)

    def _call(self, node: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        old = node.layer
        kind, expected = type(old).__name__, tf.nest.flatten(node.outputs)
        if kind in ("TFOpLambda", "SlicingOpLambda"):
            return operations.call_function(f"tf.{old.symbol}", args, kwargs, expected, self.name(old.name))
        if kind == "TensorFlowOpLayer":
            call = operations.raw_call(old, keras.tree.flatten(args))
            return operations.call_function(*call, expected, self.name(old.name))
        # A recorded `training=None` would override the mode of the model around the layer.
        kwargs = {key: value for key, value in kwargs.items() if value is not None}
        new = self.layer(old, node.call_args[0] if node.call_args else None)
        entering = list(map(_internals.get_mask, keras.tree.flatten(args[:1])))
        is_masked = old in self.graphs and any(mask is not None for mask in entering)
        if is_masked and old not in self._masked and not self._switched.isdisjoint(_internals.all_layers(new)):
            self._masked[old] = self._graph(self.graphs[old].old, entering).new, entering
            _internals.set_own_trainable(self._masked[old][0], old.trainable)
        if old in self._masked:
            new, expected_masks = self._masked[old]
            args = [masks.with_masks(keras.tree.flatten(args[0]), expected_masks), *args[1:]]
        else:
            kwargs = {**masks.mask_arguments(new, args, kwargs), **kwargs}
        outputs = new(*args, **kwargs)
        if any(map(_internals.has_keras2_mask, expected)):
            masks.attach_masks(new, args, kwargs, outputs)
        return outputs


def _translated(structure: Any, tensors: dict[int, keras.KerasTensor]) -> Any:
    """The same nesting of new tensors, in plain containers and with dictionaries in their own order."""
    if isinstance(structure, dict):
        return {key: _translated(value, tensors) for key, value in structure.items()}
    if isinstance(structure, list | tuple):
        items = [_translated(value, tensors) for value in structure]
        return items if isinstance(structure, list) else tuple(items)
    return tensors[id(structure)]


def _name_operations(outputs: list[keras.KerasTensor], inputs: list, name: str, named: set[keras.Operation]) -> None:
    """Names new `keras.ops` nodes after their Keras 2 layer. Left alone, one called "add" could clash with a layer."""
    pending = list(outputs)
    while pending:
        tensor = pending.pop(0)
        operation, sources = _internals.origin(tensor)
        if operation in named or any(tensor is value for value in inputs):
            continue
        if not isinstance(operation, keras.Layer):
            is_result = tensor is outputs[0] and name.startswith(("tf.", "tf_op_layer"))
            operation.name = name if is_result else f"{name}.{len(named)}"
        named.add(operation)
        pending.extend(sources)


def _cannot_convert(old: OldLayer, error: Exception) -> TfquantError:
    return TfquantError(
        f"Cannot convert {old.name!r} ({type(old).__name__}) to Keras 3: {summary(error)}. "
        "Replace it in the Keras 2 model, or rebuild the model in Keras 3 and copy the weights."
    )
