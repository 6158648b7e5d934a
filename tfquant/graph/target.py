"""What a runtime or chip can do, from the graph that it computes to the files that it takes."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import keras
import tensorflow as tf

from tfquant.graph.graph import Graph, Node
from tfquant.layers import Grid, Quantizer
from tfquant.recipe import Recipe
from tfquant.recipe.presets import PRESETS
from tfquant.registry import activation_of

_FLOAT_LAYERS = tuple(getattr(keras.layers, f"{kind}Normalization") for kind in ("Layer", "Group", "RMS", "Unit"))
_FLOAT_FUNCTIONS = ("selu", "softplus", "softsign", "mish")


class Observer:
    """Sees each call during calibration, and has the last word on each activation's grid."""

    def add(self, node: Node, x: tf.Tensor) -> None:
        """`x` is the call's first argument, in float."""

    def refine(self, quantizer: Quantizer, grid: Grid) -> Grid:
        return grid


class Target:
    """The base of every target. By itself it stands for what runtimes on a CPU have in common."""

    name: ClassVar[str | None] = None
    preset: ClassVar[Mapping[str, Any]] = {}
    """The recipe of the same name, as a JSON file would have it."""
    ties_joins: ClassVar[bool] = False
    """Whether a concatenation's inputs must share one range, even if that leaves one of them few levels."""
    cell_format: ClassVar[str | None] = None
    """The format of every tensor inside a recurrent cell, whose loop its files unroll. None leaves cells in float."""
    has_float: ClassVar[bool] = True
    """Whether a float operation costs so little that it may be chosen for accuracy alone."""
    has_channel_scales: ClassVar[bool] = True
    """Whether a kernel may have a scale for each output channel."""
    has_dynamic_scales: ClassVar[bool] = True
    """Whether it can compute an activation's scale at run time."""
    batch_size: ClassVar[int | None] = None
    """What its files fix the batch at, unless the user says otherwise."""
    has_static_shapes: ClassVar[bool] = False
    """Whether its files fix each open size, at that of the data."""
    has_arena: ClassVar[bool] = False
    """Whether its files say how much RAM they need."""
    accelerators: ClassVar[tuple[str, ...]] = ()
    """What `export`'s `accelerator` may be."""
    writes_for_others: ClassVar[bool] = False
    """Whether its kind of file can hold a model as it was made for any other target."""

    @property
    def writers(self) -> Mapping[str, Callable[..., Any]]:
        """By suffix, the files that it takes. Each gets a `Source` and the `Options`, and returns an `Artifact`."""
        return {}

    def rewrite(self, graph: Graph, recipe: Recipe) -> None:
        """Its own passes over the float graph, after the common ones."""

    def has_kernel(self, node: Node) -> bool:
        """Whether it can compute the call on integers. If not, nothing is rounded for that call's sake."""
        if node.config.family == "recurrent":
            return self.cell_format is not None
        function = activation_of(node.layer) or getattr(node.layer, "kind", "").lower()
        return not (self.has_float and (isinstance(node.layer, _FLOAT_LAYERS) or function in _FLOAT_FUNCTIONS))

    def fuses(self, node: Node, follower: Node) -> bool:
        """Whether the runtime applies the follower before it rounds the node's output."""
        computes = node.config.output == "own" and activation_of(node.layer) is None
        return computes and activation_of(follower.layer) in ("relu", "relu6")

    def packs(self, layer: keras.Layer) -> bool:
        """Whether its files hold two of the layer's 4-bit weights in a byte."""
        return True

    def observer(self, graph: Graph) -> Observer:
        return Observer()

    def breaks_limits(self, graph: Graph) -> bool:
        return False

    def meet_limits(self, graph: Graph) -> dict[str, float]:
        """Moves scales until the hardware can use them, and notes each move. Returns the new ones, by layer."""
        return {}


TARGETS: dict[str | None, Target] = {None: Target()}


def add_target(target: Target) -> None:
    """Makes the target's name valid for `Recipe(target=...)`, and as a preset."""
    TARGETS[target.name] = target
    PRESETS[str(target.name)] = {**target.preset, "target": target.name}
