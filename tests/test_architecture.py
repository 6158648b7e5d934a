import ast
import graphlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tfquant.graph.target import TARGETS

ROOT = Path(__file__).parents[1]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def modules():
    for path in (ROOT / "tfquant").rglob("*.py"):
        package = Path(path.relative_to(ROOT).parts[1]).stem
        if not package.startswith("__"):
            yield path, package


def test_imports_follow_the_order_in_the_docs():
    section = (ROOT / "docs/architecture.md").read_text(encoding="utf-8").split("## Packages")[1].split("##")[0]
    order = [name for cell in re.findall(r"^\| (`.*?) \|", section, re.MULTILINE) for name in re.findall(r"\w+", cell)]
    for path, package in modules():
        imported = {name.split(".")[1] for name in imports_of(path) if name.startswith("tfquant.")}
        assert imported <= set(order[: order.index(package) + 1]), path


def test_only_one_module_imports_private_parts():
    private = ("keras.src", "tf_keras.src", "tensorflow.python", "tensorflow.core")
    assert {package for path, package in modules() for name in imports_of(path) if name.startswith(private)} == {
        "_internals"
    }


def test_private_parts_are_imported_only_where_they_are_used():
    body = ast.parse((ROOT / "tfquant/_internals.py").read_text(encoding="utf-8")).body
    assert [node.module for node in body if isinstance(node, ast.ImportFrom) and "." in node.module] == [
        "collections.abc"
    ]


def test_importing_changes_no_global_state():
    script = """
import logging, os, random, sys, warnings
import keras, numpy as np, tensorflow as tf

def state():
    return {
        "environment": dict(os.environ),
        "logging": (logging.root.level, logging.root.handlers[:], tf.get_logger().level),
        "streams": (sys.stdout, sys.stderr, os.fstat(2).st_ino),
        "random": (random.getstate(), np.random.get_state()[1].tobytes()),
        "numpy": (np.geterr(), np.get_printoptions()),
        "keras": (keras.config.dtype_policy().name, tf.config.functions_run_eagerly()),
        "others' objects": [x for x in keras.saving.get_custom_objects().values() if "tfquant" not in x.__module__],
        "heavy imports": {"tf_keras", "tensorflow_model_optimization", "tf2onnx", "onnxruntime"} & set(sys.modules),
    }

before = state()
import tfquant, tfquant.compat, tfquant.compat.tfmot
print([name for name, value in state().items() if value != before[name]])
tf.config.threading.set_intra_op_parallelism_threads(3)  # Raises once TensorFlow's runtime has started.
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (0, "[]"), done.stderr[-2000:]


# onnxruntime and LiteRT are also the runtimes that other targets' files are checked in.
CHIPS = [target for target in TARGETS.values() if target.name and not target.writes_for_others]


@pytest.mark.parametrize("target", CHIPS, ids=lambda target: target.name)
def test_only_its_own_folder_names_a_target(target):
    home = Path(inspect.getfile(type(target)))
    home = home.parent if home.name == "__init__.py" else home
    allowed = (home, ROOT / "tfquant/targets/__init__.py", *(ROOT / "tfquant/compat").glob("vitis*"))
    name = re.compile(target.name.replace("-", "[-_ ]?"), re.IGNORECASE)
    allowed += (ROOT / "tfquant/runtimes",)
    # This field of the export's report is public, and so has to stay.
    texts = {path: path.read_text(encoding="utf-8").replace("missing_in_migraphx", "") for path, _ in modules()}
    users = [path for path, text in texts.items() if name.search(text)]
    assert users
    assert [path for path in users if not any(map(path.is_relative_to, allowed))] == []


def test_no_module_imports_itself_through_others():
    def name_of(path):
        return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")

    paths = {name_of(path): path for path, _ in modules()}
    imports = {
        name: {each if each in paths else each.rpartition(".")[0] for each in imports_of(path)} & paths.keys() - {name}
        for name, path in paths.items()
    }
    graphlib.TopologicalSorter(imports).prepare()
