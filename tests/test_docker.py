"""The Docker scripts against a mock `docker`, and the guard for a vendor's TensorFlow against the real pip."""

import csv
import json
import os
import shutil
import subprocess
import sys
import venv
import zipfile
from itertools import pairwise
from pathlib import Path

import pytest

DOCKER = Path(__file__).parents[1] / "docker"
MOCKS = {
    "docker": """case $1 in
        image) [ -n "$LABEL" ] && echo "$LABEL" ;;
        info) echo "[name=seccomp,profile=builtin $SECURITY]" ;;
        *) printf '%s\\0' "$@"; exit "${STATUS:-0}" ;;
    esac""",
    "id": 'if [ "$1" = -u ]; then echo "${CALLER:-1234}"; else echo 567; fi',
    "stat": '[ -z "$NO_GPU" ] && printf "%s\\n" 109 44 109',
}


@pytest.fixture
def script(tmp_path):
    """Runs a script of a checkout in "my checkout". Its output is the arguments that docker got."""
    shutil.copytree(DOCKER, tmp_path / "my checkout/docker")
    for name, body in MOCKS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)

    def run(name, *arguments, cwd=tmp_path, **variables):
        variables["PATH"] = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
        command = [tmp_path / f"my checkout/docker/docker_{name}.sh", *arguments]
        return subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)

    return run


def docker_arguments(result):
    assert result.returncode == 0, result.stderr
    return result.stdout.split("\0")[:-1]


def values(arguments, option):
    return [value for name, value in pairwise(arguments) if name == option]


@pytest.mark.parametrize(("target", "base"), [("cpu", "python:"), ("gpu", "python:"), ("rocm", "rocm/tensorflow:")])
def test_build_names_the_image_and_its_base(script, tmp_path, target, base):
    arguments = docker_arguments(script("build", "-t", target))
    assert (arguments[0], arguments[-1]) == ("build", str(tmp_path / "my checkout"))
    assert values(arguments, "--file") == [str(tmp_path / "my checkout/docker/Dockerfile")]
    assert values(arguments, "--tag") == [f"tfquant:{target}"]
    settings = dict(value.split("=") for value in values(arguments, "--build-arg"))
    assert settings["TARGET"] == target
    assert settings["BASE"].startswith(base)


def test_build_takes_the_framework_flag_of_vitis_ai(script):
    assert docker_arguments(script("build", "-t", "gpu", "-f", "tf2")) == docker_arguments(script("build", "-t", "gpu"))


def test_build_takes_another_base_and_docker_options(script):
    arguments = docker_arguments(script("build", "-t", "rocm", "-b", "mine:1", "--", "--label", "a=b c"))
    assert "BASE=mine:1" in values(arguments, "--build-arg")
    assert values(arguments, "--label") == ["a=b c"]


@pytest.mark.parametrize(
    ("target", "gpus", "devices", "groups"),
    [("cpu", [], [], []), ("gpu", ["all"], [], []), ("rocm", [], ["/dev/kfd", "/dev/dri"], ["109", "44"])],
)
def test_run_passes_the_devices_of_the_image_whatever_its_name(script, target, gpus, devices, groups):
    arguments = docker_arguments(script("run", "renamed:1", LABEL=target))
    assert (arguments[0], arguments[-1]) == ("run", "renamed:1")
    assert [values(arguments, option) for option in ("--gpus", "--device", "--group-add")] == [gpus, devices, groups]
    assert values(arguments, "--user") == ["1234:567"]
    assert "--tty" not in arguments  # Docker refuses it in a pipe.


@pytest.mark.parametrize("name", ["my models", 'é, "b":$(c) & *'])
def test_run_mounts_the_working_folder_and_keeps_the_command_as_typed(script, tmp_path, name):
    (tmp_path / name).mkdir()
    typed = ["--network=none", "tfquant:cpu", "tfquant", "export", name, "", "--help"]
    arguments = docker_arguments(script("run", *typed, cwd=tmp_path / name, LABEL="cpu"))
    assert arguments[-len(typed) :] == typed
    (mount,) = csv.reader(values(arguments, "--mount"))
    assert mount == ["type=bind", f"source={tmp_path / name}", "target=/workspace"]
    assert values(arguments, "--workdir") == ["/workspace"]


