"""From a Keras model to a flat graph: copying it, and opening its blocks."""

from tfquant.tracing.copying import Copier
from tfquant.tracing.trace import example_for, trace, trace_quantized
