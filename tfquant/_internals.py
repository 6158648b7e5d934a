"""Every hook into Keras and TensorFlow that is not documented API. tests/test_internals.py pins them."""

import contextlib
import functools
import importlib
import inspect
import io
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

# Private modules are imported only where they are used, so that a new Keras can break no more than that feature.
# These two bases are found through the public classes.
Functional: Any = next(cls for cls in keras.Model.__subclasses__() if issubclass(cls, keras.Function))
DropoutRNNCell: Any = next((cls for cls in keras.layers.LSTMCell.__bases__ if cls is not keras.Layer), object)

# What ties a layer to its own identity, graph or training run, and so must start afresh in a copy.
_BOOKKEEPING = {
    *("build", "quantize", "name", "_path", "_parent_path", "_inbound_nodes", "_outbound_nodes", "_call_signature"),
    *("_tracker", "_tracked", "_trainable_variables", "_non_trainable_variables", "_layers", "_metrics"),
    *("_seed_generators", "_losses", "_loss_ids", "_losses_override", "_saved_model_inputs_spec"),
    *("_saved_model_arg_spec", "compiled", "loss", "optimizer", "history", "_compile_config", "_compile_loss"),
    *("_compile_metrics", "_loss_tracker", "train_function", "test_function", "predict_function"),
    *("_distribute_strategy", "_eval_epoch_iterator", "_compiled_trainable_state"),
    *("_self_setattr_tracking", "_self_name_based_restores", "_self_saveable_object_factories", "_self_update_uid"),
    *(f"_self_unconditional_{part}" for part in ("checkpoint_dependencies", "dependency_names")),
    "_self_unconditional_deferred_dependencies",
}


def own_variables(layer: keras.Layer) -> list[keras.Variable]:
    """Those that the layer holds itself, without its sublayers'."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """The layers that it holds directly."""
    return list(layer._layers)


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """`layer` and everything inside it, each once."""
    return keras.Layer._flatten_layers(layer)


def flat_layers(model: keras.Function) -> list[keras.Layer]:
    """The layers that a Functional model calls, as Keras itself lists them."""
    return Functional.layers.fget(model)


def is_called_by_keras() -> bool:
    """Whether the function that asks this was called by Keras's own code, such as that which saves a model."""
    return str(sys._getframe(2).f_globals.get("__name__")).startswith("keras.src.")


def own_attributes(layer: keras.Layer) -> dict[str, Any]:
    """What the layer's class has set, beyond what Keras keeps in every layer and model."""
    return {name: value for name, value in vars(layer).items() if name not in _keras_attributes()}


@functools.cache
def _keras_attributes() -> set[str]:
    x = keras.Input((1,), name="x")
    models = keras.Model(x, keras.layers.Identity(name="y")(x), name="functional"), keras.Sequential(name="sequential")
    set_later = ("stop_training", "stop_evaluating", "stop_predicting", "_build_shapes_dict", "_initial_epoch")
    return {*_BOOKKEEPING, *set_later, *(name for model in models for name in vars(model))}


def set_own_trainable(layer: keras.Layer, trainable: bool) -> None:
    """Sets the flag alone, and not that of its variables and sublayers."""
    layer._trainable = trainable


def replace_sublayer(layer: keras.Layer, name: str, new: keras.Layer) -> None:
    """Sets an attribute that holds a layer, although Keras has locked them."""
    layer._tracker.replace_tracked_value("layers", getattr(layer, name), new)
    object.__setattr__(layer, name, new)


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    """The objects that were passed to Keras's `compile`."""
    return dict(model._compile_config.config)


def before_lora(layer: keras.Layer, name: str) -> Any:
    """The layer's attribute. With LoRA its kernel is a sum, and this is the variable that the adapters add to."""
    return getattr(layer, f"_{name}" if getattr(layer, "lora_enabled", False) else name, None)


def merge_lora(layer: keras.Layer) -> None:
    """Adds the adapters to the kernel, and takes them out of the layer."""
    name = "embeddings" if hasattr(layer, "lora_embeddings_a") else "kernel"
    variable = before_lora(layer, name)
    variable.assign(getattr(layer, name))
    variable.trainable = layer.trainable
    for adapter in f"lora_{name}_a", f"lora_{name}_b":
        delattr(layer, adapter)
    layer.lora_enabled, layer.lora_rank = False, None


