"""The list of targets. Nothing outside a target's folder knows its name."""

from tfquant.graph.target import add_target
from tfquant.targets.ryzen_ai import RyzenAI

for target in (RyzenAI(),):
    add_target(target)
