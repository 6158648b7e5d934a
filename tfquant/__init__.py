"""Quantization for Keras 3 and TensorFlow 2: what you train is what runs."""

from tfquant import callbacks, formats, targets
from tfquant.analysis import compare, inspect, search
from tfquant.errors import TfquantError, TfquantWarning
from tfquant.exporting import dump, export
from tfquant.formats.fake import fake_quantize
from tfquant.layers import Quantizer, QuantizeWrapper
from tfquant.loading import load
from tfquant.pruning import prune
from tfquant.ptq import calibrate, quantize
from tfquant.recipe import Recipe, Rule
from tfquant.registry import QuantizeConfig, register
from tfquant.runtimes import run
from tfquant.training import distill

__all__ = [
    "QuantizeConfig",
    "QuantizeWrapper",
    "Quantizer",
    "Recipe",
    "Rule",
    "TfquantError",
    "TfquantWarning",
    "calibrate",
    "callbacks",
    "compare",
    "distill",
    "dump",
    "export",
    "fake_quantize",
    "formats",
    "inspect",
    "load",
    "prune",
    "quantize",
    "register",
    "run",
    "search",
]
