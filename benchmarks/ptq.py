"""Post-training quantization beside other tools: the accuracy and size of each one's file, and time and latency.

MCT and ai-edge-quantizer each need an environment of their own, and run only if you name its Python.
"""

import argparse
import functools
import itertools
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnxruntime
import peers
from common import Case, interleaved, latencies, parser_for, print_table, run_onnx, sqnr

import tfquant

PRESETS = ("int8", "w4a8")
METHODS = {"min-max": "MinMax", "percentile": "Percentile"}
REDUCED = ", `reduce_range`"
TOOLS = ("onnxruntime", "tflite", "tfquant")
PARTS = ("accuracy", "speed")
Tables = dict[str, dict[str, str]]


def files_of(case: Case, float_file: Path, options: argparse.Namespace) -> dict[str, Path]:
    folder, files = float_file.parent, {}
    if "onnxruntime" in options.tools:
        for setting, method in itertools.product(("", REDUCED), METHODS):
            path = files[f"onnxruntime {method}{setting}"] = folder / f"{len(files)}.onnx"
            peers.onnxruntime_quantize(case, float_file, path, METHODS[method], reduce_range=setting == REDUCED)
    if "tflite" in options.tools:
        path = files["TFLite converter"] = folder / "model.tflite"
        peers.tflite_quantize(case.model, case.calibration, path)
    if options.edge_python:
        made = peers.edge_files(options.edge_python, case, folder)
        files |= {f"ai-edge-quantizer, {setting}": path for setting, path in made.items()}
    for preset in PRESETS if "tfquant" in options.tools else ():
        quantized = tfquant.quantize(case.model, case.calibration, preset)
        files[f"tfquant `{preset}`"] = tfquant.export(quantized, folder / f"{preset}.onnx").path
    return files


def accuracy(case: Case, float_file: Path, options: argparse.Namespace) -> Tables:
    files, reference = files_of(case, float_file, options), run_onnx(float_file, case.x)
    outputs: dict[str, np.ndarray] = {
        name: (run_onnx if path.suffix == ".onnx" else peers.run_tflite)(path, case.x) for name, path in files.items()
    }
    for name in (f"onnxruntime {method}" for method in METHODS if "onnxruntime" in options.tools):
        outputs[f"{name}, `x64quantprecision`"] = run_onnx(files[name], case.x, as_with_vnni=True)
    if options.mct_python:
        simulated = peers.mct_outputs(options.mct_python, case, float_file.parent, options.mct_epochs)
        outputs |= {f"MCT, {setting}": y for setting, y in simulated.items()}
    scores = {name: f"{case.top1(y):.2f} / {sqnr(reference, y):.1f}" for name, y in outputs.items()}
    return {
        "Top-1 % / SQNR in dB": {"float": f"{case.top1(reference):.2f}", **scores},
        "Bytes": {name: f"{path.stat().st_size:,}" for name, path in files.items()},
    }


def speed(case: Case, float_file: Path) -> Tables:
    """Beside onnxruntime's percentile calibration with `reduce_range`, whose file is fast and right on any x86."""
    files = {name: float_file.with_stem(name) for name in ("onnxruntime", *PRESETS)}
    made = {}

    def ours(preset: str) -> None:
        made[preset] = tfquant.quantize(case.model, case.calibration, preset)

    def theirs() -> None:
        peers.onnxruntime_quantize(case, float_file, files["onnxruntime"], "Percentile", reduce_range=True)

    works = [theirs, *(functools.partial(ours, preset) for preset in PRESETS)]
    times = dict(zip(files, interleaved(works, rounds=1, repeats=3), strict=True))
    for preset, quantized in made.items():
        tfquant.export(quantized, files[preset])

    files["float"] = float_file
    feed = {onnxruntime.InferenceSession(float_file).get_inputs()[0].name: case.x[:1]}
    latency = dict(zip(files, latencies(files.values(), feed, 20, 10), strict=True))
    return {
        "Seconds to quantize": {name: f"{t:.1f} ({t / times['onnxruntime']:.2f})" for name, t in times.items()},
        "Latency of one sample": {name: f"{t / latency['onnxruntime']:.2f}" for name, t in latency.items()},
    }


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--tools", nargs="*", choices=TOOLS, default=TOOLS, help="those whose accuracy to measure")
    parser.add_argument("--edge-python", help="a Python that has ai-edge-quantizer")
    parser.add_argument("--mct-python", help="a Python that has model-compression-toolkit and TensorFlow 2.15")
    parser.add_argument("--mct-epochs", type=int, default=0, help="also run MCT's gradient method for this many")
    options = parser.parse_args()
    results: dict[str, Tables] = defaultdict(dict)
    for case in map(Case, options.cases):
        with tempfile.TemporaryDirectory() as folder:
            float_file = tfquant.export(case.model, Path(folder, "float.onnx")).path
            tables = accuracy(case, float_file, options) if "accuracy" in options.parts else {}
            tables |= speed(case, float_file) if "speed" in options.parts else {}
        for title, cells in tables.items():
            results[title][case.name] = cells
    for title, columns in results.items():
        print(f"\n{title}\n")
        print_table(columns)


if __name__ == "__main__":
    main()
