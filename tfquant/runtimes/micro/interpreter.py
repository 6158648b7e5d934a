"""Running a file in TFLite Micro, with its reference kernels."""

import pickle
import sys
import tempfile
import weakref
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any

import numpy as np

from tfquant.runtimes.session import Session

_WORKER = Path(__file__).with_name("worker.py")


class Interpreter:
    """Raises `RuntimeError` with the runtime's own words if the file does not load or run."""

    def __init__(self, content: bytes, output_count: int) -> None:
        resources = ExitStack()
        weakref.finalize(self, resources.close)
        self._log = Path(resources.enter_context(tempfile.TemporaryDirectory()), "log")
        resources.enter_context(suppress(BrokenPipeError))
        with self._log.open("a") as log:
            self._process = Popen([sys.executable, _WORKER], stdin=PIPE, stdout=PIPE, stderr=log)
        resources.enter_context(self._process)
        resources.callback(self._process.kill)
        self.arena_size: int = self._ask((content, output_count, str(self._log)))
        """The fewest bytes that the file loads in."""

    def __call__(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        return self._ask([np.ascontiguousarray(x) for x in inputs])

    def session(self, like: Session) -> Session:
        """`like` is the same file in LiteRT, which reads its inputs and outputs."""

        def call(feed: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
            results = self([feed[name] for name in like.input_names])
            return dict(zip(like.outputs, results, strict=True))

        return replace(like, runtime="TFLite Micro", call=call)

    def _ask(self, request: object) -> Any:
        assert self._process.stdin and self._process.stdout
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            self._process.wait()
        native, _, trace = self._log.read_text(errors="replace").partition("Traceback")
        raise RuntimeError([*native.strip().splitlines(), *trace.splitlines()[-1:], "a kernel aborts"][0])