def special_tokens(tokenizer: keras.Layer) -> dict[str, str]:
    """Those of a KerasHub tokenizer, by attribute. Its config may lack them."""
    return {name: getattr(tokenizer, name) for name in getattr(tokenizer, "_special_token_attrs", ())}


def set_special_tokens(tokenizer: keras.Layer, tokens: Mapping[str, str]) -> None:
    """Replaces them all, before the tokenizer gets its vocabulary."""
    tokenizer._special_token_attrs = []
    for name, token in tokens.items():
        tokenizer._add_special_token(token, name)


def blank_layer(like: keras.Layer) -> keras.Layer:
    """An empty layer of the same class and name, made without running that class's constructor."""
    base: Any = keras.Model if isinstance(like, keras.Model) else keras.Layer
    layer = base.__new__(type(like))
    base.__init__(layer, name=like.name)
    return layer


def fill_layer(layer: keras.Layer, source: keras.Layer, copy: Callable[[Any], Any]) -> None:
    """Gives a blank layer `copy` of everything that `source` holds, in the order in which files store it."""
    for store in ("trainable_variables", "non_trainable_variables", "layers", "seed_generators"):
        for item in getattr(source, f"_{store}"):
            layer._tracker.add_to_store(store, copy(item))
    # Given a dtype policy, a layer without `get_config` has no config. One without arguments of its own needs none.
    needs_no_config = list(inspect.signature(source.__init__).parameters) == ["kwargs"]
    for name, value in vars(source).items():
        if name in _BOOKKEEPING or (name == "_auto_config" and value is None and needs_no_config):
            continue
        # Tracked, a list such as an augmentation's `value_range` makes saving as .h5 fail.
        is_plain = isinstance(value, list) and value and all(isinstance(item, int | float) for item in value)
        # A stateful layer's state is no weight, and files do not hold it.
        is_state = name == "states" and isinstance(source, keras.layers.RNN)
        (object.__setattr__ if is_plain or is_state else setattr)(layer, name, copy(value))


def functional_of(layer: keras.Layer) -> keras.Function | None:
    """The graph that a Functional or Sequential model runs, unless a subclass has its own `call`."""
    if isinstance(layer, keras.Sequential):
        return layer._functional if type(layer).call is keras.Sequential.call else None
    return layer if isinstance(layer, Functional) and type(layer).call is Functional.call else None


def calls_of(model: keras.Function) -> Iterator[tuple[keras.Operation, tuple, dict, list[keras.KerasTensor]]]:
    """Each call in a Functional model, in running order: operation, arguments, keywords and outputs."""
    for depth in sorted(model._nodes_by_depth, reverse=True):
        for node in model._nodes_by_depth[depth]:
            if node.operation and not node.is_input:
                yield node.operation, node.arguments.args, node.arguments.kwargs, node.outputs


def outputs_by_call(model: keras.Function) -> dict[keras.Operation, list[list[keras.KerasTensor]]]:
    """For each operation, the outputs of its calls in the model, in the order in which files have them."""
    nodes = {node for nodes in model._nodes_by_depth.values() for node in nodes}
    return {op: [node.outputs for node in op._inbound_nodes if node in nodes] for op in model.operations}


def call_that_made(tensor: keras.KerasTensor) -> tuple[keras.Operation, tuple, dict, list[keras.KerasTensor]]:
    """In the form of `calls_of`."""
    operation, index, _ = tensor._keras_history
    node = operation._inbound_nodes[index]
    return operation, node.arguments.args, node.arguments.kwargs, node.outputs


def interface_of(model: keras.Function) -> tuple[Any, Any]:
    """The inputs and outputs of a Functional model, nested as the user gave them."""
    return model._inputs_struct, model._outputs_struct


@functools.cache
def operation_classes() -> dict[str, Any]:
    """The classes behind `keras.ops`, by name: "Add"."""
    classes = [keras.Operation]
    for cls in classes:
        classes.extend(cls.__subclasses__())
    return {cls.__name__: cls for cls in classes if cls.__module__.startswith("keras.src.ops.")}


def get_mask(tensor: Any) -> Any:
    """The Keras mask that travels with a tensor, or None."""
    return _masking().get_keras_mask(tensor)


def set_mask(tensor: Any, mask: Any) -> None:
    """Has a Keras mask travel with a tensor. None takes it off."""
    _masking().set_keras_mask(tensor, mask)


@functools.cache
def _masking() -> Any:
    return importlib.import_module("keras.src.backend.common.masking")


