"""From a Keras model to a flat graph: copying it, and opening its blocks."""

from tfquant.tracing.copying import Copier
from tfquant.tracing.inputs import example_for
from tfquant.tracing.trace import trace, trace_quantized
