"""onnxruntime's GroupQueryAttention, in place of a model's own attention where the two agree.

The operator ignores whatever it is not told of. So each attention is probed for its scale, soft cap, window and
rotation, and the real operator is then run beside it.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import tensorflow as tf

from tfquant.caching import Decoder
from tfquant.caching.attention import RESHAPES, Attention, Operand
from tfquant.caching.cache import Step
from tfquant.caching.sizes import BATCH, LENGTH
from tfquant.exporting.onnx.substitutes import onnx_op
from tfquant.graph.graph_def import session_for
from tfquant.metrics import Gap

OPERATOR, DOMAIN = "GroupQueryAttention", "com.microsoft"
_ROTATING = (*RESHAPES, "Transpose", "Mul", "AddV2", "Sub", "Neg", "Cast", "ConcatV2", "Pack", "Split", "SplitV")
# In dB. The same arithmetic in another order gives over 100.
_AGREES = 80
_PROBE_LENGTH = 24
# A mask is worked out for as many positions as its largest constant says. A larger square would take gigabytes.
_LARGEST_SQUARE = 8200
# Larger constants stand for infinity or for "to the end".
_NO_LENGTH = 2**24


class _Rotation(NamedTuple):
    cosines: tf.Tensor
    sines: tf.Tensor
    interleaved: int
    columns: slice
    """Of the model's tables, which may hold each angle twice."""


class _Form(NamedTuple):
    """How the operator may stand for one attention."""

    operands: list[Operand]
    output: tf.Tensor
    attributes: dict[str, float]
    rotation: _Rotation | None


def fused_steps(decoder: Decoder) -> list[Step] | None:
    """All or none, since the operator keeps a padded batch's cache in a layout of its own."""
    forms = []
    with session_for(decoder.rewiring.graph) as session:
        probe = _Probe(decoder, session)
        for attention in decoder.attentions:
            try:
                form = next(filter(probe.agrees, probe.forms_for(attention)), None)
            except tf.errors.OpError:  # Its scores read weights, such as a relative bias.
                return None
            if form is None:
                return None
            forms.append(form)
    return [functools.partial(_use_operator, decoder, form) for form in forms]


def _use_operator(decoder: Decoder, form: _Form, pasts: list[tf.Tensor]) -> list[tf.Tensor]:
    def rows(operand: Operand) -> tf.Tensor:
        x = (
            operand.heads
            if _rows_first(operand) == sorted(operand.order)
            else tf.transpose(operand.heads, _rows_first(operand))
        )
        return tf.reshape(x, [decoder.batch, -1, int(np.prod(decoder.heads_of(operand)))])

    with tf.name_scope(f"{form.operands[0].product.name}/"):
        operands = list(map(rows, form.operands))
        inputs = [*operands, *pasts, decoder.last_positions, decoder.total]
        if rotation := form.rotation:
            tables = (tf.reshape(decoder.tables.whole(table), [decoder.total, -1]) for table in rotation[:2])
            inputs += [table[:, rotation.columns] for table in tables]
        results = map(tf.TensorSpec.from_tensor, (operands[0], *pasts))
        y, *presents = onnx_op(OPERATOR, inputs, *results, domain=DOMAIN, **form.attributes)
        trailing = [size.factor for size in (decoder.sizes.of(form.output) or [])[2:]]
        decoder.rewiring.replace(
            form.output, y if len(trailing) == 1 else tf.reshape(y, [decoder.batch, -1, *trailing])
        )
    return presents


