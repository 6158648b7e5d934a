"""A TFLite file as C source."""

import itertools
import re
import textwrap
from collections.abc import Iterable, Mapping
from importlib.resources import files
from typing import NamedTuple

import jinja2
import numpy as np

from tfquant.runtimes.session import Metadata
from tfquant.targets.micro.kernels import resolver_method

_NOT_FINITE = {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}


class Example(NamedTuple):
    """One run of the file, in its own types, by name and in its order."""

    runtime: str
    inputs: Mapping[str, np.ndarray]
    outputs: Mapping[str, np.ndarray]


def c_source(
    stem: str, content: bytes, metadata: Metadata, example: Example, operators: list[str], arenas: Mapping[str, int]
) -> bytes:
    """Every identifier starts with `stem`, so that one firmware can hold several models."""
    (prefix,) = _identifiers([stem], "model")
    sides = {"input": example.inputs, "output": example.outputs}
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True)
    environment.filters.update(c_string=_string, c_number=_number, c_values=_values, c_type=_type)
    template = environment.from_string(files(__package__).joinpath("header.h.jinja").read_text("ascii"))
    return template.render(
        prefix=prefix if prefix[0].isalpha() else f"model_{prefix}",
        content=np.frombuffer(content, np.uint8),
        arenas=arenas,
        methods=list(map(resolver_method, operators)),
        runtime=example.runtime,
        sides={side: list(zip(_identifiers(ports, side), ports.items(), strict=True)) for side, ports in sides.items()},
        grids=metadata.grids,
        next_values={name: list(example.outputs).index(output) for name, output in metadata.states.items()},
    ).encode("ascii")


def _identifiers(names: Iterable[str], otherwise: str) -> list[str]:
    """Distinct words of lower-case letters, digits and single underscores."""
    found: list[str] = []
    for name in names:
        word = "_".join(re.findall(r"[a-z0-9]+", name.lower())) or otherwise
        numbered = (f"{word}_{number}" for number in itertools.count(2))
        found.append(next(each for each in itertools.chain([word], numbered) if each not in found))
    return found


def _string(text: str) -> str:
    plain = re.compile(r"[\w .:-]", re.ASCII)
    return '"' + "".join(chr(byte) if plain.match(chr(byte)) else f"\\{byte:03o}" for byte in text.encode()) + '"'


def _number(value: float) -> str:
    return _NOT_FINITE.get(str(value), f"{value:.8e}f") if isinstance(value, float) else str(int(value))


def _values(array: np.ndarray) -> str:
    numbers, count = list(map(_number, array.ravel().tolist())), 6 if array.dtype.kind == "f" else 20
    lines = (", ".join(numbers[start : start + count]) for start in range(0, len(numbers), count))
    return textwrap.indent(",\n".join(lines), "    ")


def _type(array: np.ndarray) -> str:
    return {"float32": "float", "bool": "uint8_t"}.get(array.dtype.name, f"{array.dtype.name}_t")
