"""The oldest runtime in which a TFLite file is right. An older one refuses an operator or its version."""

from typing import NamedTuple

from tfquant.exporting.tflite.editor import Op, Subgraph


class Release(NamedTuple):
    """A runtime's package and version, and the first version of each operator that no earlier release here has."""

    package: str
    version: str
    tensorflow: str
    """The TensorFlow of its time, by which `min_runtime_version` counts."""
    new_versions: dict[str, int]


# The first is the oldest that was tried. LiteRT is TFLite's later name.
_TFLITE = Release("tflite-runtime", "2.14.0", "2.14.0", {})
_LITERT_1_0 = Release(
    "ai-edge-litert",
    "1.0.1",
    "2.17.0",
    {"CAST": 6, "DYNAMIC_UPDATE_SLICE": 2, "FULLY_CONNECTED": 11, "GATHER": 7, "GATHER_ND": 5, "DILATE": 1},
)
_LITERT_1_2 = Release("ai-edge-litert", "1.2.0", "2.19.0", {"CAST": 7, "DYNAMIC_UPDATE_SLICE": 3, "TRANSPOSE": 7})
_LITERT_2_0 = Release("ai-edge-litert", "2.0.3", "2.20.0", {"DYNAMIC_UPDATE_SLICE": 4, "PAD": 5, "PADV2": 5})
_LITERT_2_1 = Release(
    "ai-edge-litert", "2.1.0", "2.21.0", {"CAST": 8, "EQUAL": 5, "FULLY_CONNECTED": 14, "NOT_EQUAL": 4, "SLICE": 7}
)
_RELEASES = (_TFLITE, _LITERT_1_0, _LITERT_1_2, _LITERT_2_0, _LITERT_2_1)


def oldest_release(subgraphs: list[Subgraph]) -> Release:
    """Of those that were tried."""
    ops = [op for subgraph in subgraphs for op in subgraph.ops]
    return next((release for release in reversed(_RELEASES) if any(_needs(op, release) for op in ops)), _TFLITE)


def needs_of(release: Release) -> dict[str, str]:
    """As the report has them: the oldest version of each package that runs the file."""
    return {_LITERT_1_0.package: _LITERT_1_0.version, release.package: release.version}


def _needs(op: Op, release: Release) -> bool:
    if release is _LITERT_1_2 and op.kind == "FULLY_CONNECTED" and op.inputs[1].dtype == "int4":
        return True  # Earlier ones have the version, but refuse a scale for each channel.
    return op.kind in release.new_versions and op.version >= release.new_versions[op.kind]
