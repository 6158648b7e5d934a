"""What `get_layer` returns for a layer of the float model."""

import inspect
import math
from collections.abc import Callable
from typing import Any, Protocol

import keras
import numpy as np

from tfquant import _internals
from tfquant.errors import TfquantError
from tfquant.graph.members import Member
from tfquant.layers import QuantizeWrapper, TiedTable
from tfquant.model.cutting import leaves_of
from tfquant.model.outline import map_leaves


class Owner(Protocol):
    """What a counterpart needs of its model."""

    def view_of(self, member: Member) -> Any: ...

    def tensors_of(self, member: Member, side: str) -> Any: ...

    def part_for(self, member: Member) -> keras.Model: ...

    def set_trainable(self, member: Member, trainable: bool) -> None: ...


class Counterpart:
    """Stands for one layer of the float model, whether that is now wrapped, folded, fused, split or opened.

    It is an instance of the layer's class, and has its attributes and methods.
    """

    _member: Member
    _owner: Owner

    def __init__(self, member: Member, owner: Owner) -> None:
        vars(self).update(_member=member, _owner=owner, name=member.name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Scripts pick layers with `isinstance`."""
        return self._member.cls or keras.Layer

    @property
    def trainable(self) -> bool:
        return self._member.body.trainable if self._member.body else self._member.trainable

    @property
    def input(self) -> Any:
        return self._owner.tensors_of(self._member, "inputs")

    @property
    def output(self) -> Any:
        """What the float layer's was, rounded."""
        return self._owner.tensors_of(self._member, "outputs")

    @property
    def weights(self) -> list[keras.Variable]:
        """Those that the float layer has, in its order, and any adapters. Ranges are not among them."""
        return weights_under(self._member)

    @property
    def trainable_weights(self) -> list[keras.Variable]:
        return [variable for variable in self.weights if variable.trainable and self.trainable]

    @property
    def non_trainable_weights(self) -> list[keras.Variable]:
        return [variable for variable in self.weights if not (variable.trainable and self.trainable)]

    variables, trainable_variables, non_trainable_variables = weights, trainable_weights, non_trainable_weights
    built = True

    def get_weights(self) -> list[np.ndarray]:
        return [np.asarray(x) for x in ([self._tied.embeddings] if self._tied else self.weights)]

    def set_weights(self, weights: list[np.ndarray]) -> None:
        if self._tied:
            weights = [np.transpose(table / self._tied.gain.numpy()) for table in weights]
        for variable, value in zip(self.weights, weights, strict=True):
            # A kernel that became a matrix takes the float layer's shape too.
            variable.assign(np.reshape(value, variable.shape) if np.ndim(value) > variable.ndim else value)

    def count_params(self) -> int:
        return sum(math.prod(variable.shape) for variable in self.weights)

    def __call__(self, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        """Runs the layer as the model calls it, on other tensors."""
        tensors = [x for x in keras.tree.flatten([args, kwargs]) if hasattr(x, "shape")]
        part = self._owner.part_for(self._member)
        if len(tensors) != len(part.inputs):
            tensors = list({id(x): x for x in tensors}.values())  # As in self-attention.
        return part(keras.tree.pack_sequence_as(part.input, tensors), training=training)

    def __getattr__(self, name: str) -> Any:
        member = self._member
        if name == "embeddings" and self._tied:
            return self._tied.embeddings
        own = member.attributes.get(name, member.attributes.get(f"_{name}"))
        # The layers and variables in it are those of the graph. Any other value may have changed in its body.
        if any(isinstance(leaf, Member | keras.Variable) for leaf in leaves_of(own)) and not self._is_adapted:
            return viewed(own, self._owner.view_of)
        is_copy = member.body is not None and type(member.body) is member.cls
        if is_copy and hasattr(member.body, name) and name != "get_config":
            return getattr(member.body, name)
        if name in member.attributes and not name.startswith("lora"):
            return member.attributes[name]
        for holder in filter(None, [member.body, *member.calls]):
            if hasattr(holder, name) and (holder is member.body or isinstance(holder, QuantizeWrapper)):
                return getattr(holder, name)
        return self._from_class(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "trainable":
            self._owner.set_trainable(self._member, bool(value))
        elif self._member.body is not None:
            setattr(self._member.body, name, value)
        else:
            raise TfquantError(
                f"{self.name!r} is fused into other layers, so its {name} cannot change. Set it before quantizing."
            )

    def __repr__(self) -> str:
        return f"<quantized {self._member.kind.rpartition('>')[2]} name={self.name}>"

    @property
    def _tied(self) -> TiedTable | None:
        """For a table whose variable is now its head's kernel."""
        return next((layer for layer in self._member.calls if isinstance(layer, TiedTable)), None)

    @property
    def _is_adapted(self) -> bool:
        return getattr(self._member.body, "lora_enabled", False)

    def _from_class(self, name: str) -> Any:
        """A method or property of a block that was opened."""
        found = inspect.getattr_static(self._member.cls, name, None) if self._member.cls else None
        if found is None or name.startswith("__"):
            raise AttributeError(f"The quantized layer {self.name!r} has no attribute {name!r}.")
        return found.__get__(self) if hasattr(found, "__get__") else found


def viewed(value: Any, view_of: Callable[[Member], Any]) -> Any:
    """An attribute's value as the owner sees it."""
    return map_leaves(lambda leaf: view_of(leaf) if isinstance(leaf, Member) else leaf, value)


def weights_under(member: Member) -> list[keras.Variable]:
    """Its own and those of its layers, each once."""
    adapters = [x for x in _internals.own_variables(member.body) if x.name.startswith("lora_")] if member.body else []
    found = [*member.variables, *adapters, *(x for inner in member.layers for x in weights_under(inner))]
    return list({id(variable): variable for variable in found}.values())
