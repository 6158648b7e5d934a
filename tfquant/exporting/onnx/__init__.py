"""ONNX files: tf2onnx converts the graph, and the rewrites here put the trained grids into it."""

from tfquant.exporting.onnx.writer import write_onnx
