"""Compiling a file for an Ethos-U with Vela."""

import csv
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ai_edge_litert import schema_py_generated as schema

from tfquant.exporting.tflite.editor import Operand
from tfquant.exporting.tflite.flatbuffer import read
from tfquant.files import scratch_folder
from tfquant.targets.micro.arena import size_of

_MEMORIES = {"SRAM": "sram", "DRAM": "dram", "On-chip Flash": "on_chip_flash", "Off-chip Flash": "off_chip_flash"}
_PLAN_HEADER = 3
"""The words before the offsets: a version, a subgraph and their number."""


@dataclass(frozen=True)
class CpuOp:
    """An operator that Vela leaves on the CPU."""

    layer: str
    op: str
    reason: str


@dataclass(frozen=True)
class Estimate:
    """Vela's figures, for its default system and memory mode."""

    accelerator: str
    memory: dict[str, int]
    """The bytes used in each kind of memory."""
    cycles: int
    """The NPU's, for one inference. Operators on the CPU add theirs."""
    cpu_ops: list[CpuOp]

    def __str__(self) -> str:
        memory = ", ".join(f"{size:,} bytes of {name}" for name, size in self.memory.items())
        lines = [f"Vela, for {self.accelerator}: {memory}; about {self.cycles:,} NPU cycles"]
        lines.append("On the CPU:" if self.cpu_ops else "On the CPU: nothing")
        return "\n".join([*lines, *dict.fromkeys(f"  {op.layer} ({op.op}): {op.reason}" for op in self.cpu_ops)])


class Compiled(NamedTuple):
    """What Vela makes of a file."""

    content: bytes
    estimate: Estimate
    tensor_size: int
    """The bytes that its tensors take in the arena."""


def compile_for(accelerator: str, content: bytes) -> Compiled:
    """Raises `RuntimeError` if Vela fails."""
    with scratch_folder() as folder:
        Path(folder, "model.tflite").write_bytes(content)
        arguments = ["model.tflite", "--accelerator-config", accelerator, "--output-dir", "."]
        command = [sys.executable, "-m", "ethosu.vela", *arguments]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        if done.returncode:
            errors = re.findall(r".*Error.*", done.stdout + done.stderr)
            raise RuntimeError(errors[-1] if errors else f"it ends with status {done.returncode}")
        (figures,) = csv.DictReader(next(Path(folder).glob("*.csv")).read_text().splitlines())
        compiled = Path(folder, "model_vela.tflite").read_bytes()

    reasons = {(op, y): why for op, y, why in re.findall(r"operator: (\w+), ofm: '(.*)'\nReason: (.*)", done.stdout)}
    cpu_ops = []
    for op in (op for subgraph in read(compiled) for op in subgraph.ops if op.is_builtin):
        reason = reasons.get((op.kind, op.outputs[0].fields.name), "Vela does not say why")
        if any(x.is_float for x in op.inputs + op.outputs):
            is_edge = op.kind in ("QUANTIZE", "DEQUANTIZE")
            reason = "the NPU has no floats" + "; at the model's ends, set input_type and output_type" * is_edge
        cpu_ops.append(CpuOp(op.outputs[0].layer, op.kind, reason))
    memory = {name: round(1024 * float(figures[f"{key}_memory_used"])) for name, key in _MEMORIES.items()}
    used = {name: size for name, size in memory.items() if size}
    estimate = Estimate(accelerator, used, round(float(figures["cycles_total"])), cpu_ops)
    return Compiled(compiled, estimate, _planned_size(compiled))


def _planned_size(compiled: bytes) -> int:
    """Vela's own figure leaves out the fast scratch tensor, which TFLite Micro allocates too."""
    model = schema.ModelT.InitFromPackedBuf(compiled, 0)
    (plan,) = (entry for entry in model.metadata if entry.name == b"OfflineMemoryAllocation")
    offsets = model.buffers[plan.buffer].data.view("int32")[_PLAN_HEADER:].tolist()
    tensors = [Operand(x) for graph in model.subgraphs for x in graph.tensors]
    return max((offset + size_of(x) for offset, x in zip(offsets, tensors, strict=True) if offset >= 0), default=0)
