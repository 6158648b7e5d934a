"""The `vitis_inspect` module of `vai_q_tensorflow2`."""

from collections.abc import Mapping
from typing import NamedTuple

from tfquant.compat.vitis import models
from tfquant.compat.vitis.options import STRATEGIES, Options, defaults, recipe_for
from tfquant.compat.vitis.strategy import read_strategy
from tfquant.errors import TfquantError
from tfquant.files import PathLike, replacing
from tfquant.graph import Graph, Node, write_record
from tfquant.graph.replaying import to_model
from tfquant.graph.sites import sites_of
from tfquant.loading import as_model
from tfquant.loading.types import ModelLike, Objects
from tfquant.model import save_model
from tfquant.passes import prepare
from tfquant.placement import place_quantizers
from tfquant.quiet import quiet
from tfquant.recipe import Precision, Recipe, resolve
from tfquant.registry import activation_of
from tfquant.targets.ryzen_ai.layers import is_npu_leaky_relu

__all__ = ["VitisInspector"]

# What Vitis AI quantizes for the accelerator, besides ReLUs and the layers that only move values.
_ACCELERATED = {
    *("Conv2D", "DepthwiseConv2D", "Conv2DTranspose", "Dense", "ChannelScale", "Add", "Multiply", "Matmul"),
    *("NpuAveragePool", "NpuHardSigmoid", "UpSampling2D", "PReLU", "LayerNormalization"),
}


class Placement(NamedTuple):
    """Where one layer would run, and why."""

    device: str
    """INPUT, DPU or CPU."""
    notes: list[str]


class VitisInspector:
    """Says which layers AMD's documentation puts on the accelerator. No compiler is asked."""

    def __init__(
        self,
        quantize_strategy: str = "pof2s",
        custom_quantize_strategy: PathLike | Options | None = None,
        custom_objects: Objects | None = None,
        target: str | None = None,
        target_type: str | None = None,
    ) -> None:
        if STRATEGIES.get(quantize_strategy) != "pof2s":
            raise TfquantError(
                f"The inspector is for pof2s, not {quantize_strategy!r}. Use tfquant.inspect for others."
            )
        models.check_target(target, target_type)
        self._options = read_strategy(custom_quantize_strategy or {}, "pof2s", defaults("pof2s"))
        self._custom_objects = custom_objects

    @quiet()
    def inspect_model(
        self,
        float_model: ModelLike,
        input_shape: models.Shapes | None = None,
        plot: bool = False,
        plot_file: PathLike = "model.svg",
        dump_model: bool = False,
        dump_model_file: PathLike = "inspect_model.h5",
        dump_results: bool = True,
        dump_results_file: PathLike = "inspect_results.txt",
        verbose: int = 0,
    ) -> dict[str, Placement]:
        """Returns each layer's device and notes. Prints the layers on the CPU, or all if `verbose`."""
        if plot or plot_file != "model.svg":
            raise TfquantError("plot is not supported. Set dump_model=True, and open that file in a model viewer.")
        model = models.with_input_shape(as_model(float_model, self._custom_objects), input_shape)
        inside = models.layers_between(model, None, self._options["input_layers"], self._options["output_layers"])
        recipe = recipe_for("pof2s", self._options, inside)
        graph = prepare(models.without_relu6(model, None) if self._options["convert_relu6_to_relu"] else model, recipe)
        reasons = {node: _why_on_cpu(node, resolve(recipe, site)) for node, site in sites_of(graph).items()}
        results = _place(graph, recipe, reasons)

        width = max(map(len, results))
        lines = {
            name: f"{name:{width}}  {device:5}  {'; '.join(notes)}".rstrip()
            for name, (device, notes) in results.items()
        }
        on_cpu = [name for name, placement in results.items() if placement.device == "CPU"]
        total = f"{model.name}: {len(on_cpu)} of {len(results)} layers on the CPU"
        print("\n".join([total, *(lines[name] for name in (lines if verbose else on_cpu))]))
        if dump_results:
            with replacing(dump_results_file) as draft:
                draft.write_text("\n".join([total, *lines.values(), ""]), encoding="utf-8")
        if dump_model:
            write_record(graph, recipe)
            save_model(to_model(graph), dump_model_file)
        return results


def _why_on_cpu(node: Node, roles: Mapping[str, Precision | None]) -> str | None:
    layer, config = node.layer, node.config
    if config.output == "float":
        return f"stays float, since {config.reason}"
    precision = roles.get("activation")
    if not (precision and precision.is_integer):
        return "the strategy leaves it in float"
    kinds = {cls.__name__ for cls in type(layer).__mro__} | {getattr(layer, "kind", "")}
    is_relu = activation_of(layer) == "relu6" or is_npu_leaky_relu(layer)
    if config.output == "same" or is_relu or not _ACCELERATED.isdisjoint(kinds):
        return None
    return f"the accelerator has no {activation_of(layer) or getattr(layer, 'kind', type(layer).__name__)}"


def _place(graph: Graph, recipe: Recipe, reasons: dict[Node, str | None]) -> dict[str, Placement]:
    """Places the quantizers, for the notes that this adds."""
    results = {x.name: Placement("INPUT", []) for x in graph.flat_inputs}
    for node, reason in reasons.items():
        results[node.name] = Placement("CPU" if reason else "DPU", [reason] if reason else [])
        if node.norm:
            results[node.norm.name] = Placement(results[node.name].device, [f"folded into {node.name}"])
    place_quantizers(graph, recipe)
    for name, text in graph.notes:
        notes = results.setdefault(name, Placement("CPU", [])).notes
        notes += [] if text in notes else [text]
    return results
