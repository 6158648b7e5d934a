"""From float model to checked file, beside the TFLite converter's int8 job; and how export grows with the model."""

import functools
import gc
import re
import tempfile
import warnings
from pathlib import Path

import keras
import numpy as np
from common import Case, alone, interleaved, parser_for, print_table, seconds
from depth import DEPTHS, WIDTH, residual_stack
from peers import tflite_quantize

import tfquant

SUFFIXES = (".onnx", ".tflite")
PARTS = ("first", "job", "depth", "memory")


def noise(count: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(0).normal(size=(count, *shape)).astype("float32")


def application(name: str, size: int, x: np.ndarray, beta: float = 2.0) -> keras.Model:
    """With random weights, and batch norms that fit them. Otherwise its activations would vanish.

    With a `beta` of zero it is chaotic, as no trained network is, so that `quantize` also searches for the cause.
    """
    model = getattr(keras.applications, name)(weights=None, input_shape=(size, size, 3), classifier_activation=None)
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
            layer.beta.assign(np.full(layer.beta.shape, beta))
    model(x[:32], training=True)
    return model


def whole_job(model: keras.Model, x: np.ndarray, path: Path) -> dict[str, str]:
    def ours(suffix: str) -> None:
        tfquant.export(tfquant.quantize(model, x), path.with_suffix(suffix))

    works = [functools.partial(tflite_quantize, model, x, path), *(functools.partial(ours, s) for s in SUFFIXES)]
    return cells_of(*interleaved(works, rounds=1, repeats=3))


def first_job(folder: Path, suffix: str | None, path: Path) -> float:
    """Seconds, in a process that has only loaded the model. Without a suffix, those of the TFLite converter."""
    case = Case(folder)
    if suffix is None:
        return seconds(lambda: tflite_quantize(case.model, case.calibration, path))
    return seconds(lambda: tfquant.export(tfquant.quantize(case.model, case.calibration), path.with_suffix(suffix)))


def first_jobs(folder: Path, path: Path) -> dict[str, str]:
    turns = [[alone(first_job, folder, suffix, path) for suffix in (None, *SUFFIXES)] for _ in range(3)]
    return cells_of(*np.median(turns, 0))


def cells_of(stock: float, *times: float) -> dict[str, str]:
    cells = {f"tfquant to `{s}`": f"{t:.1f} s ({t / stock:.2f})" for s, t in zip(SUFFIXES, times, strict=True)}
    return {"TFLite converter": f"{stock:.1f} s", **cells}


def export_times(model: keras.Model, x: np.ndarray, path: Path) -> np.ndarray:
    quantized = tfquant.quantize(model, x)
    return np.array([seconds(functools.partial(tfquant.export, quantized, path.with_suffix(s))) for s in SUFFIXES])


def growth(path: Path) -> dict[str, dict[str, str]]:
    x, images = noise(32, 8, 8, WIDTH), noise(32, 96, 96, 3)
    _, shallow, deep = (export_times(residual_stack(depth), x, path) for depth in (2, *DEPTHS))
    models = [application(name, 96, images) for name in ("MobileNetV2", "NASNetMobile")]
    mobile, nasnet = (export_times(model, images, path) / len(model.layers) for model in models)
    ratios = {
        "{1} layers ÷ {0}".format(*DEPTHS): deep / shallow,
        "NASNetMobile ÷ MobileNetV2, a layer": nasnet / mobile,
    }
    return {f"`{s}`": {row: f"{x[i]:.2f}" for row, x in ratios.items()} for i, s in enumerate(SUFFIXES)}


def peak_of_export(saved: Path, path: Path) -> int:
    """The most bytes that it holds beyond the loaded model. A tiny export first loads the converters and runtimes."""

    def status(field: str) -> int:
        return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    warnings.simplefilter("ignore", tfquant.TfquantWarning)
    tfquant.export(residual_stack(2), path)
    model = tfquant.load(saved)
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # Linux then forgets the peak so far.
    before = status("VmRSS")
    tfquant.export(model, path)
    return status("VmHWM") - before


def memory(model: keras.Model, x: np.ndarray, path: Path) -> dict[str, str]:
    size, saved = 4 * model.count_params(), path.with_suffix(".keras")
    cells = {"Float weights": f"{size / 1e6:.0f} MB"}
    for title, each in (("float", model), ("`int8`", tfquant.quantize(model, x))):
        each.save(saved)
        for suffix in SUFFIXES:
            cells[f"{title} to `{suffix}`"] = f"{alone(peak_of_export, saved, path.with_suffix(suffix)) / size:.1f} ×"
    return cells


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    warnings.simplefilter("ignore", tfquant.TfquantWarning)
    keras.utils.set_random_seed(0)
    images = noise(128, 96, 96, 3)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model")
        if "first" in options.parts:
            print_table({f"{case.name}, first job": first_jobs(case, path) for case in options.cases})
        if "job" in options.parts:
            jobs = {case.name: (case.model, case.calibration) for case in map(Case, options.cases)}
            jobs["MobileNetV2"] = application("MobileNetV2", 96, images), images
            jobs["MobileNetV2, chaotic"] = application("MobileNetV2", 96, images, beta=0.0), images
            print_table({name: whole_job(*job, path) for name, job in jobs.items()})
        if "depth" in options.parts:
            print_table(growth(path))
        if "memory" in options.parts:
            wide = keras.Sequential([keras.Input((2048,)), *(keras.layers.Dense(2048, "relu") for _ in range(4))])
            jobs = {"ResNet-50": (application("ResNet50", 96, images), images[:32]), "Dense": (wide, noise(32, 2048))}
            print_table({name: memory(*job, path) for name, job in jobs.items()})


if __name__ == "__main__":
    main()
