"""`export`."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfquant import _internals
from tfquant.data import Batch, Columns
from tfquant.errors import TfquantError, check_choice
from tfquant.exporting.decoding import Decoding
from tfquant.exporting.generating import GENERATED_SAMPLES, generated_inputs
from tfquant.exporting.job import FOLDER, MAX_FILE_BYTES, Artifact, InterfaceTypes, Options, Range
from tfquant.exporting.labels import Labels, labels_by_output
from tfquant.exporting.loops import unroll_loops
from tfquant.exporting.onnx.frozen import convert_frozen
from tfquant.exporting.pixels import with_raw_inputs
from tfquant.exporting.report import ExportReport, describe_float_ops
from tfquant.exporting.source import Source
from tfquant.exporting.states import check_state_grids, with_state_types
from tfquant.exporting.target import choose_target, suffix_of
from tfquant.exporting.verification import NUDGES, Reference, verify
from tfquant.files import PathLike, as_path, protect, replacing
from tfquant.graph import Check, Note, Record, quantizers_in, read_record
from tfquant.graph.sizes import in_parts
from tfquant.graph.stepping import traced_steps
from tfquant.graph.target import TARGETS
from tfquant.loading import as_model
from tfquant.loading.frozen import is_frozen_graph
from tfquant.memory import release_memory
from tfquant.passes.states import open_states
from tfquant.ptq.trainers import is_trainer
from tfquant.quiet import quiet
from tfquant.recipe import Recipe
from tfquant.streaming import Function, Links
from tfquant.streaming.steps import steps_of
from tfquant.tasks import preprocessor_of
from tfquant.tracing import Copier, example_for, trace


@quiet()
def export(
    model: Any,
    path: PathLike,
    data: Any = None,
    *,
    target: str | None = None,
    accelerator: str | None = None,
    allow_float: bool = True,
    allow_mismatch: bool = False,
    input_type: Any = "float32",
    output_type: Any = "float32",
    input_range: Range | Mapping[str, Range] | None = None,
    labels: Labels | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    batch_size: int | None = None,
    layout: str = "NHWC",
    opset: int | None = None,
    float16: bool | Sequence[str] = False,
    pack: bool = True,
    float_bias: bool = False,
    vnni: bool = False,
    cache: bool = False,
    tokenizer: PathLike | None = None,
    steps: int | None = None,
) -> ExportReport:
    """Writes a model to a file, runs the file against the model, and reports the gap and what stays in float.

    Args:
        model: A quantized or float model, or the path of one. For ONNX, also the path of a frozen `.pb` graph.
        path: The suffix picks the format: `.onnx`, `.tflite`, `.pb`, or `.h` for C source. An earlier file survives
            any failure. A target may take a folder instead.
        data: Inputs for the check, of any kind that `quantize` takes. Without, they are generated.
        target: The runtime or chip to write and check the file for. The default is the recipe's.
        accelerator: The NPU to compile for, where the target has several.
        allow_float: If false, an operation that would run in float is an error.
        allow_mismatch: If true, a file that is far from its model is written all the same, with a warning.
        input_type, output_type: "float32", "int8", "uint8" or "int16", or a dict of those by name.
        input_range: The raw values that an integer input's type spans, or a dict of those by name. With (0, 255), a
            uint8 input takes a camera's bytes as they are.
        labels: For a `.tflite` file's metadata: the classes' names, a text file with one a line, or a dict by output.
        mean, std: For the same: the model takes `(pixel - mean) / std`. One number, or one for each channel.
        batch_size: Fixes the batch dimension.
        layout: "NCHW" gives an ONNX file channels-first image inputs.
        opset: The ONNX opset. The default is 17, or what the model's formats need.
        float16: For float models: True converts every ONNX operation, and a list only those named. A `.tflite`
            file gets float16 weights.
        pack: If false, 4-bit values are stored in 8-bit tensors.
        float_bias: Stores the rounded biases as float32, for runtimes that do not dequantize int32.
        vnni: Promises that no x86 CPU without VNNI will run the ONNX file, so that 8-bit weights can stay signed.
        cache: Gives a causal model's ONNX file a key-value cache. An encoder then goes into a file of its own.
        tokenizer: For a folder that holds one: the folder of the tokenizer's files, or a name such as "hf://NAME".
        steps: The most batches to take from `data`.
    """
    path = as_path(path)
    protect(path, model, data, labels)
    if target:
        check_choice("target", target, filter(None, TARGETS))
    if not is_frozen_graph(model):
        model = as_model(model)
    own = read_record(model).target if isinstance(model, keras.Model) else TARGETS[None]
    suffix = suffix_of(path, TARGETS[target] if target else own)
    if tokenizer is not None and suffix != FOLDER:
        raise TfquantError(f"tokenizer does not apply to {suffix} files. Leave it out, or export to a folder.")
    types = (type_names(input_type), type_names(output_type))
    options = Options(*types, batch_size, str(layout).upper(), opset, float16, pack, float_bias, accelerator, vnni)
    options = replace(options, stem=path.stem, mean=_numbers("mean", mean), std=_numbers("std", std))
    options = replace(options, cache=cache, tokenizer=tokenizer)
    if isinstance(input_range, Mapping):
        options = replace(options, input_range={name: _range(ends) for name, ends in input_range.items()})
    elif input_range is not None:
        options = replace(options, input_range=_range(input_range))
    if isinstance(model, keras.Model):
        artifact, reference, record = _convert_model(model, suffix, target, options, labels, data, steps)
    elif labels is not None or cache:
        raise TfquantError(f"{'cache' if cache else 'labels'} does not apply to frozen .pb files. Leave it out.")
    elif suffix == ".onnx":
        artifact, reference = convert_frozen(as_path(model), options, data, steps)
        record = Record()
    else:
        raise TfquantError(f"A frozen graph converts to .onnx only. For {path.suffix}, give the Keras model.")
    if artifact.all_float and not allow_float:
        raise TfquantError(f"Everything would run in float, since {artifact.all_float}. Allow float.")
    if artifact.float_ops and not allow_float:
        raise TfquantError(
            f"These would run in float: {describe_float_ops(artifact.float_ops)}. "
            "Replace those layers, quantize them with a rule, or allow float."
        )

    gaps, session = verify(artifact, reference, allow_mismatch), artifact.session
    main = path / artifact.name if artifact.name else path
    files = {main: artifact.content} | {main.with_name(name): content for name, content in artifact.others.items()}
    with contextlib.ExitStack() as drafts:  # None replaces an earlier file before all are complete.
        for file, content in files.items():
            drafts.enter_context(replacing(file)).write_bytes(content)
    return ExportReport(
        path=path,
        files=list(files),
        size=sum(map(len, files.values())),
        runtime=session.runtime,
        inputs=session.input_names,
        outputs=session.outputs,
        interface=dict(session.metadata.grids),
        gaps=gaps,
        generated_inputs=data is None,
        float_ops=[] if artifact.all_float else artifact.float_ops,
        notes=artifact.notes,
        all_float=artifact.all_float,
        findings=artifact.findings,
        states=dict(session.metadata.states),
        model_sqnrs=dict(record.check.sqnrs),
        model_kls=dict(record.check.kls),
        needs=artifact.needs,
    )


def draft(model: keras.Model, suffix: str, options: Options, data: Any) -> Artifact:
    """The file for the model's own target, neither checked against the model nor written."""
    return _convert_model(model, suffix, None, options, None, data, 1)[0]


