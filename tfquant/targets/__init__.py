"""The list of targets. Nothing outside a target's folder knows its name."""

from tfquant.graph.target import add_target
from tfquant.targets.micro import EthosU, TFLiteMicro
from tfquant.targets.migraphx import MIGraphX
from tfquant.targets.ryzen_ai import RyzenAI
from tfquant.targets.tensorrt import TensorRT

for target in (MIGraphX(), RyzenAI(), TensorRT(), TFLiteMicro(), EthosU()):
    add_target(target)
