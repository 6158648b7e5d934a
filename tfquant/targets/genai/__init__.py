"""onnxruntime-genai on a CPU, which generates text from a folder."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import onnx_ir as ir

from tfquant.errors import TfquantError
from tfquant.exporting.job import FOLDER, Artifact, Options
from tfquant.exporting.onnx import write_onnx
from tfquant.exporting.source import Source
from tfquant.graph import Note
from tfquant.recipe.presets import PRESETS
from tfquant.targets.genai import kernels
from tfquant.targets.genai.attention import OPERATOR, fused_steps
from tfquant.targets.genai.folder import MODEL_FILE, folder_files, tokenizer_files
from tfquant.targets.onnxruntime import OnnxRuntime


class OnnxRuntimeGenAI(OnnxRuntime):
    """Its model always has a cache, and uses onnxruntime's own operator for attention if it can."""

    name = "onnxruntime-genai"
    preset: ClassVar[Mapping[str, Any]] = PRESETS["int4-groups"]
    writes_for_others = False

    @property
    def writers(self) -> Mapping[str, Callable[..., Artifact]]:
        return {FOLDER: self._write_folder, ".onnx": self._write_model}

    def edit_onnx(self, graph: ir.Graph) -> None:
        super().edit_onnx(graph)
        kernels.drop_reshapes(graph)
        kernels.join_products(graph)
        kernels.spell_rms_norms(graph)

    def _write_model(self, source: Source, options: Options) -> Artifact:
        artifact = write_onnx(source, replace(options, cache=True), self, fused_steps)
        if not _is_fused(artifact):
            text = f"its attention has standard operators, which are slower, since {OPERATOR} computes something else"
            artifact.notes.append(Note(source.graph.name, text))
        return artifact

    def _write_folder(self, source: Source, options: Options) -> Artifact:
        if len(source.output_names) > 1:
            raise TfquantError("onnxruntime-genai takes a model that returns only its logits. Export the whole task.")
        files = tokenizer_files(options.tokenizer or source.record.hub_name)
        artifact = self._write_model(source, replace(options, stem=MODEL_FILE.removesuffix(".onnx"), tokenizer=None))
        if len(artifact.session.stored_inputs) > 2 + len(artifact.session.links):
            raise TfquantError("The folder is for a model that reads only tokens. Export this one to a .onnx file.")
        vocabulary = source.graph.flat_outputs[0].shape[-1]
        artifact.others |= folder_files(files, artifact.session, vocabulary, _is_fused(artifact))
        artifact.name = MODEL_FILE
        return artifact


def _is_fused(artifact: Artifact) -> bool:
    return any(op == OPERATOR for _, op in artifact.float_ops)
