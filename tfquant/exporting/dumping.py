"""`dump`: every weight and activation as integers, under the file names of Vitis AI."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from tfquant.errors import TfquantError
from tfquant.exporting.api import open_source
from tfquant.exporting.source import Source
from tfquant.files import PathLike, as_path, draft_beside, keep_permissions
from tfquant.formats import Integer
from tfquant.graph import Node, is_float, quantizers_in
from tfquant.layers import Grid, Quantizer, QuantizeWrapper, intercept
from tfquant.loading import as_model
from tfquant.progress import progress
from tfquant.quiet import quiet

MANIFEST = "manifest.json"
_HEADER = {"kind": "tfquant dump", "format_version": 1}
_FOLDERS = {"weights": "dump_results_weights", "activations": "dump_results_0"}
_DUMP_FILE = re.compile(r"dump_results_(weights|0)/quant_[\w.-]+\.(bin|txt)", re.ASCII)
# With its prefix and suffix, a file's name must stay within 255 bytes.
_LONGEST_NAME = 160


class _Tensor(NamedTuple):
    layer: str
    weight: str | None
    values: np.ndarray
    """Weights are as they were before rounding; activations as the next layer reads them."""
    grid: Grid | None = None


@quiet()
def dump(
    quantized: Any, data: Any, directory: PathLike, *, floats: bool = False, weights_only: bool = False
) -> dict[str, Any]:
    """Writes each weight and activation as integers in `.bin` and `.txt` files, and returns their manifest.

    Args:
        quantized: A quantized model, or the path of one.
        data: Inputs of any kind that `quantize` takes. The first batch, up to 64 samples, is dumped.
        directory: An earlier dump in it is replaced once the new one is complete. Other files are left alone.
        floats: Also writes the unrounded weights and every layer's output as float32.
        weights_only: Leaves out the activations. `data` may then be None.
    """
    model = as_model(quantized)
    if not quantizers_in(model):
        raise TfquantError(f"Model {model.name!r} is not quantized. Pass what tfquant.quantize returns.")
    if data is None and not weights_only:
        raise TfquantError("Activations depend on the input. Pass data, or weights_only=True.")
    source, *_ = open_source(model, data, 1)
    tensors = [tensor for tensor in _collect(source) if tensor.weight or not weights_only]
    manifest: dict[str, Any] = {
        **_HEADER,
        "model": model.name,
        "samples": 0 if weights_only else len(source.sample[0]),
        "notes": [note._asdict() for note in (*source.record.notes, *source.graph.notes)],
        "equalization": dict(source.record.gains),
        "weights": [],
        "activations": [],
    }
    with _replacing_dump(as_path(directory)) as draft:
        taken: set[str] = set()
        for tensor in progress(tensors, "Dumping", len(tensors)):
            section = "weights" if tensor.weight else "activations"
            stem = _free_stem(_FOLDERS[section], tensor, taken)
            manifest[section].append(_write(tensor, draft, stem, floats))
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")
    return manifest


def _collect(source: Source) -> list[_Tensor]:
    """Runs the first batch, and keeps each weight once and each layer's output."""
    graph, activations = source.graph, []
    weights: dict[Any, _Tensor] = {}
    on_grid, readers = source.annotations.quantizer, graph.consumers()
    norms = {node.layer.norm.name for node in graph.nodes if getattr(node.layer, "norm", None)}
    grids: dict[Quantizer, Grid] = {}

    def output_name(quantizer: Quantizer, site: int) -> str:
        """A layer keeps its name when a batch norm is folded in, and takes the name of a fused activation."""
        names = quantizer.sources[site] if quantizer.sources else [quantizer.name]
        return next((name for name in reversed(names) if name not in norms), names[-1])

    def rounds_for(reader: Node | None, name: str) -> bool:
        if not (reader and isinstance(reader.layer, Quantizer)):
            return False
        return not reader.layer.precision or output_name(reader.layer, reader.kwargs.get("site", 0)) == name

    def run(node: Node, args: tuple, kwargs: dict[str, Any]) -> Any:
        def see(quantizer: Quantizer, x: Any, grid: Grid, site: int) -> Any:
            if not isinstance(grid.format, Integer) or grid.source == "none":
                raise TfquantError(
                    f"The {quantizer.role} of {node.name} is in {grid.name}, and a dump holds integers with "
                    "scales. Quantize with an integer recipe."
                )
            grid = grids[quantizer] = grid.fitted(x)
            rounded = grid.round(x)
            if quantizer.role == "activation":
                activations.append(_Tensor(output_name(quantizer, site), None, np.asarray(rounded), grid))
            else:
                # A shared layer's bias has a scale for each call.
                tensor = _Tensor(node.name, _weight_name(node.layer, quantizer), np.asarray(x), grid)
                weights[quantizer, np.asarray(grid.scale).tobytes()] = tensor
            return rounded

        with intercept(see):
            outputs = node.run(args, kwargs)
        for name, value in _float_weights(node.layer, grids):
            weights[node.layer, name] = _Tensor(node.name, name, np.asarray(value))
        for y, value in zip(node.outputs, keras.tree.flatten(outputs), strict=True):
            is_rounder = isinstance(node.layer, Quantizer) and node.layer.precision
            if is_float(y) and not is_rounder and not any(rounds_for(reader, node.name) for reader in readers[y]):
                grid = grids[quantizer] if (quantizer := on_grid(y)) else None
                activations.append(_Tensor(node.name, None, np.asarray(value), grid))
        return outputs

    graph.run(source.sample, run)
    return [*weights.values(), *activations]


