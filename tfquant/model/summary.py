"""`summary` of a quantized model, with the float model's rows."""

import math
import re
from collections.abc import Callable, Iterator, Sequence

import keras
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tfquant.graph.members import BeforeNorm, Member, Port
from tfquant.layers import QuantizeWrapper
from tfquant.model.counterpart import weights_under
from tfquant.model.cutting import leaves_of
from tfquant.model.outline import Outline


def print_summary(
    outline: Outline,
    line_length: int | None = None,
    positions: Sequence[float] | None = None,
    print_fn: Callable[[str], None] | None = None,
    expand_nested: bool = False,
    show_trainable: bool = False,
    layer_range: Sequence[str] | None = None,
) -> None:
    """The arguments are Keras's. The columns find their own `positions`."""
    table = Table("Layer (type)", "Output Shape", "Param #", "Quantized to", *["Trainable"] * show_trainable)
    for member, depth in _rows(_between(outline.root.layers, layer_range), expand_nested):
        title = f"{'   ' * depth}{member.name} ({member.kind.rpartition('>')[2]})"
        weights = weights_under(member)
        cells = [title, _shapes(outline.ports.get(member)), f"{_count(weights):,}", _formats(member)]
        flag = "Y" if any(variable.trainable for variable in weights) else "N" if weights else "-"
        table.add_row(*map(Text, [*cells, *[flag] * show_trainable]))
    weights = weights_under(outline.root)
    trainable = _count([variable for variable in weights if variable.trainable])
    console = Console(width=line_length)
    with console.capture() as capture:
        console.print(Text(f'Model: "{outline.root.name}"'), table, sep="\n")
        console.print(Text(f" Total params: {_count(weights):,}\n Trainable params: {trainable:,}"))
        console.print(Text(f" Non-trainable params: {_count(weights) - trainable:,}"))
    (print_fn or print)(capture.get().rstrip("\n"))


def _between(members: list[Member], layer_range: Sequence[str] | None) -> list[Member]:
    if layer_range is None:
        return members
    matches = [index for index, x in enumerate(members) if any(re.match(pattern, x.name) for pattern in layer_range)]
    return members[min(matches) : max(matches) + 1]


def _rows(members: list[Member], expand_nested: bool, depth: int = 0) -> Iterator[tuple[Member, int]]:
    for member in members:
        yield member, depth
        if expand_nested and member.is_model:
            yield from _rows(member.layers, expand_nested, depth + 1)


def _shapes(port: Port | None) -> str:
    tensors = (y.call if isinstance(y, BeforeNorm) else y for y in leaves_of(port and port.outputs))
    return ", ".join("?" if y is None else str(y.shape) for y in tensors)


def _formats(member: Member) -> str:
    """Those of its weights, and then those of its outputs."""
    members = member.tree()
    weights = [x.weight_precision for each in members for x in each.calls if isinstance(x, QuantizeWrapper)]
    outputs = [quantizer.precision for each in members for quantizer in each.ranges]
    return ", ".join(dict.fromkeys(precision.format.name for precision in (*weights, *outputs) if precision))


def _count(variables: list[keras.Variable]) -> int:
    return sum(math.prod(variable.shape) for variable in variables)
