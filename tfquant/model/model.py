"""The class of a quantized model."""

import json
from collections.abc import MutableMapping
from typing import Any, TypeVar

import keras
import numpy as np

from tfquant import _internals
from tfquant.errors import TfquantError
from tfquant.files import PathLike
from tfquant.graph import Check, read_record
from tfquant.graph.members import Member
from tfquant.layers.base import serializable
from tfquant.layers.tied import rejoin_tables
from tfquant.model.checkpoints import LAYOUT, adopt_modes, all_or_nothing, check_layout, layout_in_h5, layout_of
from tfquant.model.cutting import cut
from tfquant.model.fitting import Fitting
from tfquant.model.outline import Outline, moved_ports
from tfquant.model.ownership import Owned
from tfquant.model.stored_outline import read_outline, write_outline

Class = TypeVar("Class", bound=type)


def stored_model(cls: Class) -> Class:
    """Registers a model class. An `.h5` file names its model without the package, so that name is registered too."""
    keras.saving.get_custom_objects()[cls.__name__] = cls
    return serializable(cls)


@stored_model
class QuantizedModel(Fitting, Owned, _internals.Functional):
    """A flat Functional model that its owner can use as they used the float one."""

    # What is computed is the graph, whatever the float model's class does in these.
    call = _internals.Functional.call
    build = _internals.Functional.build
    compute_output_spec = _internals.Functional.compute_output_spec
    compute_output_shape = _internals.Functional.compute_output_shape
    get_build_config = _internals.Functional.get_build_config

    def __init__(
        self,
        *args: Any,
        layout: str | None = None,
        outline: str | None = None,
        record: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        rejoin_tables(_internals.flat_layers(self))
        self.record = record
        """For a part, whose layers may not include the one that holds the whole model's."""
        self._loaded_layout: str | None = None
        if outline:
            self.adopt(read_outline(outline, self))

    def compile_from_config(self, config: dict[str, Any]) -> None:
        """The config is that of Keras's own `compile`, which the float model's class may have wrapped."""
        keras.Model.compile(self, **keras.saving.deserialize_keras_object(config))
        if self.optimizer is not None:
            self.optimizer.build(self.trainable_variables)

    def save(self, filepath: PathLike, *args: Any, **kwargs: Any) -> None:
        """As in Keras. An `.h5` file is refused if it could not hold all the weights."""
        in_graph = {id(x) for layer in _internals.flat_layers(self) for x in layer.weights}
        outside = [variable.path for variable in self.weights if id(variable) not in in_graph]
        if outside and str(filepath).endswith((".h5", ".hdf5")):
            raise TfquantError(f"An .h5 file has no place for {outside[0]}, which only training uses. Save as .keras.")
        keras.Model.save(self, filepath, *args, **kwargs)

    def _make_part(self, member: Member) -> keras.Model:
        outline, record = self._outline, read_record(self)
        assert outline
        port, tensors = cut(self, outline, member, record.gains)
        recipe = record.recipe and record.recipe.replace(states={})
        own_record = record._replace(recipe=recipe, columns=(), check=Check(), notes=())
        part = QuantizedModel(*port, name=member.name, record=own_record.to_json() if recipe else None)
        if member.is_model:
            inner = {each: outline.ports[each] for each in member.tree() if each in outline.ports}
            rounded = {tensors[x]: tensors.get(y, tensors[x]) for x, y in outline.rounded.items() if x in tensors}
            part.adopt(Outline(member, moved_ports(inner, tensors), rounded, outline.whole))
        return part

    def load_weights(self, filepath: PathLike, skip_mismatch: bool = False, **kwargs: Any) -> None:
        """As in Keras. If the checkpoint's model was quantized otherwise, the error says how, and nothing changes."""
        if skip_mismatch or kwargs:  # The caller expects the two to differ.
            super().load_weights(filepath, skip_mismatch, **kwargs)
            return
        self._loaded_layout = None
        with all_or_nothing(self):
            try:
                super().load_weights(filepath)
            except ValueError as error:
                check_layout(self, self._loaded_layout or layout_in_h5(filepath), filepath, error)
                raise
            stored = self._loaded_layout or layout_in_h5(filepath)
            check_layout(self, stored, filepath)
        if stored:
            adopt_modes(self, stored)
        if self._outline:
            self._outline.views.clear()  # They may undo other factors of equalization.
        self.train_function = self.test_function = self.predict_function = None

    def save_own_variables(self, store: MutableMapping[str, np.ndarray]) -> None:
        store[LAYOUT] = np.frombuffer(json.dumps(layout_of(self)).encode(), np.uint8)
        for index, variable in enumerate(_internals.own_variables(self)):
            store[str(index)] = variable.numpy()

    def load_own_variables(self, store: MutableMapping[str, np.ndarray]) -> None:
        self._loaded_layout = bytes(np.asarray(store[LAYOUT])).decode() if LAYOUT in store else None
        for index, variable in enumerate(_internals.own_variables(self)):
            variable.assign(store[str(index)])

    def get_config(self) -> dict[str, Any]:
        """Holds the layout too, since an `.h5` model file has no other place for it."""
        outline = self._current_outline()
        own = {LAYOUT: json.dumps(layout_of(self)), "outline": outline and write_outline(outline, self)}
        return {**_internals.Functional.get_config(self), **own, "record": self.record}
