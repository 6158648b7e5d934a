"""The list of targets. Nothing outside a target's folder knows its name."""

from tfquant.graph.target import add_target
from tfquant.targets.genai import OnnxRuntimeGenAI
from tfquant.targets.litert import LiteRT
from tfquant.targets.micro import EthosU, TFLiteMicro
from tfquant.targets.migraphx import MIGraphX
from tfquant.targets.onnxruntime import OnnxRuntime
from tfquant.targets.ryzen_ai import RyzenAI
from tfquant.targets.tensorrt import TensorRT

# The first to take a kind of file writes it for a model that was made for no other.
for target in (OnnxRuntime(), OnnxRuntimeGenAI(), LiteRT(), MIGraphX(), RyzenAI(), TensorRT(), TFLiteMicro(), EthosU()):
    add_target(target)
