import json
import os
import socket
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).with_name("replicas.py")


def start(strategy, **environment):
    command = [sys.executable, SCRIPT, strategy]
    return subprocess.Popen(
        command, env=os.environ | environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def results_of(*processes):
    try:
        outputs = [process.communicate(timeout=300) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes), outputs[0][1][-3000:]
    return [json.loads(stdout.splitlines()[-1]) for stdout, _ in outputs]


def test_mirrored_fit_keeps_ranges_identical_and_is_deterministic():
    ((uncalibrated, calibrated, repeated),) = results_of(start("mirrored"))
    for run in (uncalibrated, calibrated):
        first, second = run["ranges"]
        assert first == second
        assert run["losses"][-1] < 0.5 * run["losses"][0]
    assert repeated == calibrated


def test_two_workers_end_with_identical_ranges():
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in (one, other)]}
    configs = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}) for index in (0, 1)]
    chief, worker = results_of(*(start("workers", TF_CONFIG=config) for config in configs))
    for first, second in zip(chief, worker, strict=True):
        assert first["ranges"] == second["ranges"]
        assert first["losses"][-1] < 0.5 * first["losses"][0]
