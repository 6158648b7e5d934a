"""The `vitis_quantize` module of `vai_q_tensorflow2`. docs/from-vitis.md lists what each option does."""

from typing import Any

import keras

from tfquant import _internals
from tfquant.compat import tfmot
from tfquant.compat.vitis import models
from tfquant.compat.vitis.options import (
    FROM_DATA,
    OUTPUT,
    STRATEGIES,
    TRAINING,
    Options,
    checked,
    defaults,
    recipe_for,
    refuse,
)
from tfquant.compat.vitis.strategy import read_strategy, write_strategy
from tfquant.errors import TfquantError, check_choice
from tfquant.exporting import dump
from tfquant.files import PathLike
from tfquant.graph import quantizers_in, read_record
from tfquant.layers import QuantizeWrapper
from tfquant.loading import as_model
from tfquant.loading.types import ModelLike, Objects
from tfquant.ptq import quantize
from tfquant.quiet import quiet
from tfquant.tracing import Copier, example_for, trace

__all__ = ["VitisQuantizer", "quantize_scope"]

# What `Model.predict` takes from arrays at each step.
_KERAS_BATCH_SIZE = 32


def quantize_scope(*custom_objects: Objects) -> keras.utils.CustomObjectScope:
    """A context in which Keras knows these custom objects. tfquant's own layers load without it."""
    return tfmot.quantize_scope(*custom_objects)


