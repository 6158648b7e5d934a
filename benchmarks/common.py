"""What the benchmarks share: cases, scores and tables.

A case is a folder with a `model.*` file and `data.npz`, which holds `calibration`, `x`, `y`, `scale` and `offset`.
The model's input is `array * scale + offset`.
"""

import argparse
import functools
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
import onnxruntime

import tfquant
from tfquant.metrics import Gap

Result = TypeVar("Result")


class Case:
    def __init__(self, folder: Path) -> None:
        self.name, self.path = folder.name, next(folder.glob("model.*"))
        self.model = tfquant.load(self.path)
        with np.load(folder / "data.npz") as data:
            self.scale, self.offset, self.y = data["scale"], data["offset"], data["y"]
            self.calibration, self.x = self.inputs(data["calibration"]), self.inputs(data["x"])

    def inputs(self, stored: np.ndarray) -> np.ndarray:
        return (stored * self.scale + self.offset).astype("float32")

    def top1(self, outputs: np.ndarray) -> float:
        return 100 * float(np.mean(outputs.argmax(-1) == self.y))


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="+", type=Path, help="folders with model.* and data.npz")
    return parser


def run_onnx(path: Path, x: np.ndarray, as_with_vnni: bool = False) -> np.ndarray:
    options = onnxruntime.SessionOptions()
    if as_with_vnni:  # Slower kernels, in which full 8-bit weights do not saturate.
        options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(str(path), options)
    name = session.get_inputs()[0].name
    return np.concatenate([session.run(None, {name: x[start : start + 25]})[0] for start in range(0, len(x), 25)])


def sqnr(reference: np.ndarray, actual: np.ndarray) -> float:
    return Gap.of(reference, actual).sqnr


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def interleaved(works: Sequence[Callable[[], object]], rounds: int, repeats: int) -> list[float]:
    """Each work's median seconds. They take turns, so that a change in the machine's load hits all alike."""
    times = [[[seconds(work) for _ in range(repeats + 1)][1:] for work in works] for _ in range(rounds)]
    return [statistics.median(t for turn in times for t in turn[index]) for index in range(len(works))]


def alone(work: Callable[..., Result], *arguments: object) -> Result:
    """Runs in a process of its own, whose peak memory is therefore its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def latencies(paths: Iterable[Path], feed: dict[str, np.ndarray], rounds: int, repeats: int) -> list[float]:
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Or an idle session would slow the others.
    sessions = [onnxruntime.InferenceSession(str(path), options) for path in paths]
    return interleaved([functools.partial(session.run, None, feed) for session in sessions], rounds, repeats)


def print_table(columns: dict[str, dict[str, str]]) -> None:
    """Markdown, with a column for each case."""

    def line(cells: Iterable[str]) -> None:
        print(f"| {' | '.join(cells)} |")

    line(["", *columns])
    line(["---"] * (len(columns) + 1))
    for row in dict.fromkeys(row for cells in columns.values() for row in cells):
        line([row, *(cells.get(row, "") for cells in columns.values())])
    print(flush=True)
