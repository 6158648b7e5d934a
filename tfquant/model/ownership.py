"""How a quantized model shows its float model's names, parts and attributes, and gets its class's methods."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfquant import _internals
from tfquant.graph import read_record
from tfquant.graph.members import Member, members_in
from tfquant.model.counterpart import Counterpart, viewed
from tfquant.model.cutting import as_in_float, leaves_of
from tfquant.model.outline import Outline, map_leaves
from tfquant.model.summary import print_summary


class Owned:
    """For a flat Functional model. Keras's own code, which saves and clones it, goes on seeing the flat layers.

    A model from an earlier format version has no outline, and shows everyone the flat layers.
    """

    name: str
    _outline: Outline | None = None

    def adopt(self, outline: Outline) -> None:
        """Makes this the model that `outline` describes."""
        root = outline.root
        if root.cls and not root.cls.__module__.startswith("keras."):
            base: type = type(self)
            self.__class__ = _mixed(base, root.cls)
        for name, value in root.attributes.items():
            is_in_graph = any(members_in(value)) or (isinstance(value, keras.Variable) and self._has(value))
            if not is_in_graph and name not in vars(self):
                setattr(self, name, value)  # Keras then tracks a metric, or a layer that only training uses.
        # Last, since TensorFlow skips setting an attribute that `__getattr__` finds already.
        vars(self)["_outline"] = outline

    @property
    def layers(self) -> list[Any]:
        if self._outline is None or _internals.is_called_by_keras():
            return _internals.flat_layers(self)
        return list(map(self.view_of, self._outline.root.layers))

    def get_layer(self, name: str | None = None, index: int | None = None) -> Any:
        """The counterpart of what the float model returns."""
        layers = self.layers
        if (name is None) == (index is None):
            raise ValueError("Provide either a layer name or a layer index to `get_layer`.")
        if index is not None:
            return layers[index]
        for layer in (*layers, *_internals.flat_layers(self)):
            if layer.name == name:
                return layer
        raise ValueError(f"No such layer: {name}. Existing layers are: {[layer.name for layer in layers]}.")

    def summary(self, *args: Any, **kwargs: Any) -> None:
        """As in Keras, with the float model's rows and the formats that each has got."""
        if self._outline is None:
            keras.Model.summary(self, *args, **kwargs)
        else:
            print_summary(self._outline, *args, **kwargs)

    @property
    def trainable(self) -> bool:
        return keras.Layer.trainable.fget(self) if self._outline is None else self._outline.root.trainable

    @trainable.setter
    def trainable(self, value: bool) -> None:
        outline = self._outline
        if outline is None or outline.root is outline.whole:  # A part also calls the quantizer of the layer before it.
            keras.Layer.trainable.fset(self, value)
        if outline is not None:
            outline.set_trainable(outline.root, bool(value))

    def set_trainable(self, member: Member, trainable: bool) -> None:
        assert self._outline
        self._outline.set_trainable(member, trainable)

    def view_of(self, member: Member) -> Any:
        """A quantized model for a nested model, and a `Counterpart` for a layer."""
        outline = self._outline
        assert outline
        if member is outline.root:
            return self
        if member.is_model and member in outline.ports:
            return self.part_for(member)
        return self._cached((member, "counterpart"), lambda: Counterpart(member, self))

    def part_for(self, member: Member) -> keras.Model:
        """The member's calls as a model that shares its layers with this one."""
        return self._cached((member, "part"), functools.partial(self._make_part, member))

    def tensors_of(self, member: Member, side: str) -> Any:
        """The member's "inputs" or "outputs" in this model's graph."""
        assert self._outline
        tensors = getattr(self._outline.ports.get(member), side, None)
        if any(leaf is None for leaf in leaves_of(tensors)):
            raise AttributeError(f"{member.name!r} lies inside another layer, so the model's graph lacks its {side}.")
        gains = read_record(self).gains
        return self._cached((member, side), lambda: map_leaves(lambda x: as_in_float(x, gains), tensors))

    def __getattr__(self, name: str) -> Any:
        attributes = self._outline.root.attributes if self._outline else {}
        # A property, such as a task's `backbone`, is gone if the model was opened without its class.
        for key in (name, f"_{name}"):
            if key in attributes:
                return viewed(attributes[key], self.view_of)
        raise AttributeError(f"The quantized model has no attribute {name!r}.")

    def __dir__(self) -> list[str]:
        """Keras saves what it finds behind any attribute, and the class's properties lead to parts."""
        names = list(super().__dir__())
        if self._outline is None or not self._outline.root.cls or not _internals.is_called_by_keras():
            return names
        own, base = self._outline.root.cls, type(self).__base__
        return [name for name in names if hasattr(base, name) or not isinstance(getattr(own, name, None), property)]

    def _flatten_layers(self, include_self: bool = True, recursive: bool = True) -> list[Any]:
        """KerasHub picks the layers for LoRA from this."""
        if self._outline is None or _internals.is_called_by_keras():
            return keras.Layer._flatten_layers(self, include_self, recursive)
        root = self._outline.root
        members = root.tree()[1:] if recursive else root.layers
        return [self] * include_self + list(map(self.view_of, members))

    def _current_outline(self) -> Outline | None:
        """With the values that the owner has given the attributes since."""
        if self._outline:
            attributes = self._outline.root.attributes
            attributes.update({name: vars(self)[name] for name in attributes.keys() & vars(self).keys()})
        return self._outline

    def _has(self, variable: keras.Variable) -> bool:
        return any(variable is each for layer in _internals.flat_layers(self) for each in layer.weights)

    def _cached(self, key: tuple[Member, str], make: Callable[[], Any]) -> Any:
        assert self._outline
        if key not in self._outline.views:
            with tf.init_scope():  # A `train_step` asks for a part while it is being traced.
                self._outline.views[key] = make()
        return self._outline.views[key]

    def _make_part(self, member: Member) -> keras.Model:
        raise NotImplementedError


@functools.cache
def _mixed(base: type, own: type) -> type:
    """A class with the methods of both. Files name it as they name `base`, so they open without the other."""
    namespace = {"__module__": base.__module__, "__new__": lambda cls, *args, **kwargs: base(*args, **kwargs)}
    return type(base.__name__, (base, own), namespace)