def _convert_model(
    model: keras.Model,
    suffix: str,
    target: str | None,
    options: Options,
    labels: Labels | None,
    data: Any,
    steps: int | None,
) -> tuple[Artifact, Reference, Record]:
    """The file, what to check it against, and what the model remembers."""
    chosen, write = choose_target(read_record(model).target, target, suffix, options.accelerator)
    if suffix not in (".onnx", FOLDER):  # Those have external data.
        _check_size(model, suffix)
    weights = sum(math.prod(variable.shape) for variable in model.weights)
    release_memory(weights)
    source, stream, links = open_source(model, data, steps, chosen.name)
    for name, x in zip(source.input_names, source.graph.flat_inputs, strict=True):
        if chosen.has_static_shapes and data is None and None in x.shape[1:]:
            raise TfquantError(f"{name!r} has an open size, which {chosen.name} cannot. Pass data of the size to fix.")
    options.check_names(source.input_names, source.output_names)
    options = replace(options, labels=labels_by_output(source, labels))
    if options.has_metadata and suffix != ".tflite":
        raise TfquantError(f"labels, mean and std are metadata, which {suffix} files do not have. Leave them out.")
    artifact = write(source, with_state_types(source, with_raw_inputs(source, options)))
    release_memory(weights)
    check_state_grids(artifact.session)
    artifact.notes[:0] = [*source.record.notes, *source.record.check.notes, *source.graph.notes]
    if preprocessor := preprocessor_of(model):
        text = f"the file takes what its {type(preprocessor).__name__} returns: {', '.join(source.input_names)}"
        artifact.notes.append(Note(model.name, text))
    if not source.roundings:
        artifact.all_float = "the model is not quantized"
    variants: list[Function] = [functools.partial(source.run, nudge=nudge) for nudge in NUDGES]
    if not links:
        stream = in_parts(source.graph, stream)
    reference = Reference(source.step or source.run, stream, links, variants)
    if artifact.driver:
        reference = Decoding(*artifact.sequences).reference(source, reference)
    return artifact, reference, source.record


