"""The layers of a quantized model."""

from tfquant.layers.cells import QuantizedCell
from tfquant.layers.grid import Grid, grid_for_range
from tfquant.layers.operation import Operation
from tfquant.layers.parts import AttentionOutput, AttentionSoftmax, ChannelScale, Regroup
from tfquant.layers.quantizer import Quantizer, intercept
from tfquant.layers.smoothing import Smoothing
from tfquant.layers.tied import TiedTable
from tfquant.layers.wrapper import QuantizeWrapper, unwrapped
