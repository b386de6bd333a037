"""The cards that vLLM would see. nvidia-smi answers without torch and takes no GPU memory."""

from __future__ import annotations

import csv
import os
import subprocess
from typing import NamedTuple

_QUERY = ["--query-gpu=index,uuid,name,compute_cap,memory.total", "--format=csv,noheader,nounits"]


class Gpu(NamedTuple):
    name: str
    sm: int
    memory_gib: float | None


class NoGpu(Exception):
    """The message says why."""


def visible() -> list[Gpu]:
    rows = _ask_driver()
    if (wanted := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        rows = _selected(rows, wanted)
        if not rows:
            raise NoGpu(f"CUDA_VISIBLE_DEVICES={wanted!r} names none that nvidia-smi lists")
    # Cards that share the host's memory, such as GB10, answer "[N/A]".
    return [
        Gpu(name, int(sm.replace(".", "")), int(mib) / 1024 if mib.isdigit() else None)
        for _, _, name, sm, mib in rows
    ]


def _ask_driver() -> list[list[str]]:
    try:
        done = subprocess.run(["nvidia-smi", *_QUERY], capture_output=True, text=True, timeout=60)
    except FileNotFoundError:
        raise NoGpu("nvidia-smi is not on PATH") from None
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NoGpu(f"nvidia-smi failed: {error}") from error
    lines = csv.reader(done.stdout.splitlines(), skipinitialspace=True)
    rows = [row for row in lines if len(row) == 5 and row[3].replace(".", "").isdigit()]
    if not rows:
        raise NoGpu(f"nvidia-smi says {(done.stdout + done.stderr).strip()[:200]!r}")
    return rows


def _selected(rows: list[list[str]], wanted: str) -> list[list[str]]:
    chosen = []
    for name in map(str.strip, wanted.split(",")):
        is_uuid = name.startswith("GPU-")
        matches = [row for row in rows if (row[1].startswith(name) if is_uuid else row[0] == name)]
        if not matches:
            break  # as CUDA does
        chosen.append(matches[0])
    return chosen
