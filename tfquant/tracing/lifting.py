"""From a recording to calls of Keras layers and operations.

What quantization knows, such as a product, a sum or an activation, becomes its Keras form. The operations
between those are gathered into `Fragment` layers.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfquant import _internals
from tfquant.graph.curves import PROBE, activation_with
from tfquant.graph.equations import Equation
from tfquant.graph.graph import Tensor
from tfquant.graph.rewriting import training_options
from tfquant.layers.fragment import ELEMENTWISE, MOVES, run_operation
from tfquant.tracing.fragments import Fragments, arguments_of, operands, source_of
from tfquant.tracing.recording import Call, Opaque, Recording, graph_tensors

_PRODUCTS = ("MatMul", "BatchMatMulV2", "Einsum")
_ARITHMETIC = {"Add": "Add", "AddV2": "Add", "Sub": "Subtract", "Mul": "Multiply"}
_JOINS = ("ConcatV2", "Pack")
_SIZES = ("Shape", "Size", "Rank", "ZerosLike", "OnesLike")


class Opened(NamedTuple):
    """What a layer does, as calls in running order."""

    inputs: list[Tensor]
    calls: list[Call]
    outputs: list[Tensor]
    notes: tuple[str, ...] = ()
    nesting: Any = None
    """The outputs' structure."""
    losses: Sequence[Tensor] = ()
    when: str = "always"
    """When the losses count, as `AddLoss` takes it."""


class _Curve(NamedTuple):
    """The values of an elementwise function of `source`, at `PROBE`."""

    source: tf.Tensor
    values: tf.Tensor


def lift(block: keras.Layer, recording: Recording, made: dict[object, keras.Layer]) -> Opened:
    """`made` holds the new layers that have weights, so that a block which is called twice stays shared."""
    fragments = Fragments(block, recording, made)
    lifter = _Lifter(block, recording, fragments)
    for operation in lifter.needed():
        if "Random" in operation.type:
            raise Opaque("it draws random numbers")
        lifter.recognize(operation)
    lifter.gather()

    symbols: dict[str, Tensor] = {}

    def symbol(x: object) -> object:
        if not isinstance(x, tf.Tensor):
            return x
        source = x if x.op in recording.calls else source_of(x, recording)
        return symbols.setdefault(source.name, keras.KerasTensor(source.shape, source.dtype.name))

    calls = {id(call): call for operation in lifter.needed() if (call := recording.calls.get(operation))}
    lifted = [Call(call.operation, *keras.tree.map_structure(symbol, call[1:])) for call in calls.values()]
    inputs, outputs = (list(map(symbol, tensors)) for tensors in (recording.inputs, recording.outputs))
    return Opened(inputs, lifted, outputs, tuple(fragments.notes), recording.nesting)