class VitisQuantizer:
    """Holds a float model and a strategy. `model_format` may be a strategy's name, as it was in Vitis AI 3.0."""

    def __init__(
        self,
        float_model: ModelLike,
        model_format: str | None = None,
        quantize_strategy: str | None = None,
        custom_quantize_strategy: PathLike | Options | None = None,
        custom_objects: Objects | None = None,
        target: str | None = None,
        target_type: str | None = None,
    ) -> None:
        if model_format in STRATEGIES:
            if quantize_strategy not in (None, model_format):
                raise TfquantError(f"Two strategies are given, {model_format!r} and {quantize_strategy!r}. Keep one.")
            quantize_strategy = model_format
        elif model_format == "pb":
            raise TfquantError("A frozen graph cannot be quantized. Pass the Keras model that it was made from.")
        elif model_format is not None:
            check_choice("model_format", model_format, ("func", "subclass", *STRATEGIES))
        check_choice("quantize_strategy", quantize_strategy or "pof2s", STRATEGIES)
        models.check_target(target, target_type)
        self._strategy = STRATEGIES[quantize_strategy or "pof2s"]
        self._options = defaults(self._strategy)
        if custom_quantize_strategy is not None:
            self.set_quantize_strategy(custom_quantize_strategy)
        self._model = as_model(float_model, custom_objects)

    @quiet()
    def quantize_model(
        self,
        loss: Any = None,
        metrics: Any = None,
        calib_dataset: Any = None,
        calib_batch_size: int | None = None,
        calib_steps: int | None = None,
        eval_dataset: Any = None,
        verbose: int = 0,
        add_shape_info: bool = False,
        input_shape: models.Shapes | None = None,
        configs: Options | None = None,
        **options: Any,
    ) -> keras.Model:
        """Post-training quantization. With `loss`, the result is compiled, and evaluated on any `eval_dataset`."""
        given = checked(self._strategy, configs, options)
        refuse(given, TRAINING, "it belongs to get_qat_model")
        options = self._options | given
        if calib_dataset is None and not options["convert_datatype"]:
            raise TfquantError("quantize_model needs typical inputs. Pass calib_dataset.")
        if loss is None and not (metrics is None and eval_dataset is None):
            raise TfquantError("metrics and eval_dataset need a loss. Pass loss too.")
        _check_output(options, given)
        model = models.with_input_shape(self._model, input_shape)
        quantized = self._quantize(model, options, calib_dataset, calib_batch_size, calib_steps, training=False)
        if options["remove_dropout"]:
            quantized = models.without_dropout(quantized)
        _check_shapes(quantized, add_shape_info)
        if verbose:
            quantized.summary()
        models.write_output(quantized, options)
        if loss is not None:
            quantized.compile(loss=loss, metrics=metrics)
        if eval_dataset is not None:
            quantized.evaluate(*(eval_dataset if isinstance(eval_dataset, tuple) else [eval_dataset]))
        return quantized

    @quiet()
    def get_qat_model(
        self,
        init_quant: bool = False,
        calib_dataset: Any = None,
        calib_batch_size: int | None = None,
        calib_steps: int | None = None,
        configs: Options | None = None,
        **options: Any,
    ) -> keras.Model:
        """A model to `compile` and `fit`. With `init_quant` it starts from post-training quantization."""
        given = checked(self._strategy, configs, options)
        refuse(given, OUTPUT, "files are written by get_deploy_model")
        if bool(init_quant) != (calib_dataset is not None):
            raise TfquantError("init_quant=True and calib_dataset need each other. Pass both or neither.")
        if not init_quant:
            sizes = {"calib_batch_size": calib_batch_size or 0, "calib_steps": calib_steps or 0}
            refuse(given | sizes, [*FROM_DATA, *sizes], "it needs data. Pass init_quant=True and calib_dataset")
        options = self._options | given
        quantized = self._quantize(self._model, options, calib_dataset, calib_batch_size, calib_steps, training=True)
        delay = options["freeze_bn_delay"]
        if options["train_with_bn"] or delay >= 0:
            quantized = models.with_live_norms(quantized, delay if delay >= 0 else None)
        return models.without_dropout(quantized) if given.get("remove_dropout") else quantized

    @staticmethod
    @quiet()
    def get_deploy_model(
        model: ModelLike,
        convert_to_pof2s_quantize_strategy: bool = True,
        convert_to_fs_quantize_strategy: bool = False,
        use_fixneuron_quant: int = 0,
        use_framework_quant: bool = True,
        output_format: str = "",
        onnx_opset_version: int = OUTPUT["onnx_opset_version"],
        output_dir: PathLike = OUTPUT["output_dir"],
        add_shape_info: bool = False,
        input_shape: models.Shapes | None = None,
        dataset: Any = None,
    ) -> keras.Model:
        """A copy of a trained model with fixed batch norms and ranges, within the NPU's limits, and without dropout."""
        if use_fixneuron_quant or not use_framework_quant:
            raise TfquantError(
                "Only TensorFlow's own ops are used. Leave out use_fixneuron_quant and use_framework_quant."
            )
        files = {"output_format": output_format, "onnx_opset_version": onnx_opset_version, "output_dir": output_dir}
        options = checked("pof2s", files, {"convert_to_fs_quantize_strategy": convert_to_fs_quantize_strategy})
        _check_output(options, options)
        if dataset is not None and output_format not in ("onnx", "pb"):
            raise TfquantError("dataset is for checking an exported file. Set output_format to 'onnx' or 'pb' with it.")
        model = as_model(model)
        if not quantizers_in(model):
            raise TfquantError(f"Model {model.name!r} is not quantized. Pass what get_qat_model returned.")
        deployed = models.without_dropout(Copier()(models.with_input_shape(model, input_shape)))
        _check_shapes(deployed, add_shape_info)
        for layer in _internals.all_layers(deployed):
            if isinstance(layer, QuantizeWrapper):
                layer.live = False
        if convert_to_pof2s_quantize_strategy:
            for quantizer in quantizers_in(deployed):
                quantizer.trainable = False
        read_record(deployed).target.meet_limits(graph := trace(deployed))
        graph.warn_of_notes(f"Deploying {model.name!r}")
        models.write_output(deployed, options, dataset)
        return deployed

    @staticmethod
    def dump_model(
        model: ModelLike,
        dataset: Any = None,
        output_dir: PathLike = "./dump_results",
        dump_float: bool = False,
        weights_only: bool = False,
    ) -> None:
        """As `tfquant.dump`."""
        dump(model, dataset, output_dir, floats=dump_float, weights_only=weights_only)

    def dump_quantize_strategy(self, dump_file: PathLike = "quantize_strategy.json", verbose: int = 0) -> None:
        write_strategy(dump_file, self._strategy, self._options, verbose)

    def set_quantize_strategy(self, new_quantize_strategy: PathLike | Options = "quantize_strategy.json") -> None:
        """Sets options for all later calls."""
        self._options = read_strategy(new_quantize_strategy, self._strategy, self._options)

    def _quantize(
        self, model: keras.Model, options: Options, data: Any, batch_size: int | None, steps: int | None, training: bool
    ) -> keras.Model:
        example, data = example_for(model, data)
        inside = models.layers_between(model, example, options["input_layers"], options["output_layers"])
        recipe = recipe_for(self._strategy, options, inside, training)
        if options["convert_relu6_to_relu"]:
            model = models.without_relu6(model, example)
        return quantize(model, data, recipe, steps=steps, batch_size=batch_size or (steps and _KERAS_BATCH_SIZE))


def _check_output(options: Options, given: Options) -> None:
    if options["output_format"] != "onnx":
        refuse(given, ["onnx_opset_version"], "it needs output_format='onnx'")
    if not options["output_format"]:
        refuse(given, ["output_dir"], "it needs an output_format")


def _check_shapes(model: keras.Model, add_shape_info: bool) -> None:
    """Every layer of a Keras 3 model has its shapes already, as far as the inputs fix them."""
    if add_shape_info and any(None in x.shape[1:] for x in model.inputs):
        raise TfquantError("add_shape_info needs inputs of a fixed shape. Pass input_shape.")