def attention_settings(layer: keras.layers.MultiHeadAttention) -> dict[str, Any]:
    """Its constructor's arguments, with the axes as resolved by `build`."""
    return {**layer.get_config(), "attention_axes": tuple(layer._attention_axes)}


def logits_of(probabilities: tf.Tensor) -> tf.Tensor | None:
    """The input of the softmax or sigmoid that made this tensor. Keras's cross-entropies prefer it."""
    return getattr(probabilities, "_keras_logits", None)


def set_logits(probabilities: tf.Tensor, logits: tf.Tensor | None) -> None:
    """Makes `logits_of(probabilities)` give these."""
    if logits is not None:
        probabilities._keras_logits = logits


def frozen_graph(function: Any) -> tuple[Any, list[str], list[str]]:
    """A concrete function as a GraphDef with constant weights, and its input and output tensors' names."""
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    frozen = convert_variables_to_constants_v2(function, lower_control_flow=False, aggressive_inlining=True)
    return frozen.graph.as_graph_def(), [x.name for x in frozen.inputs], [y.name for y in frozen.outputs]


@contextlib.contextmanager
def substituting(substitutes: Mapping[str, Callable[[tf.Operation], tf.Tensor | None]]) -> Iterator[None]:
    """While this thread traces, the result of each operation of these types is what its function returns, if any."""
    from tensorflow.python.framework import op_callbacks

    def callback(op_type: str, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None) -> Any:
        result = substitutes[op_type](outputs[0].op) if graph is not None and op_type in substitutes else None
        if result is None:
            return None
        return [result if outputs[0].shape.rank is None else tf.ensure_shape(result, outputs[0].shape)]

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


def tflite_from_graph(graph_def: tf.compat.v1.GraphDef, inputs: list[tf.TensorSpec], outputs: list[str]) -> bytes:
    """The native half of `TFLiteConverter`. Its Python half would unpack and repack the result three times."""
    from tensorflow.lite.python.convert import convert_graphdef

    named = [tf.TensorSpec(None, name=name) for name in outputs]
    # Without the update, a loop collects its results with slices of changing size, which static runtimes get wrong.
    options = {"allow_custom_ops": True, "enable_dynamic_update_slice": True}
    return convert_graphdef(graph_def, inputs, named, target_ops={tf.lite.OpsSet.TFLITE_BUILTINS}, **options)


class Substitution(keras.StatelessScope):
    """A scope in which some variables read as other tensors, and all else works as it does outside.

    A plain `StatelessScope` would also swallow updates to batch-norm statistics and seeds.
    """

    def __init__(self, values: list[tuple[keras.Variable, tf.Tensor]]) -> None:
        super().__init__(values, collect_losses=True)
        self.reads: list[keras.Variable] = []

    def get_current_value(self, variable: keras.Variable) -> tf.Tensor | None:
        self.reads.append(variable)
        value = super().get_current_value(variable)
        if value is None and self.original_scope is not None:
            return self.original_scope.get_current_value(variable)
        return value

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        variable, value = update
        self.__exit__()
        variable.assign(value)
        self.__enter__()


def call_traced(function: Any, tensors: list[tf.Tensor]) -> Any:
    """Calls a concrete function on its tensor arguments, without the cost of binding and checking them."""
    return function._call_flat(tensors, function.captured_inputs)


def scratch_graph() -> tf.Graph:
    """A graph to trace in, which can read eager tensors. Its `captures` pairs each with its placeholder."""
    return tf.__internal__.FuncGraph("scratch")


def is_compiling() -> bool:
    """Whether XLA will compile what is being traced, so that it cannot call Python."""
    from tensorflow.python.ops import control_flow_util

    return control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())


def may_need_gradient() -> bool:
    """False when running eagerly with no tape open."""
    from tensorflow.python.eager import record

    return not tf.executing_eagerly() or record.could_possibly_record()


def origin(tensor: keras.KerasTensor) -> tuple[keras.Operation, list[keras.KerasTensor]]:
    """The operation that made a symbolic tensor, and the tensors that it was made from."""
    operation, index, _ = tensor._keras_history
    return operation, operation._inbound_nodes[index].input_tensors


def keras2_nodes(model: Any) -> list[Any]:
    """Each call in a `tf_keras` model, in running order. Empty for a subclassed model or a layer."""
    depths = model._nodes_by_depth if getattr(model, "_is_graph_network", False) else {}
    return [node for depth in sorted(depths, reverse=True) for node in depths[depth] if not node.is_input]


