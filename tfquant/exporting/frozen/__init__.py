"""Frozen TensorFlow graphs, written from a Keras model."""

from tfquant.exporting.frozen.writer import write_frozen
