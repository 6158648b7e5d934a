"""Running a graph on the many tiny steps of a stream, where eager execution would be all overhead."""

import copy
import dataclasses
import functools
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from tfquant.graph.graph import Graph
from tfquant.streaming import Function


def traced_steps(graph: Graph) -> Function:
    """`graph.run`, traced once for each shape. It changes no variable, and later edits of the graph do not reach it."""
    graph, seeds = dataclasses.replace(graph, nodes=list(map(copy.copy, graph.nodes))), keras.StatelessScope()

    @functools.cache
    def function_for(*specs: tf.TensorSpec) -> Callable[[list[tf.Tensor]], list[tf.Tensor]]:
        with keras.StatelessScope() as changes:
            traced = tf.function(lambda x: graph.run(x), autograph=False).get_concrete_function(list(specs))
        # A trace would draw the same random numbers in each step.
        return graph.run if changes.state_mapping else traced

    def run(inputs: list[np.ndarray]) -> list[tf.Tensor]:
        tensors = list(map(tf.convert_to_tensor, inputs))
        function = function_for(*map(tf.TensorSpec.from_tensor, tensors))
        with seeds:
            return function(tensors)

    return run