def keras2_metadata(content: bytes) -> str:
    """The JSON that describes the model in a SavedModel's keras_metadata.pb."""
    from tf_keras.protobuf.saved_metadata_pb2 import SavedMetadata

    return next((node.metadata for node in SavedMetadata.FromString(content).nodes if node.node_id == 0), "")


def saved_model_metadata(content: bytes) -> str:
    """The same from saved_model.pb, where older versions put it."""
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    nodes = SavedModel.FromString(content).meta_graphs[0].object_graph_def.nodes
    return nodes[0].user_object.metadata if nodes else ""


def keras2_from_metadata(config: str, input_specs: str, custom_objects: dict[str, Any]) -> tuple[Any, Any]:
    """A `tf_keras` model and its input specs from their JSON, read the way its SavedModel loader reads them."""
    import tf_keras
    from tf_keras.src.saving.legacy.saved_model import json_utils, utils

    with (
        tf_keras.saving.custom_object_scope(custom_objects),
        utils.keras_option_scope(save_traces=False, in_tf_saved_model_scope=True),
    ):
        return tf_keras.models.model_from_json(config, custom_objects), json_utils.decode(input_specs)


def has_keras2_mask(tensor: Any) -> bool:
    """Whether a `tf_keras` tensor carries a mask."""
    return getattr(tensor, "_keras_mask", None) is not None


def saved_bytes(model: keras.Model, as_h5: bool) -> memoryview:
    """What `model.save` would write. That takes only a path."""
    import h5py
    from keras.src.legacy.saving.legacy_h5_format import save_model_to_hdf5
    from keras.src.saving.saving_lib import save_model

    content = io.BytesIO()
    if as_h5:
        with h5py.File(content, "w") as file:
            save_model_to_hdf5(model, file)
    else:
        save_model(model, content)
    return content.getbuffer()


def current_value(variable: keras.Variable) -> np.ndarray:
    """What a variable holds now, even while a function is being traced or a scope stands in for it."""
    with contextlib.nullcontext() if tf.executing_eagerly() else tf.init_scope():
        return variable._value.numpy()


def learning_rate_schedule(optimizer: keras.Optimizer) -> keras.optimizers.schedules.LearningRateSchedule | None:
    """None if the rate is a number."""
    rate = getattr(optimizer, "inner_optimizer", optimizer)._learning_rate
    return rate if isinstance(rate, keras.optimizers.schedules.LearningRateSchedule) else None


def autocasts(variable: keras.Variable) -> bool:
    """Whether mixed precision reads this variable in 16 bits."""
    return variable._autocast


def serialize_shared(layer: keras.Layer) -> dict[str, Any]:
    """A nested layer's config, marked so that a `.keras` file keeps it tied to its other uses.

    Keras adds this mark on seeing the layer again, but by then to a copy that it has thrown away.
    """
    return {**keras.saving.serialize_keras_object(layer), "shared_object_id": id(layer)}


def tfmot_quantizers(wrapper: Any) -> tuple[list[Any], list[Any], Any]:
    """What tfmot's wrapper rounds: each weight as (variable, quantizer, its variables), each activation as
    (function, quantizer, variables before it, variables after it), and its output as (quantizer, variables).

    False stands for the variables of a place that is not rounded, since a quantizer may have None.
    """
    activations = [
        (a.activation, a.quantizer, *(getattr(a, f"_{side}_activation_vars", False) for side in ("pre", "post")))
        for a in wrapper._quantize_activations
    ]
    output = (wrapper._output_quantizers[0], wrapper._output_quantizer_vars) if wrapper._output_quantizers else None
    return list(wrapper._weight_vars), activations, output


def loadable_tfmot_wrapper(wrapper: Any) -> type:
    """tfmot's wrapper class, mended for `.keras` files, which tfmot writes and cannot read.

    When saved, the wrapper's list of variables starts with its layer's once more; when loaded, it does not.
    """

    def load_own_variables(self: Any, store: Any) -> None:
        count = len(self._trainable_weights + self._non_trainable_weights)
        surplus = max(len(store) - count, 0)
        wrapper.load_own_variables(self, {str(i - surplus): store[str(i)] for i in range(surplus, len(store))})

    members = {"load_own_variables": load_own_variables, "__module__": wrapper.__module__}
    return type(wrapper.__name__, (wrapper,), members)


def pass_on_input_shape(layer: keras.Layer, wrapper: keras.Layer) -> None:
    """A Sequential model builds itself from the `input_shape` that its first layer was given."""
    wrapper._input_shape_arg = getattr(layer, "_input_shape_arg", None)
