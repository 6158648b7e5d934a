"""AMD's Ryzen AI NPU: power-of-two scales, its own pools and sigmoids, and limits on its shifts."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir

from tfquant.exporting.onnx.activations import spread_grids
from tfquant.graph import Graph, Node
from tfquant.recipe import Recipe
from tfquant.targets.compiled import CompiledTarget
from tfquant.targets.ryzen_ai import limits, onnx_file
from tfquant.targets.ryzen_ai.layers import is_npu_leaky_relu
from tfquant.targets.ryzen_ai.operators import use_npu_operators
from tfquant.targets.ryzen_ai.pools import PoolInputs

_POWER_OF_TWO = {"format": "int8", "scale": "power_of_two", "update": "learned"}


class RyzenAI(CompiledTarget):
    """One power-of-two scale for each tensor, and a batch of one."""

    name = "ryzen-ai"
    preset: ClassVar[Mapping[str, Any]] = {
        "rules": [
            {"weight": {**_POWER_OF_TWO, "granularity": "tensor"}, "bias": _POWER_OF_TWO, "activation": _POWER_OF_TWO},
            # It runs on the CPU, where rounding the probabilities would gain nothing.
            {"layer": "softmax", "skip": True, "optional": True},
        ],
    }
    ties_joins = True
    has_float = False
    has_channel_scales = False
    batch_size = 1
    activation_type = np.uint8

    def rewrite(self, graph: Graph, recipe: Recipe) -> None:
        use_npu_operators(graph, recipe)

    def fuses(self, node: Node, follower: Node) -> bool:
        return node.config.linear if is_npu_leaky_relu(follower.layer) else super().fuses(node, follower)

    def observer(self, graph: Graph) -> PoolInputs:
        return PoolInputs(graph)

    def breaks_limits(self, graph: Graph) -> bool:
        return limits.breaks_limits(graph)

    def meet_limits(self, graph: Graph) -> dict[str, float]:
        return limits.meet_limits(graph)

    def edit_onnx(self, graph: ir.Graph) -> None:
        onnx_file.fuse_hard_sigmoids(graph)
        onnx_file.join_pool_factors(graph)
        spread_grids(graph, for_cpu=False)  # A reshape that stood before a factor now needs a pair.
        super().edit_onnx(graph)
        onnx_file.add_zero_biases(graph)

    def is_fused(self, node: ir.Node) -> bool:
        return onnx_file.is_factor(node) or super().is_fused(node)