def _weight_name(layer: keras.Layer, quantizer: Quantizer) -> str:
    name = quantizer.name.removesuffix("_quantizer")
    is_depthwise = isinstance(
        getattr(layer, "layer", None), keras.layers.DepthwiseConv1D | keras.layers.DepthwiseConv2D
    )
    return "depthwise_kernel" if is_depthwise and name == "kernel" else name


def _float_weights(layer: keras.Layer, rounded: dict[Quantizer, Grid]) -> list[tuple[str, Any]]:
    """The weights that no quantizer has seen."""
    if not isinstance(layer, QuantizeWrapper):
        variables = [] if quantizers_in(layer) else layer.weights
        return [(variable.name, variable.numpy()) for variable in variables if is_float(variable)]
    values, bias = layer.folded_weights()
    pairs = zip(layer.weight_quantizers, values, strict=True)
    found = [(_weight_name(layer, quantizer), value) for quantizer, value in pairs if quantizer not in rounded]
    return found if bias is None or layer.bias_quantizer in rounded else [*found, ("bias", bias)]


def _free_stem(folder: str, tensor: _Tensor, taken: set[str]) -> str:
    """A path without suffix that stays in the folder and is new, also on a file system that ignores case."""
    name = "_".join(filter(None, (tensor.layer[:_LONGEST_NAME], tensor.weight)))
    wish = f"{folder}/quant_{re.sub(r'[^A-Za-z0-9_.-]', '_', name)}"[: _LONGEST_NAME + 80]
    stems = itertools.chain([wish], (f"{wish}_{number}" for number in itertools.count(1)))
    stem = next(stem for stem in stems if taken.isdisjoint([stem.lower(), f"{stem.lower()}_float"]))
    taken.update([stem.lower(), f"{stem.lower()}_float"])
    return stem


def _write(tensor: _Tensor, directory: Path, stem: str, floats: bool) -> dict[str, Any]:
    """Writes one tensor's files, and returns its entry in the manifest."""
    entry: dict[str, Any] = {"layer": tensor.layer, "weight": tensor.weight, "shape": list(tensor.values.shape)}
    arrays = {}
    if grid := tensor.grid:
        width = next(width for width in (8, 16, 32) if width >= grid.format.bits)
        dtype = np.dtype(f"{'int' if grid.format.min else 'uint'}{width}")
        arrays[stem] = grid.integers(grid.round(tensor.values)).astype(dtype.newbyteorder("<"))
        scale = np.asarray(grid.scale)
        zero_point = np.broadcast_to(0 if grid.zero_point is None else grid.zero_point, scale.shape)
        zero_point = zero_point if grid.scaler else zero_point.astype(int)
        entry |= {"dtype": dtype.name, "format": grid.format.name, "rounding": grid.rounding}
        entry |= {"scale": scale.ravel().tolist(), "zero_point": zero_point.ravel().tolist()}
        entry |= {"scale_shape": list(scale.shape), "block": list(grid.block)}
    if floats:
        arrays[f"{stem}_float"] = tensor.values.astype("<f4")
    entry["files"] = [f"{name}{suffix}" for name in arrays for suffix in (".bin", ".txt")]
    for name, array in arrays.items():
        line = "%.9g\n" if array.dtype.kind == "f" else "%d\n"
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / f"{name}.bin").write_bytes(array.tobytes())
        (directory / f"{name}.txt").write_text(line * array.size % tuple(array.ravel().tolist()), encoding="ascii")
    return entry


@contextlib.contextmanager
def _replacing_dump(directory: Path) -> Iterator[Path]:
    """Yields a draft folder. If the block completes, its dump takes the place of the one in `directory`."""
    with draft_beside(directory / MANIFEST) as folder:
        earlier, draft, retired = _files_of(directory), folder / "draft", folder / "retired"
        draft.mkdir(parents=True)
        yield draft
        new = _files_of(draft)
        if foreign := [name for name in new if name not in earlier and (directory / name).exists()]:
            raise TfquantError(
                f"{directory / foreign[-1]} is not part of an earlier dump by tfquant, and would be overwritten. "
                "Move it, or choose another folder."
            )
        for name in new:
            keep_permissions(directory / name, draft / name)
        # The manifest goes first and comes last, so that it never describes a mixture.
        moves = [(directory / name, retired / name) for name in reversed(earlier)]
        _move_all(moves + [(draft / name, directory / name) for name in new])


def _files_of(directory: Path) -> list[str]:
    """The files of the dump in a folder, with the manifest last. Nothing unless tfquant wrote that manifest."""
    try:
        manifest = json.loads((directory / MANIFEST).read_bytes())
        if manifest["kind"] != _HEADER["kind"]:
            return []
        names = dict.fromkeys(name for section in _FOLDERS for entry in manifest[section] for name in entry["files"])
        return [*(name for name in names if _DUMP_FILE.fullmatch(name) and (directory / name).is_file()), MANIFEST]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return []


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    """Makes all the moves or none."""
    begun = []
    try:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            begun.append((source, target))
            source.rename(target)
    except BaseException:
        for source, target in reversed(begun):
            if not source.exists():
                target.rename(source)
        raise
