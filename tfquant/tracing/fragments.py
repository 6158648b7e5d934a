"""Cutting `Fragment` layers out of a recorded TensorFlow graph."""

import inspect
import json
from collections.abc import Collection, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfquant import _internals
from tfquant.layers.arguments import encode
from tfquant.layers.fragment import HALF_FLOATS, OPERATIONS, Fragment, describe_weight
from tfquant.tracing.recording import Call, Opaque, Recording

_LAYOUTS = ("Transpose", "Reshape", "ExpandDims", "Squeeze", "Cast")
_LOOKUPS = ("GatherV2", "Slice", "StridedSlice", "AddV2", "BroadcastTo")


def is_matrix(variable: keras.Variable) -> bool:
    """Whether a weight is more than a bias, a scale or a class token."""
    return sum(size > 1 for size in variable.shape) > 1


def source_of(x: tf.Tensor, recording: Recording) -> tf.Tensor:
    """The tensor behind any identities."""
    while x.op.type in ("Identity", "IdentityN", "EnsureShape") and x.op not in recording.calls:
        # TensorFlow's SiLU has a gradient of its own only to save memory.
        if x.op.type == "IdentityN" and "Sigmoid" not in {each.op.type for each in x.op.inputs[0].op.inputs}:
            raise Opaque("it has a custom gradient")
        x = x.op.inputs[x.value_index]
    return x


def operands(operation: tf.Operation, recording: Recording) -> list[tf.Tensor]:
    """The tensors that the operation really reads."""
    return [source_of(x, recording) for x in operation.inputs]


def arguments_of(operation: tf.Operation, inputs: Sequence[object]) -> dict[str, Any]:
    """The keywords with which `tf.raw_ops` repeats an operation on other inputs."""
    arguments: dict[str, Any] = {}
    pending = list(inputs)
    for argument in operation.op_def.input_arg:
        count = operation.get_attr(argument.number_attr) if argument.number_attr else None
        arguments[argument.name] = pending.pop(0) if count is None else [pending.pop(0) for _ in range(count)]
    # Python's names for the inputs are not always the definition's, but they come first and in order.
    names = [name for name in inspect.signature(getattr(tf.raw_ops, operation.type)).parameters if name != "name"]
    attributes = {name: operation.get_attr(name) for name in names[len(arguments) :]}
    attributes = {name: value.decode() if isinstance(value, bytes) else value for name, value in attributes.items()}
    return dict(zip(names, arguments.values(), strict=False)) | attributes


class Fragments:
    """Makes the `Fragment` layers of one recording. Those in `made` are used again."""

    def __init__(self, block: keras.Layer, recording: Recording, made: dict[object, keras.Layer]) -> None:
        self.block, self.recording, self.made = block, recording, made
        self.notes: list[str] = []
        self.captured = {inner.op: outer for outer, inner in recording.graph.captures}
        tables = [layer for layer in _internals.all_layers(block) if isinstance(layer, keras.layers.Embedding)]
        owners = [block, *tables]
        self.readable = {id(variable) for layer in owners for variable in _internals.own_variables(layer)}

    def variable_behind(self, x: tf.Tensor) -> keras.Variable | None:
        """The weight that this tensor is, in some layout."""
        while x.op.type in _LAYOUTS and x.op not in self.recording.calls and x.shape.is_fully_defined():
            x = operands(x.op, self.recording)[0]
        variable = self.recording.variables.get(x.op)
        if variable is not None and id(variable) not in self.readable:
            raise Opaque("it reads the weights of another layer")
        return variable

    def value_of(self, x: tf.Tensor) -> np.ndarray:
        """The values of a tensor that has a `variable_behind`."""
        if x.op in self.recording.variables:
            return self.recording.variables[x.op].numpy()
        source, *others = operands(x.op, self.recording)
        value = self.value_of(source)
        return value.transpose(tf.get_static_value(others[0])) if x.op.type == "Transpose" else value.reshape(x.shape)

    def call_for(self, end: tf.Operation, stops: Collection[tf.Operation], moved: list[tf.Tensor]) -> Call:
        """The call of a fragment that computes `end` from the outputs of `stops`. `moved` are its leading tensors."""
        tensors, placeholders = {x.name: x for x in moved}, {}
        steps: dict[tf.Operation, None] = {}
        moved_count = len(tensors)

        def visit(operation: tf.Operation) -> None:
            if operation in self.recording.variables:
                placeholders[operation] = self.variable_behind(operation.outputs[0])
                return
            for x in operands(operation, self.recording):
                if x.op in stops:
                    tensors[x.name] = x
                elif x.op not in steps:
                    visit(x.op)
            steps[operation] = None

        visit(end)
        # Keras wants an input for every call.
        inputs = list(tensors.values()) or self.recording.inputs[:1]
        everything = [*inputs, *(y for operation in (*placeholders, *steps) for y in operation.outputs)]
        numbers = {x.name: number for number, x in enumerate(everything)}
        entries = [describe_weight(v, self._is_table(op.outputs[0])) for op, v in placeholders.items()]
        parts = {
            "weights": entries,
            "steps": [self._step(operation, numbers) for operation in steps],
            "outputs": [[numbers[y.name], y.shape.as_list(), y.dtype.name] for y in end.outputs],
            "moved": moved_count,
        }
        for variable, entry in zip(placeholders.values(), entries, strict=True):
            if variable is not None and is_matrix(variable) and not entry["table"]:
                self.notes.append(f"its weight {variable.name!r} stays float, since it is no table and no plain kernel")
        weights, spec = list(placeholders.values()), json.dumps(parts)
        dtype = next((x.dtype.name for x in everything if x.dtype.name in HALF_FLOATS), "float32")
        name = f"{self.block.name}_{end.type.lower()}"
        layer = Fragment(spec, weights, dtype=dtype, name=name.removesuffix("v2"))
        layer = self.made.setdefault((spec, *map(id, weights)), layer) if weights else layer
        return Call(layer, (inputs,), {}, list(end.outputs))

    def _step(self, operation: tf.Operation, numbers: dict[str, int]) -> tuple[str, dict[str, object]]:
        if operation.type == "Const" or operation in self.captured:
            value = self.captured.get(operation, operation.outputs[0])
            if not (value.dtype.is_numeric or value.dtype.is_bool):
                raise Opaque("it uses text or TensorFlow's own variables")
            return "Const", {"value": encode(np.asarray(tf.get_static_value(value)), [])}
        if operation.type not in OPERATIONS:
            raise Opaque(f"it uses TensorFlow's {operation.type}")
        references = [{"tensor": numbers[x.name]} for x in operands(operation, self.recording)]
        arguments = arguments_of(operation, references)
        count = len(operation.op_def.input_arg)
        return operation.type, {k: v if i < count else encode(v, []) for i, (k, v) in enumerate(arguments.items())}

    def _is_table(self, x: tf.Tensor) -> bool:
        """Whether a weight has rows that are only looked up or added, as those of a position embedding are."""
        if x.shape.rank < 2 or min(x.shape[-2:]) == 1 or not x.dtype.is_floating:
            return False
        return all(op.type in (*_LOOKUPS, *_LAYOUTS, "Shape", "Identity") for op in x.consumers())
