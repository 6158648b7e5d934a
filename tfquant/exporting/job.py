"""What every exporter is given, and what it gives back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from tfquant.errors import TfquantError, check_choice
from tfquant.files import PathLike
from tfquant.graph import Note
from tfquant.runtimes.session import Session

INTERFACE_TYPES = ("float32", "int8", "uint8", "int16")
MAX_FILE_BYTES = 2**31 - 1
"""Every kind of file is one buffer with 32-bit offsets."""
FOLDER = ""
"""The suffix under which a target lists its writer of a folder."""

InterfaceTypes = str | Mapping[str, str]
"""One type for all inputs or all outputs, or one for each by name. Those that are not named stay float32."""

Range = tuple[float, float]


@dataclass(frozen=True)
class Options:
    """The options of `export` that shape the file."""

    input_type: InterfaceTypes = "float32"
    output_type: InterfaceTypes = "float32"
    batch_size: int | None = None
    layout: str = "NHWC"
    opset: int | None = None
    float16: bool | Sequence[str] = False
    pack: bool = True
    float_bias: bool = False
    accelerator: str | None = None
    vnni: bool = False
    input_range: Range | Mapping[str, Range] = field(default_factory=dict)
    """Writers get it by name, in the model's own units."""
    labels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By output."""
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    cache: bool = False
    tokenizer: PathLike | None = None
    stem: str = "model"
    """The file's name without its suffix."""

    def __post_init__(self) -> None:
        for name, types in (("input_type", self.input_type), ("output_type", self.output_type)):
            for dtype in [types] if isinstance(types, str) else types.values():
                check_choice(name, dtype, INTERFACE_TYPES)
        check_choice("layout", self.layout, ("NHWC", "NCHW"))
        for name in ("batch_size", "opset"):
            if (value := getattr(self, name)) is not None and not (isinstance(value, int) and value > 0):
                raise TfquantError(f"{name} must be a positive whole number, not {value!r}.")
        ops = self.float16
        is_list = isinstance(ops, list | tuple) and ops and all(isinstance(op, str) for op in ops)
        if not (is_list or isinstance(ops, bool) or (ops and isinstance(ops, str))):
            raise TfquantError(f'float16 is True, False or a list of op names such as ["add"], not {str(ops)[:80]}.')
        ranges = self.input_range.values() if isinstance(self.input_range, Mapping) else [self.input_range]
        if not all(len(ends) == 2 and ends[0] < ends[1] for ends in ranges):
            raise TfquantError(f"input_range is a low and a high end, such as (0, 255), not {self.input_range}.")
        if not all(std > 0 for std in self.std):
            raise TfquantError(f"std divides the pixels, so it must be above zero, not {self.std}.")

    @property
    def has_metadata(self) -> bool:
        """Whether the file is to describe itself to an app's loader."""
        return bool(self.labels or self.mean or self.std)

    def input_grid(self, name: str) -> tuple[float, int] | None:
        """The scale and zero point with which an input's type spans its `input_range`, if it has one."""
        if not isinstance(self.input_range, Mapping) or name not in self.input_range:
            return None
        (low, high), ends = self.input_range[name], np.iinfo(type_for(name, self.input_type))
        scale = (high - low) / (ends.max - ends.min)
        return scale, ends.min - round(low / scale)

    def check_names(self, inputs: list[str], outputs: list[str]) -> None:
        for what, types, names in (("input", self.input_type, inputs), ("output", self.output_type, outputs)):
            for name in () if isinstance(types, str) else types:
                check_choice(what, name, names)

    def refuse_float16_if(self, is_quantized: bool) -> None:
        if self.float16 and is_quantized:
            raise TfquantError("float16 would move a quantized model's grids. Leave it out, or export the float model.")

    def allow_only(self, suffix: str, *names: str) -> None:
        """Refuses an option that this kind of file would ignore."""
        for name, value in vars(self).items():
            if name not in (*names, "stem") and value != getattr(Options(), name):
                raise TfquantError(f"{name} does not apply to {suffix} files. Leave it out.")


def type_for(name: str, types: InterfaceTypes) -> str:
    """That of one input or output."""
    return types if isinstance(types, str) else types.get(name, "float32")


@dataclass(frozen=True)
class Findings:
    """The base of what a target's own tools say about a file. A subclass prints as lines of the report."""


class Memory(NamedTuple):
    """The bytes that a model takes on a device."""

    size: int
    arena: int | None = None
    peak: Mapping[str, int] = MappingProxyType({})
    """By layer, the part of the arena that is in use when the most is."""


class FloatOp(NamedTuple):
    """An operation that the runtime computes in float."""

    layer: str
    op: str


@dataclass
class Artifact:
    """A file that has yet to be checked and written."""

    content: bytes
    session: Session
    float_ops: list[FloatOp] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    all_float: str | None = None
    """Why every operation is in float, if that is so. It takes the place of `float_ops`."""
    findings: Findings | None = None
    needs: dict[str, str] = field(default_factory=dict)
    memory: Memory | None = None
    """If the target knows more than the size of `content`."""
    others: dict[str, bytes] = field(default_factory=dict)
    """By name, the files that belong beside it."""
    name: str | None = None
    """Its own, if the user's path is that of a folder."""
    driver: Session | None = None
    """For a file with a cache: what runs it with the model's own inputs and outputs."""
    sequences: tuple[int, int | None] = (0, None)
    """With a `driver`: the places of the ids and their mask among those inputs."""
