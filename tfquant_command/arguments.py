"""The command's subcommands and flags. It imports nothing of tfquant, so that `--help` does not wait for TensorFlow."""

import csv
import importlib.metadata
from argparse import ArgumentParser, ArgumentTypeError

COMMANDS = {
    "quantize": "Calibrates a float model and writes the quantized one.",
    "export": "Writes a file for a runtime, and checks it against the model.",
    "run": "Runs an exported ONNX or TFLite file, and writes its outputs as real numbers.",
    "dump": "Writes every weight and activation as integers.",
    "inspect": "Shows what each layer would become, and why.",
    "compare": "Shows where a quantized model loses accuracy, or what an exported file gives in its runtime.",
    "search": "Finds a mixed-precision recipe for a budget.",
    "prune": "Cuts the channels that matter least, and writes the smaller float model.",
}


def make_parser() -> ArgumentParser:
    """The parser of every subcommand."""
    parser = ArgumentParser("tfquant", description="Quantizes Keras models and exports them, checked.")
    parser.add_argument("--version", action="version", version=f"tfquant {importlib.metadata.version('tfquant')}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="command")

    def command(name: str, *, output: str | None = None, json: bool = False) -> ArgumentParser:
        sub = subparsers.add_parser(name, help=COMMANDS[name], description=COMMANDS[name], allow_abbrev=False)
        sub.add_argument("model", help="a .keras or .h5 file, a Keras 2 SavedModel folder, or hf://NAME")
        sub.add_argument(
            "--code", action="append", default=[], metavar="FILE", help="Python that defines custom layers"
        )
        sub.add_argument("--unsafe", action="store_true", help="run code stored in the model file, such as a Lambda's")
        if output:
            sub.add_argument("-o", "--output", required=True, help=output)
        if json:
            sub.add_argument("--json", action="store_true", help="print JSON")
        return sub

    quantize = command("quantize", output="the .h5 or .keras file to write")
    _add_recipe(quantize)
    _add_data(quantize, "typical inputs; without them the ranges must come from training", required=False)

    export = command("export", output="the .onnx, .tflite, .pb or .h file to write, or the target's folder", json=True)
    _add_data(export, "inputs to check the file on; without them they are generated", required=False)
    export.add_argument("--no-float", dest="allow_float", action="store_false", help="fail if anything runs in float")
    export.add_argument("--target", help="the runtime or chip to write for; the default is the recipe's")
    _add_interface(export)
    export.add_argument("--input-range", type=_numbers, metavar="LOW,HIGH", help="of raw values: 0,255 for a camera")
    export.add_argument("--labels", metavar="FILE", help="class names, one a line, for a .tflite file's metadata")
    export.add_argument("--batch-size", type=int, help="fix the batch dimension")
    export.add_argument("--layout", type=str.upper, choices=("NHWC", "NCHW"), default="NHWC", help="of ONNX inputs")
    export.add_argument("--opset", type=int)
    export.add_argument(
        "--float16", nargs="*", metavar="OP", help="convert all operations, or those named; for .tflite, the weights"
    )
    export.add_argument("--no-pack", dest="pack", action="store_false", help="store 4-bit values in 8-bit tensors")
    export.add_argument("--vnni", action="store_true", help="no x86 CPU without VNNI will run the file")
    export.add_argument("--allow-mismatch", action="store_true", help="write a file that is far from its model")
    export.add_argument("--cache", action="store_true", help="give a causal model's ONNX file a key-value cache")
    export.add_argument("--tokenizer", metavar="FOLDER", help="or hf://NAME: the tokenizer's files, for a folder")
    export.add_argument("--float-bias", action="store_true", help="store biases as float32")

    run = subparsers.add_parser("run", help=COMMANDS["run"], description=COMMANDS["run"], allow_abbrev=False)
    run.add_argument("model", help="an .onnx or .tflite file")
    run.add_argument("-o", "--output", required=True, help="the .npy file to write, or .npz for several outputs")
    run.add_argument("--batch-size", type=int, help="samples to run at once; with a state, the number of streams")
    _add_data(run, "the inputs", required=True)

    dump = command("dump", output="the folder to write")
    _add_data(dump, "inputs whose activations to write; without them, only the weights", required=False)
    dump.add_argument("--floats", action="store_true", help="write the float values too")

    _add_recipe(command("inspect", json=True))

    compare = command("compare", json=True)
    compare.add_argument("quantized", help="the quantized model's file, or an exported .onnx or .tflite file")
    compare.add_argument("-o", "--output", help="an HTML page to write")
    compare.add_argument("--labels", metavar="FILE", help="a .npy or .csv file, if the data holds no labels")
    _add_data(compare, "inputs to compare the models on", required=True)

    search = command("search", json=True)
    search.add_argument("-o", "--output", help="the recipe file to write; without it, the recipe is printed")
    search.add_argument("--average-bits", type=float, help="over the weights")
    search.add_argument("--min-sqnr", type=float, help="in dB")
    search.add_argument("--max-drop", type=float, help="in accuracy, where 0.01 is a point, or in mean squared error")
    search.add_argument("--labels", metavar="FILE", help="a .npy or .csv file, if the data holds no labels")
    _add_budgets(search)

    prune = command("prune", output="the .h5 or .keras file to write")
    prune.add_argument("--keep", type=float, help="in place of budgets, the share of each layer's channels to keep")
    _add_budgets(prune)
    return parser


def _add_budgets(parser: ArgumentParser) -> None:
    parser.add_argument("--max-bytes", type=int, help="the exported file's size, if the recipe has a target")
    parser.add_argument("--max-arena", type=int, help="the bytes of RAM for a microcontroller's arena")
    _add_interface(parser)
    _add_recipe(parser)
    _add_data(parser, "typical inputs", required=True)


def _add_interface(parser: ArgumentParser) -> None:
    parser.add_argument("--accelerator", help="the NPU to compile for, where the target has several")
    for flag in ("--input-type", "--output-type"):
        parser.add_argument(flag, type=_types, default="float32", help="float32, int8, uint8, int16, or a=int8,b=int16")


def _add_recipe(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--recipe", default="int8", help="a preset such as int8 or w4a8, a target's name, or a JSON or quantemu file"
    )


def _add_data(parser: ArgumentParser, purpose: str, *, required: bool) -> None:
    group = parser.add_argument_group("data", "The model gets (x * scale - mean) / std. Images are read as 0 to 255.")
    group.add_argument("--data", required=required, help=f"a .npy, .npz, .csv, .tsv or .txt file, or images: {purpose}")
    group.add_argument("--key", help="the array to take from a .npz file")
    group.add_argument("--scale", type=_number, default=1.0, help="such as 1/255")
    group.add_argument("--mean", type=_numbers, default=(0.0,), help="one number, or one a channel: 0.485,0.456,0.406")
    group.add_argument("--std", type=_numbers, default=(1.0,), help="as --mean")
    group.add_argument("--columns", type=_names, default=(), help="a table's features in order, by name or number: a,b")
    group.add_argument("--label", metavar="COLUMN", help="a table's column of labels, by name or by number from 1")
    group.add_argument("--header", type=_line, metavar="LINE", help="the line with a table's column names, or none")
    group.add_argument("--decimal", choices=(".", ","), metavar="MARK", help="a table's decimal mark: . or ,")
    group.add_argument("--delimiter", type=_character, metavar="MARK", help="what separates a table's columns, or tab")
    group.add_argument("--steps", type=int, help="the most batches to use")


def _types(text: str) -> str | dict[str, str]:
    return {name: dtype for name, _, dtype in (x.rpartition("=") for x in text.split(","))} if "=" in text else text


def _names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in next(csv.reader([text], skipinitialspace=True)))


def _line(text: str) -> int:
    if text.lower() != "none" and not text.isdecimal():
        raise ArgumentTypeError(f"{text!r} is neither a line's number nor none")
    return int(text) if text.isdecimal() else 0


def _character(text: str) -> str:
    character = "\t" if text.lower() in ("tab", "\\t") else text
    if len(character) != 1:
        raise ArgumentTypeError(f"{text!r} is neither one character nor tab")
    return character


def _number(text: str) -> float:
    try:
        numerator, _, denominator = text.partition("/")
        return float(numerator) / float(denominator or 1)
    except (ValueError, ZeroDivisionError):
        raise ArgumentTypeError(f"{text!r} is not a number such as 0.5 or 1/255") from None


def _numbers(text: str) -> tuple[float, ...]:
    return tuple(map(_number, text.replace(",", " ").split() or [text]))