def open_source(
    model: Any, data: Any, steps: int | None, target: str | None = None
) -> tuple[Source, Iterator[Batch], Links]:
    """A model as it will be deployed, the batches to run it on, and the states to carry between those."""
    model = as_model(model)
    if is_trainer(model):
        raise TfquantError(f"{model.name!r} has no call. Export one of the models that it holds.")
    _check_exportable(model)
    example, data = example_for(model, data)
    is_mixed = any("16" in layer.compute_dtype for layer in _internals.all_layers(model))
    record = read_record(model).checked_against(model)
    graph = trace(Copier(float32=True)(model) if is_mixed else model, example)
    if target:
        record = record._replace(recipe=replace(record.recipe or Recipe([]), target=target))
    if record.target.breaks_limits(graph):
        record.target.meet_limits(graph := trace(Copier(float32=True)(model), example))
        record = record._replace(check=Check())
        graph.warn_of_notes(f"What is written differs from {model.name!r}")
    if is_mixed:
        graph.note(model.name, "it computes in 16-bit floats; the file, and the check, use float32 between the grids")
    links = open_states(graph, record.states)
    step = traced_steps(graph) if links else None  # With Keras's own loops, for the check.
    unroll_loops(graph, record.target)
    if data is None:
        generated, count = generated_inputs(graph), GENERATED_SAMPLES if links else 1
        stream: Iterator[Batch] = (Batch([np.roll(x, shift) for x in generated]) for shift in range(count))
    else:
        stream, links = steps_of(data, graph.inputs, links, steps, None, Columns(record.columns))
    first = next(stream)
    return Source(record.restore(graph), record, first.inputs, step), itertools.chain([first], stream), links


def _check_exportable(model: keras.Model) -> None:
    if missing := [quantizer.path for quantizer in quantizers_in(model) if not quantizer.is_calibrated]:
        raise TfquantError(
            f"The model is not calibrated: {missing[0]} and {len(missing) - 1} more have no range. "
            "Pass data to quantize, or call tfquant.calibrate or fit first."
        )
    for variable in model.weights:
        values = np.asarray(tf.convert_to_tensor(variable) if "float" in variable.dtype else 0, np.float32)
        if np.isnan(values).any() or (variable.trainable and np.isinf(values).any()):  # A fixed mask may hold -inf.
            raise TfquantError(
                f"{variable.path} holds NaN or infinity, so the model has diverged. "
                "Go back to earlier weights, and train with a lower learning rate."
            )


def _check_size(model: keras.Model, suffix: str) -> None:
    # Quantized weights take at least a byte each here, since they are packed last.
    size = model.count_params() * (1 if quantizers_in(model) else 4) if model.built else 0
    if size > MAX_FILE_BYTES:
        raise TfquantError(f"The weights take {size / 2**30:.1f} GB, and a {suffix} file holds 2 GB. Export to .onnx.")


def type_names(types: Any) -> InterfaceTypes:
    """Takes names, or NumPy's or TensorFlow's types."""

    def name_of(dtype: Any) -> str:
        return getattr(dtype, "name", None) or getattr(dtype, "__name__", None) or str(dtype)

    return {key: name_of(dtype) for key, dtype in types.items()} if isinstance(types, Mapping) else name_of(types)


def _numbers(what: str, values: object) -> tuple[float, ...]:
    numbers = np.ravel(np.asarray([] if values is None else values))
    if numbers.dtype.kind not in "iuf" or not np.isfinite(numbers).all():
        raise TfquantError(f"{what} takes finite numbers, not {str(values)[:80]!r}.")
    return tuple(map(float, numbers))


def _range(ends: object) -> Range:
    return _numbers("input_range", ends)  # type: ignore[return-value]  # `Options` checks that they are two.
