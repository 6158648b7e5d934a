"""Which tensor gets which grid: from a float graph to one with wrappers and quantizers."""

from tfquant.placement.placer import place_quantizers