class _Lifter:
    """Adds calls to the recording, until they cover every operation."""

    def __init__(self, block: keras.Layer, recording: Recording, fragments: Fragments) -> None:
        self.block, self.recording, self.fragments = block, recording, fragments
        self.calls = recording.calls
        self.entries = {x.op for x in recording.inputs}
        self.live: set[tf.Operation] = set()
        """The operations that depend on the values of a float input, and not only on shapes, masks and weights."""
        self.curves: dict[tf.Operation, _Curve] = {}
        # A norm or a rotation is one step to a runtime, so nothing is rounded inside a layer like that.
        self.is_leaf = not _internals.sublayers(block) and not any(op.type in _PRODUCTS for op in self.needed())

    def needed(self) -> list[tf.Operation]:
        """The operations that the outputs depend on, in running order, without the insides of calls."""
        found, pending = set(), [source_of(y, self.recording).op for y in self.recording.outputs]
        while pending:
            if (operation := pending.pop()) not in found:
                found.add(operation)
                pending += [x.op for x in self._inputs(operation)]
        return [operation for operation in self.recording.graph.get_operations() if operation in found]

    def _inputs(self, operation: tf.Operation) -> list[tf.Tensor]:
        if call := self.calls.get(operation):
            return [source_of(x, self.recording) for x in graph_tensors([call.args, call.kwargs])]
        return operands(operation, self.recording)

    def recognize(self, operation: tf.Operation) -> None:
        """Gives an operation its Keras form, if it has one."""
        if operation in self.calls or operation in self.entries:
            self.live.update([operation] if operation.outputs[0].dtype.is_floating else [])
            return
        inputs = self._inputs(operation)
        values = [x for x in inputs if x.op in self.live]
        if values and operation.type not in _SIZES:
            self.live.add(operation)
        found = self._weighted_product(operation) or self._activation(operation, inputs)
        if found is None and len(values) == len(inputs) > 0 and inputs[0].dtype.is_floating:
            found = self._keras_operation(operation, inputs)
        if found is not None:
            self.calls[operation] = Call(found[0], found[1:], {}, list(operation.outputs))
            self.live.add(operation)

    def _keras_operation(self, operation: tf.Operation, inputs: list[tf.Tensor]) -> tuple | None:
        def made(kind: str, **options: object) -> tuple:
            return _internals.operation_classes()[kind](**options), *inputs

        if operation.type == "Softmax":
            return made("Softmax", axis=-1)
        if operation.type in _PRODUCTS and len(inputs) == 2:
            return made("Einsum", subscripts=str(_equation(operation)))
        if operation.type not in _ARITHMETIC or self.is_leaf or operation in self.curves:
            return None
        is_elementwise = list(inputs[0].shape) == list(inputs[1].shape)
        return made(_ARITHMETIC[operation.type]) if is_elementwise else None

    def _activation(self, operation: tf.Operation, inputs: list[tf.Tensor]) -> tuple | None:
        if operation.type not in ELEMENTWISE - {"Cast"} or operation not in self.live:
            return None
        curves = {x.name: self.curves.get(x.op) or _Curve(x, tf.constant(PROBE)) for x in inputs if x.op in self.live}
        constants = {x.name: tf.get_static_value(x) for x in inputs if x.name not in curves}
        source = next(iter(curves.values())).source
        if any(curve.source is not source for curve in curves.values()) or not source.dtype.is_floating:
            return None
        if any(value is None or np.ndim(value) for value in constants.values()):
            return None
        known = {name: curve.values for name, curve in curves.items()}
        known |= {name: tf.constant(np.float32(value)) for name, value in constants.items()}
        values = run_operation(operation.type, arguments_of(operation, [known[x.name] for x in inputs]))
        self.curves[operation] = _Curve(source, values)
        return (activation, source) if (activation := activation_with(values)) else None

    def _weighted_product(self, operation: tf.Operation) -> tuple | None:
        """A product with one of the block's own weights, and the bias that is added to it."""
        inputs, bias, product = self._inputs(operation), None, operation
        if operation.type in ("AddV2", "BiasAdd") and self.fragments.variable_behind(inputs[1]) is not None:
            product, bias = inputs[0].op, inputs[1]
            if len(inputs[0].consumers()) > 1 or bias.shape.rank != 1 or bias.shape != inputs[0].shape[-1:]:
                return None
        if product.type not in _PRODUCTS or len(product.inputs) != 2:
            return None
        x, kernel = operands(product, self.recording)
        variable = self.fragments.variable_behind(kernel)
        if variable is None or self.fragments.variable_behind(x) is not None:
            return None
        if kernel.shape.rank < 2 or not (equation := _equation(product)).is_product:
            return None
        if equation.left[0] not in equation.result or (bias is not None and equation.left[0] != equation.result[0]):
            return None
        # TensorFlow loses track of the size that is summed over, when `tensordot` flattens its operand.
        sizes = dict(zip(equation.right, kernel.shape, strict=True))
        x.set_shape([sizes[letter] if letter in equation.summed else None for letter in equation.left])
        key = (id(variable), equation, bias is None)
        if key not in self.fragments.made:
            self.fragments.made[key] = self._einsum_dense(equation, x, kernel, bias, product.outputs[0])
        return self.fragments.made[key], x

    def _einsum_dense(
        self, equation: Equation, x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor | None, y: tf.Tensor
    ) -> keras.Layer:
        kernel_variable, bias_variable = (t if t is None else self.fragments.variable_behind(t) for t in (kernel, bias))
        assert kernel_variable is not None
        # The layer takes its input's first axis for the batch, which must stay first.
        result = equation.left[0] + equation.result.replace(equation.left[0], "")
        layer = keras.layers.EinsumDense(
            str(equation._replace(result=result)),
            [y.shape[equation.result.index(letter)] for letter in result[1:]],
            bias_axes=None if bias is None else result[-1],
            kernel_initializer="zeros",
            **training_options(kernel_variable, "kernel"),
            **training_options(bias_variable, "bias"),
            dtype=self.block.dtype_policy if x.dtype.name == self.block.compute_dtype else x.dtype.name,
            trainable=kernel_variable.trainable,
            name=f"{self.block.name}_{kernel_variable.name}",
        )
        layer.build(tuple(x.shape))
        layer.set_weights([self.fragments.value_of(each) for each in (kernel, bias) if each is not None])
        if result == equation.result:
            return layer
        given = keras.Input(batch_shape=x.shape, dtype=x.dtype.name)
        return keras.Model(given, keras.ops.transpose(layer(given), list(map(result.index, equation.result))))

    def gather(self) -> None:
        """Ends a fragment at each operation that a call reads, or that several fragments would have to repeat."""
        readers: dict[tf.Operation, set[tf.Operation | None]] = defaultdict(set)
        for y in self.recording.outputs:
            readers[source_of(y, self.recording).op].add(None)
        ends: dict[tf.Operation, list[tf.Tensor]] = {}
        for operation in reversed(self.needed()):
            owners: set[tf.Operation | None] = {None}
            if operation not in self.calls and operation not in self.entries:
                owners = readers[operation]
                if self._ends_fragment(operation, owners):
                    owners, ends[operation] = {operation}, []
                if operation.type in _SIZES and any(map(self._moves, owners)):
                    owners = {None}  # Or the tensor whose size is read would count among those that are moved.
            for x in self._inputs(operation):
                readers[x.op] |= owners
        stops = {*ends, *self.calls, *self.entries}
        for end in ends:
            moved = list(self._moved(end, stops)) if self._moves(end) else []
            self.calls[end] = self.fragments.call_for(end, stops, moved)

    def _ends_fragment(self, operation: tf.Operation, owners: set[tf.Operation | None]) -> bool:
        if None in owners or operation not in self.live:
            return None in owners
        (owner, *others) = owners
        return bool(others) or (self._moves(owner) and (not self._moves(operation) or operation.type in _JOINS))

    def _moves(self, operation: tf.Operation | None) -> bool:
        if operation is None or operation not in self.live or operation.type not in {*MOVES, *_JOINS}:
            return False
        floats = [x for x in operands(operation, self.recording) if x.dtype.is_floating]
        return bool(floats) and all(x.op in self.live for x in floats)

    def _moved(self, operation: tf.Operation, stops: set[tf.Operation]) -> Iterator[tf.Tensor]:
        for x in operands(operation, self.recording):
            if x.dtype.is_floating:
                yield from [x] if x.op in stops else self._moved(x.op, stops)


def _equation(product: tf.Operation) -> Equation:
    ranks = [x.shape.rank for x in product.inputs]
    if product.type == "Einsum":
        equation = product.get_attr("equation").decode()
    else:
        flags = ("transpose_a", "transpose_b") if product.type == "MatMul" else ("adj_x", "adj_y")
        left, right = (axes[::-1] if product.get_attr(f) else axes for axes, f in zip(("xy", "yz"), flags, strict=True))
        equation = f"...{left},...{right}->...xz"
    return Equation.parse(equation, ranks)