@pytest.mark.parametrize(
    ("variables", "user"),
    [
        ({"CALLER": "0", "SUDO_UID": "1001", "SUDO_GID": "1002"}, "1001:1002"),
        ({"CALLER": "0"}, "0:0"),
        ({"SUDO_UID": "1001", "SUDO_GID": "1002"}, "1234:567"),
        ({"SECURITY": "name=rootless"}, "0:0"),
    ],
)
def test_run_leaves_files_to_the_caller(script, variables, user):
    assert values(docker_arguments(script("run", "tfquant:cpu", LABEL="cpu", **variables)), "--user") == [user]


def test_the_exit_status_is_dockers(script):
    assert script("build", "-t", "cpu", STATUS="7").returncode == 7
    assert script("run", "tfquant:cpu", "false", LABEL="cpu", STATUS="7").returncode == 7


@pytest.mark.parametrize(
    ("command", "variables", "message"),
    [
        ("build", {}, "Choose a target"),
        ("build -t", {}, "-t needs a value"),
        ("build -t cpu -f pytorch", {}, "only framework is tf2"),
        ("build -t cuda", {}, "Unknown target 'cuda'"),
        ("build -t cpu --no-cache", {}, "go after --"),
        ("run", {}, "Name an image"),
        ("run -v a:b tfquant:cpu", {"LABEL": "cpu"}, "--name=value"),
        ("run tfquant:cpu", {}, "Cannot find the image"),
        ("run ubuntu", {"LABEL": "<no value>"}, "not a tfquant image"),
        ("run tfquant:rocm", {"LABEL": "rocm", "NO_GPU": "1"}, "needs an AMD GPU"),
    ],
)
def test_mistakes_are_explained_and_start_nothing(script, command, variables, message):
    result = script(*command.split(), **variables)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


def write_wheel(folder, name, version, *requirements):
    info = f"{name}-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    path = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{info}/METADATA", "\n".join(metadata + [f"Requires-Dist: {r}" for r in requirements]))
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/top_level.txt", name.removesuffix("_rocm"))
        wheel.writestr(f"{info}/RECORD", "")
    return path


def test_a_vendors_tensorflow_is_kept(tmp_path):
    venv.create(tmp_path / "base", symlinks=True)
    python = tmp_path / "base/bin/python"
    keep = [python, DOCKER / "keep_tensorflow.py"]
    assert "exactly one TensorFlow" in subprocess.run(keep, capture_output=True, text=True).stderr

    with zipfile.ZipFile(write_wheel(tmp_path, "tensorflow_rocm", "2.20.0.dev0+selfbuilt", "protobuf<6")) as wheel:
        wheel.extractall(next(tmp_path.glob("base/lib/*/site-packages")))
    for minor, protobuf in ((20, "5"), (22, "7")):
        write_wheel(tmp_path, "tensorflow", f"2.{minor}.0")
        write_wheel(tmp_path, "tf_keras", f"2.{minor}.0", f"tensorflow>=2.{minor},<2.{minor + 1}")
        write_wheel(tmp_path, "protobuf", protobuf)

    def would_install(*requirements):
        pip = [sys.executable, "-m", "pip", "--python", python, "install", "--dry-run", "--quiet", "--report=-"]
        report = subprocess.check_output([*pip, "--no-index", f"--find-links={tmp_path}", *requirements])
        return {item["metadata"]["name"]: item["metadata"]["version"] for item in json.loads(report)["install"]}

    assert would_install("tf-keras", "protobuf") == {"tensorflow": "2.22.0", "tf_keras": "2.22.0", "protobuf": "7"}
    requirement = subprocess.check_output(keep, text=True).strip()
    assert would_install(requirement, "tf-keras", "protobuf") == {"tf_keras": "2.20.0", "protobuf": "5"}
