"""Peak memory and time with ten times the calibration data in each kind of file, and ResNet-50's memory."""

import resource
import tempfile
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
from common import alone, parser_for, print_table, seconds
from PIL import Image

import tfquant
from tfquant.data import read_data


def write(folder: Path, repeats: int, kind: str, scratch: Path) -> Path:
    """The case's calibration data, that many times over, as a user's file."""
    with np.load(folder / "data.npz") as data:
        samples = np.concatenate([data["calibration"]] * repeats)
    path = scratch / f"{repeats}.{kind}"
    if kind == "images":
        path.mkdir()
        for index, sample in enumerate(samples):
            Image.fromarray(sample.squeeze().astype("uint8")).save(path / f"{index}.png")
    elif kind == "csv":
        np.savetxt(path, samples.reshape(len(samples), -1), "%g", ",")
    else:
        (np.save if kind == "npy" else np.savez)(path, samples)
    return path


def calibrate(folder: Path, path: Path) -> float:
    model = tfquant.load(next(folder.glob("model.*")))
    with np.load(folder / "data.npz") as case:
        data = read_data(path, model.inputs, scale=float(case["scale"]), mean=[-float(case["offset"])])
    return seconds(lambda: tfquant.quantize(model, data))


def resnet50() -> float:
    model, random = keras.applications.ResNet50(weights=None), np.random.default_rng(0)
    images = (random.normal(size=(224, 224, 3)) for _ in range(64))
    with tempfile.TemporaryDirectory() as folder:
        return seconds(lambda: tfquant.export(tfquant.quantize(model, images), Path(folder, "model.onnx")))


def with_peak(work: Callable[..., float], *arguments: object) -> tuple[float, float]:
    """Seconds and peak gigabytes."""
    return work(*arguments), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


if __name__ == "__main__":
    columns = {}
    for path in parser_for(__doc__).parse_args().cases:
        column = columns[path.name] = {}
        for kind in ("npy", "npz", "csv", "images"):
            with tempfile.TemporaryDirectory() as scratch:
                files = [write(path, repeats, kind, Path(scratch)) for repeats in (1, 10)]
                (time, peak), (long_time, long_peak) = (alone(with_peak, calibrate, path, file) for file in files)
            column[kind] = f"{peak:.2f} GB; {long_peak / peak:.2f} × the memory, {long_time / time:.1f} × the time"
    print_table(columns)
    print(
        "\nResNet-50, quantized and exported in {:.0f} s with a peak of {:.2f} GB".format(*alone(with_peak, resnet50))
    )