class _Probe:
    def __init__(self, decoder: Decoder, session: tf.compat.v1.Session) -> None:
        self._decoder, self._session = decoder, session
        self._windows: dict[str, int | None] = {}

    def forms_for(self, attention: Attention) -> Iterator[_Form]:
        """Those with the rotation first."""
        operands, output = list(attention[:3]), self._output_of(attention)
        softmax = next((op for op in attention.scores if op.type == "Softmax"), None)
        windows = {self._window(table) for op in attention.scores for table in self._decoder.tables_of(op)}
        if output is None or softmax is None or not windows or None in windows:
            return
        (heads, size), (key_heads, _) = map(self._decoder.heads_of, operands[:2])

        def score_for(product: float) -> float:
            """That of one token with itself."""
            value = np.sqrt(product / size)
            given = {x.heads: _laid_out(x, np.full((1, 1, *self._decoder.heads_of(x)), value)) for x in operands[:2]}
            return float(self._run(softmax.inputs[0], 1, given).flat[0])

        small, huge = 2.0**-10, 2.0**24
        attributes = {"num_heads": heads, "kv_num_heads": key_heads, "scale": score_for(small) / small}
        if (limit := score_for(huge)) < attributes["scale"] * huge / 2:
            attributes["softcap"] = limit
        if window := min(filter(None, windows), default=0):
            attributes["local_window_size"] = window

        (query, _), (key, tables) = map(self._unrotated, operands[:2])
        width = self._decoder.sizes.axes(tables[0].name)[-1] if tables else None
        half = slice(width.factor // 2 if width else 0)
        layouts = (0, half), (1, slice(None, None, 2)), (0, slice(None)), (1, slice(None))
        for (cosines, sines), (interleaved, columns) in itertools.product(itertools.permutations(tables, 2), layouts):
            rotating = attributes | {"do_rotary": 1, "rotary_interleaved": interleaved}
            yield _Form(
                [query, key, attention.value], output, rotating, _Rotation(cosines, sines, interleaved, columns)
            )
        yield _Form(operands, output, attributes, None)

    def agrees(self, form: _Form) -> bool:
        import onnxruntime

        random, length = np.random.default_rng(0), _PROBE_LENGTH
        # Scores of about ±4, so that a few keys stand out and a soft cap shows.
        spread = np.sqrt(4 / abs(form.attributes["scale"] or 1) / np.sqrt(self._decoder.heads_of(form.operands[0])[1]))
        shapes = [(1, length, *self._decoder.heads_of(operand)) for operand in form.operands]
        values = [random.normal(0, spread, shape).astype(np.float32) for shape in shapes]
        given = {operand.heads: _laid_out(operand, x) for operand, x in zip(form.operands, values, strict=True)}
        expected, *tables = self._run([form.output, *(form.rotation or ())[:2]], length, given)

        empty = np.zeros((1, shapes[1][2], 0, shapes[1][3]), np.float32)
        counts = np.array([length - 1], np.int32), np.array(length, np.int32)
        inputs = [*(x.reshape(1, length, -1) for x in values), empty, empty, *counts]
        inputs += [table.reshape(length, -1)[:, form.rotation.columns] for table in tables if form.rotation]
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        try:
            found = onnxruntime.InferenceSession(_single_operator(inputs, form.attributes), options).run(None, {})[0]
        except Exception:  # It refuses some sizes of heads. onnxruntime's errors share no base class.
            return False
        return found.size == expected.size and Gap.of(expected.ravel(), found.ravel()).sqnr > _AGREES

    def _run(self, wanted: tf.Tensor | list[tf.Tensor], length: int, given: dict[tf.Tensor, np.ndarray]) -> np.ndarray:
        return self._session.run(wanted, given | {x: np.ones((1, length)) for x in self._decoder.sequences})

    def _window(self, table: tf.Tensor) -> int | None:
        """How many keys the mask shows to a late query: 0 for all, and None if that cannot be found."""
        decoder = self._decoder
        if table.name not in decoder.masks:
            return 0
        if table.name not in self._windows:
            length = 2 + max((value for value in _constants_behind(table) if value < _NO_LENGTH), default=0)
            if decoder.tables.has_squares and length > _LARGEST_SQUARE:
                return None
            last_token = {decoder.ids: np.ones((1, 1)), decoder.mask: np.ones((1, length))}
            row = self._session.run(decoder.masks[table.name], last_token).ravel()
            self._windows[table.name] = int(np.sum(row == row[-1])) % len(row)
        return self._windows[table.name]

    def _output_of(self, attention: Attention) -> tf.Tensor | None:
        """The last tensor that has the heads' results in a row for each token."""
        y, found = attention.value.product.outputs[0], None
        while True:
            axes = self._decoder.sizes.of(y) or []
            found = y if axes[:2] == [BATCH, LENGTH] else found
            readers = [op for op in y.consumers() if op in self._decoder.tokens]
            if len(readers) != 1 or readers[0].type not in (*RESHAPES, "Transpose"):
                return found
            y = readers[0].outputs[0]

    def _unrotated(self, operand: Operand) -> tuple[Operand, list[tf.Tensor]]:
        """The operand before the arithmetic that mixes it with two tables, and those tables."""
        decoder, order = self._decoder, self._decoder.places
        frontier, tables = {operand.heads.name: operand.heads}, dict[str, tf.Tensor]()
        while (
            len(frontier) > 1
            or len(tables) < 2
            or decoder.sizes.of(next(iter(frontier.values()))) != decoder.sizes.of(operand.heads)
        ):
            op = max((x.op for x in frontier.values()), key=order.__getitem__)
            if op.type not in _ROTATING:
                return operand, []
            frontier = {name: x for name, x in frontier.items() if x.op is not op}
            frontier |= {x.name: x for x in op.inputs if x.op in decoder.tokens}
            tables |= {x.name: x for x in decoder.tables_of(op)}
        return operand._replace(heads=next(iter(frontier.values()))), list(tables.values())


def _rows_first(operand: Operand) -> list[int]:
    """Its axes for the batch, the position, the head and the channel."""
    batch, *head, position, channel = operand.order
    return [batch, position, *head, channel]


def _laid_out(operand: Operand, values: np.ndarray) -> np.ndarray:
    """Values by batch, position, head and channel, as the operand has them."""
    values = values if len(operand.order) == values.ndim else values[:, :, 0]
    return values.transpose(np.argsort(_rows_first(operand)))


def _constants_behind(x: tf.Tensor) -> Iterator[int]:
    pending, seen = [x.op], set()
    while pending:
        if (op := pending.pop()) not in seen:
            seen.add(op)
            pending += [source.op for source in op.inputs]
            if op.type == "Const" and op.outputs[0].shape.rank == 0:
                value = abs(float(tf.get_static_value(op.outputs[0])))
                yield int(min(value, _NO_LENGTH))


def _single_operator(inputs: list[np.ndarray], attributes: dict[str, float]) -> bytes:
    values = [ir.Value(name=f"x{index}", const_value=ir.tensor(np.array(x))) for index, x in enumerate(inputs)]
    node = ir.node(OPERATOR, values, attributes, domain=DOMAIN, num_outputs=3)
    for y in node.outputs:
        y.dtype = ir.DataType.FLOAT
    graph = ir.Graph([], node.outputs, nodes=[node], initializers=values, opset_imports={"": 17, DOMAIN: 1})
    return ir.to_proto(ir.Model(graph, ir_version=8)).SerializeToString()
