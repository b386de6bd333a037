"""The runs that the compatibility table rests on."""

import fcntl
import json
from pathlib import Path

CPU_RUNS = Path(__file__).with_name("cpu_runs.json")
GPU_RUNS = Path(__file__).with_name("gpu_runs.json")


def cpu_runs():
    """What each passing run measured, by (release, sm)."""
    return {(run["release"], run["sm"]): run for run in json.loads(CPU_RUNS.read_text())}


def gpu_runs():
    """Written by whoever ran `make test-gpu`: the card that posed, by (release, sm)."""
    runs = json.loads(GPU_RUNS.read_text())
    return {(run["release"], sm): run["card"] for run in runs for sm in run["posed_as"]}


def record(release, sm, result):
    """Replace one cell, or with None drop it. The others stay, so a few can be run again."""
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # test workers finish at the same time
        runs = cpu_runs()
        runs[release, sm] = result and {"release": release, "sm": sm, **result}
        lines = [json.dumps(run) for _, run in sorted(runs.items()) if run]
        CPU_RUNS.write_text("[\n" + ",\n".join(lines) + "\n]\n")
