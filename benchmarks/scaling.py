"""Peak memory and time with ten times the streamed calibration data, and the memory that ResNet-50 takes."""

import resource
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import keras
import numpy as np
from common import alone, parser_for, print_table, seconds

import tfquant


def stream(folder: Path, repeats: int) -> Iterator[np.ndarray]:
    with np.load(folder / "data.npz") as data:
        stored, scale, offset = data["calibration"], data["scale"], data["offset"]
    return ((image * scale + offset).astype("float32") for _ in range(repeats) for image in stored)


def calibrate(folder: Path, repeats: int) -> float:
    model = tfquant.load(next(folder.glob("model.*")))
    return seconds(lambda: tfquant.quantize(model, stream(folder, repeats)))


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
        (time, peak), (long_time, long_peak) = (alone(with_peak, calibrate, path, n) for n in (1, 10))
        columns[path.name] = {
            "Peak memory": f"{peak:.2f} GB",
            "Memory with ten times the data": f"{long_peak / peak:.2f} ×",
            "Time with ten times the data": f"{long_time / time:.1f} ×",
        }
    print_table(columns)
    print(
        "\nResNet-50, quantized and exported in {:.0f} s with a peak of {:.2f} GB".format(*alone(with_peak, resnet50))
    )
