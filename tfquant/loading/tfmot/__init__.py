"""Models that tfmot has quantized, pruned or clustered."""
