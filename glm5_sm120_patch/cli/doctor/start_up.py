"""What start-up would say: the state of each patch, and the plan or its refusal."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from glm5_sm120_patch import report
from glm5_sm120_patch.cli.doctor import rehearsal
from glm5_sm120_patch.cli.doctor.finding import PROBLEM, UNCHECKED, WARNING, Finding, refused
from glm5_sm120_patch.cli.doctor.model import Model
from glm5_sm120_patch.core import host, settings
from glm5_sm120_patch.core.errors import Refusal, some_of
from glm5_sm120_patch.planning import cache_format, flash, limits
from glm5_sm120_patch.shim import ledger

_TIMEOUT_SECONDS = 300


def examine(
    sm: int | None,
    tp: int | None,
    dcp: int,
    model: Model | None,
    features: list[str],
    *,
    is_here: bool,
    is_ours: bool,
) -> tuple[dict[str, Any], list[Finding]]:
    """The ledger, as `status()` gives it, and what follows from it."""
    status: dict[str, Any] = report.describe_process()
    findings = list(_rules_without_vllm(sm, model)) if sm and is_ours else []
    answer: dict[str, Any] = {}
    if status["vllm"] is None:
        cause = "vLLM is not installed"
        message = (
            f"{cause} in this Python, so the patches were not probed, and only some of start-up's "
            "rules were applied. Run doctor where vLLM is."
        )
        findings.append(Finding(PROBLEM if is_here else UNCHECKED, "vllm", message))
    else:
        to_plan = _as_plain_data(model) if model and is_ours else None
        answer = ask_vllm(
            {"sm": sm, "tp": tp or dcp, "dcp": dcp, "model": to_plan, "features": features}
        )
        cause = "vLLM did not load"
        findings += _findings_in(answer, is_here=is_here, is_ours=is_ours)
        if not status["vllm_tested"]:
            message = f"vLLM {status['vllm']} is untested. It runs if its code passes the probes."
            findings.append(Finding(WARNING, "vllm", message))
    for patch in status["patches"]:
        outcome = answer.get("patches", {}).get(patch["name"], (rehearsal.NOT_PROBED, cause))
        patch["state"], patch["detail"] = outcome
    status["plan"] = answer.get("plan")
    return status, findings


def cache_formats(model: Model, sm: int) -> dict[str, str]:
    """The formats that the plan allows, the more exact first, with their --kv-cache-dtype."""
    formats = {}
    # Only bfloat16 is a name that every release knows, and only there can "auto" mean fp8.
    for flag in ("bfloat16" if model.dtype == "bfloat16" else "auto", "fp8"):
        with contextlib.suppress(Refusal):
            formats[cache_format.choose(flag, model.dtype, sm, flash.why_no_fp8_cache(model))] = (
                flag
            )
    return formats


def ask_vllm(question: dict[str, Any]) -> dict[str, Any]:
    print("Importing vLLM to probe it...", file=sys.stderr, flush=True)
    search_path = os.pathsep.join(map(os.path.abspath, sys.path))
    environment = {**os.environ, settings.VARIABLE: "auto", "PYTHONPATH": search_path}
    with tempfile.TemporaryDirectory() as folder:
        asked, answered = Path(folder, "question.json"), Path(folder, "answer.json")
        asked.write_text(json.dumps(question))
        try:
            done = subprocess.run(
                [sys.executable, "-m", rehearsal.__name__, asked, answered],
                cwd=folder,
                env=environment,
                capture_output=True,
                errors="replace",
                timeout=_TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            return {"error": f"no answer in {_TIMEOUT_SECONDS} s"}
        if answered.exists():
            return json.loads(answered.read_text())
    last_words = done.stderr.strip().rpartition("\n")[2][:300]
    return {"error": last_words or f"exit status {done.returncode}"}


def _as_plain_data(model: Model) -> dict[str, Any]:
    return {"architecture": model.architecture, "dtype": model.dtype, "fields": vars(model.config)}


def _rules_without_vllm(sm: int, model: Model | None) -> Iterator[Finding]:
    try:
        limits.check_gpu(sm)
        if model:
            limits.check_model(rehearsal.model_config(**_as_plain_data(model)))
    except Refusal as refusal:
        yield refused(refusal)


def _findings_in(answer: dict[str, Any], *, is_here: bool, is_ours: bool) -> Iterator[Finding]:
    if "error" in answer:
        message = f"vLLM did not load, so nothing was probed: {answer['error']}"
        yield Finding(PROBLEM if is_here else UNCHECKED, "vllm", message)
        return
    if "refusal" in answer:
        yield refused(Refusal(answer["refusal"]))
    if "plan_error" in answer:
        message = f"The plan's rules could not be run on this vLLM: {answer['plan_error']}"
        yield Finding(UNCHECKED, "plan", message)
    if not is_ours:
        return
    for name, (state, detail) in answer["patches"].items():
        if state not in (ledger.APPLIED, ledger.SKIPPED, rehearsal.NOT_PROBED):
            fix = f"Install a tested release of vLLM, such as {host.TESTED_RELEASES[-1]}."
            yield Finding(PROBLEM, "patches", f"Patch '{name}' {detail or state}. {fix}")
    if blind := [name for name, (s, _) in answer["patches"].items() if s == rehearsal.NOT_PROBED]:
        message = f"Not probed: {some_of(blind)}. Run doctor on the machine that will serve."
        yield Finding(UNCHECKED, "patches", message)
