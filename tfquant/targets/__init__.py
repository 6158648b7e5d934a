"""The list of targets. Nothing outside a target's folder knows its name."""

from tfquant.graph.target import add_target
from tfquant.targets.migraphx import MIGraphX
from tfquant.targets.ryzen_ai import RyzenAI
from tfquant.targets.tensorrt import TensorRT

for target in (MIGraphX(), RyzenAI(), TensorRT()):
    add_target(target)
