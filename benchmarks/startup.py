"""How long the command takes to answer --help or a wrong flag, against importing Keras."""

import functools
import subprocess
import sys
from pathlib import Path

from common import interleaved, print_table

LINES = {
    "Importing Keras": ["-c", "import keras"],
    "`tfquant --help`": [str(Path(sys.executable).with_name("tfquant")), "--help"],
    "A wrong flag": ["-m", "tfquant", "quantize", "--wrong"],
}

runs = [functools.partial(subprocess.run, [sys.executable, *line], capture_output=True) for line in LINES.values()]
times = dict(zip(LINES, interleaved(runs, rounds=3, repeats=1), strict=True))
print_table(
    {
        "Seconds": {name: f"{time:.2f}" for name, time in times.items()},
        "Ratio": {name: f"{time / times['Importing Keras']:.2f}" for name, time in times.items()},
    }
)
