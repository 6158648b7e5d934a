"""The ONNX files of a model with a key-value cache."""

import onnx_ir as ir

from tfquant.caching import Cached, Fuser, with_cache
from tfquant.caching.cache import Uncacheable
from tfquant.errors import TfquantError
from tfquant.exporting.decoding import Decoding
from tfquant.exporting.job import Artifact, Options
from tfquant.exporting.onnx.artifact import as_artifact
from tfquant.exporting.onnx.encoder import split_encoder
from tfquant.exporting.source import Source
from tfquant.graph.graph_def import GraphDef
from tfquant.runtimes.session import Metadata


def add_cache(
    source: Source,
    options: Options,
    graph_def: GraphDef,
    inputs: dict[str, str],
    outputs: dict[str, str],
    fuse: Fuser | None,
) -> Cached:
    """`with_cache`, with errors that name the layer."""
    options.allow_only("cached .onnx", "cache", "opset", "pack", "float_bias", "vnni")
    try:
        cached = with_cache(graph_def, inputs, outputs, fuse)
    except Uncacheable as error:
        where = source.layer_of(error.place) or repr(source.graph.name)
        raise TfquantError(f"{where} can have no key-value cache: {error}. Or export it without one.") from error
    _decoding(source, cached).check_causal(source)
    return cached


def cached_artifact(source: Source, model: ir.Model, cached: Cached, setting: str | None, stem: str) -> Artifact:
    """The decoder's file, with the encoder's beside it if there is one."""
    encoder_model = split_encoder(model, [name for name in source.input_names if name not in (cached.ids, cached.mask)])
    artifact, encoder = as_artifact(model, Metadata(states=cached.states), setting, stem), None
    if encoder_model:
        encoder = as_artifact(encoder_model, Metadata(), setting, f"{stem}_encoder")
        artifact.others |= {f"{stem}_encoder.onnx": encoder.content, **encoder.others}
        artifact.float_ops[:0] = encoder.float_ops
    decoding = _decoding(source, cached)
    artifact.driver = decoding.driver(source, artifact.session, encoder.session if encoder else None)
    artifact.sequences = decoding
    return artifact


def _decoding(source: Source, cached: Cached) -> Decoding:
    names = source.input_names
    return Decoding(names.index(cached.ids), names.index(cached.mask) if cached.mask else None)
