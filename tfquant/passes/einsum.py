"""Einsums as `Dense` layers and matrix products, for which runtimes have an integer kernel."""

import math

import keras
import numpy as np

from tfquant.graph.equations import Equation
from tfquant.graph.graph import Graph, Node, Tensor, is_float
from tfquant.graph.rewriting import add_operation, inherited, tied_layers, training_options
from tfquant.layers import Operation, Regroup
from tfquant.registry import computes_as


def einsum_to_dense(graph: Graph) -> None:
    """Replaces each `EinsumDense` that is one matrix product between changes of layout."""
    tied = tied_layers(graph)
    replacements: dict[tuple[keras.Layer, str | None], keras.Layer] = {}

    def product(node: Node, x: Tensor, equation: Equation, kernel: np.ndarray, part: str | None = None) -> Tensor:
        leading, summed, made = equation.kept(equation.left), equation.summed, equation.kept(equation.right)
        kernel = kernel.transpose([equation.right.index(letter) for letter in summed + made])
        inner, outer = math.prod(kernel.shape[: len(summed)]), kernel.shape[len(summed) :]
        if (node.layer, part) not in replacements:
            replacements[node.layer, part] = _dense_like(node.layer, kernel.reshape(inner, -1))
        x = _transposed(graph, x, equation.left, leading + summed, node, "gathered")
        if len(summed) > 1:
            x = graph.add(Regroup(len(leading), [inner]), x, x, of=node, part="flattened")
        y = graph.add(replacements[node.layer, part], x, of=node, part=part)
        if len(outer) > 1:
            y = graph.add(Regroup(len(leading), outer), y, y, of=node, part="reshaped")
        return _transposed(graph, y, leading + made, equation.result, node, "transposed")

    def replace(node: Node) -> Tensor | None:
        layer = node.layer
        if not computes_as(layer, keras.layers.EinsumDense) or layer in tied or not node.config.weights:
            return None
        (x,) = node.inputs
        equation = Equation.parse(layer.equation, [x.ndim, layer.kernel.ndim])
        if _is_dense(layer, equation):
            return product(node, x, equation, layer.kernel.numpy())
        # A mixture of experts has a matrix for each index of the first axis.
        each = Equation(*(axes[1:] for axes in equation))
        if len({axes[0] for axes in equation}) > 1 or layer.bias is not None or not _is_dense(layer, each):
            return None
        results = [
            product(node, add_operation(graph, "GetItem", x, i, of=node, part=f"input_{i}"), each, kernel, str(i))
            for i, kernel in enumerate(layer.kernel.numpy())
        ]
        return add_operation(graph, "Stack", results, of=node)

    graph.rewrite(replace)


def einsum_to_matmul(graph: Graph) -> None:
    """Replaces each einsum of two tensors that sums along one axis, as those in attention do."""

    def replace(node: Node) -> Tensor | None:
        layer = node.layer
        if not (isinstance(layer, Operation) and layer.kind == "Einsum" and "->" in layer.operation.subscripts):
            return None
        if len(node.inputs) != 2 or layer.operation.subscripts.count(",") != 1 or not all(map(is_float, node.inputs)):
            return None
        equation = Equation.parse(layer.operation.subscripts, [x.ndim for x in node.inputs])
        left, right, result = equation
        rows, columns = (equation.kept(set(own) - set(other))[-1:] for own, other in ((left, right), (right, left)))
        if not (equation.is_product and len(equation.summed) == 1 and rows and columns):
            return None
        batch = "".join(letter for letter in result if letter not in rows + columns)
        operands = [
            _transposed(graph, node.inputs[0], left, batch + rows + equation.summed, node, "left"),
            _transposed(graph, node.inputs[1], right, batch + equation.summed + columns, node, "right"),
        ]
        y = add_operation(graph, "Matmul", *operands, of=node)
        return _transposed(graph, y, batch + rows + columns, result, node, "transposed")

    graph.rewrite(replace)


def _is_dense(layer: keras.layers.EinsumDense, equation: Equation) -> bool:
    leading, made = equation.kept(equation.left), equation.kept(equation.right)
    if not (equation.is_product and leading and made) or set(leading) & set(made):
        return False
    bias_fits = layer.bias is None or set(layer.bias_axes) == set(made)
    # A constraint acts along axes, so it only survives if the kernel keeps its shape.
    keeps_shape = equation.right == equation.summed + made and layer.kernel.ndim == 2
    return bias_fits and (keeps_shape or not (layer.kernel_constraint or layer.bias_constraint))


def _dense_like(layer: keras.layers.EinsumDense, kernel: np.ndarray) -> keras.Layer:
    dense = keras.layers.Dense(
        kernel.shape[1],
        use_bias=layer.bias is not None,
        activity_regularizer=layer.activity_regularizer,
        **training_options(layer.kernel, "kernel"),
        **training_options(layer.bias, "bias"),
        **inherited(layer),
    )
    dense.build((None, len(kernel)))
    dense.set_weights([kernel, *([] if layer.bias is None else [layer.bias.numpy().ravel()])])
    return dense


def _transposed(graph: Graph, x: Tensor, axes: str, wanted: str, node: Node, part: str) -> Tensor:
    """`x` with the `wanted` axes, of size one where it lacks them."""
    order = tuple(axes.index(letter) for letter in wanted if letter in axes)
    if order != tuple(range(len(axes))):
        x = add_operation(graph, "Transpose", x, axes=order, of=node, part=part)
    for axis, letter in enumerate(wanted):
        if letter not in axes:
            x = add_operation(graph, "ExpandDims", x, axis=axis, of=node, part=f"{part}_expanded")
    return x
