"""Applies patches as their targets are imported, and records what became of each."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import wrapt

from glm5_sm120_patch.core import host, settings
from glm5_sm120_patch.core.errors import Refusal
from glm5_sm120_patch.shim import state
from glm5_sm120_patch.shim.patch import Mismatch, Patch

APPLIED, SKIPPED, FAILED, NEVER_FIRED = "applied", "skipped", "failed", "never fired"


@dataclass
class Entry:
    patch: Patch
    state: str = NEVER_FIRED
    detail: str = ""
    originals: list[tuple[Any, str, Any]] = field(default_factory=list)


_entries: dict[str, Entry] = {}


def entry_for(patch: Patch) -> Entry:
    return _entries.get(patch.name) or Entry(patch)


def watch(patches: Iterable[Patch]) -> None:
    """Patch each target now if it is loaded, and otherwise when it is."""
    for patch in patches:
        is_new = patch.name not in _entries
        entry = _entries.setdefault(patch.name, Entry(patch))
        for target in patch.targets:
            if is_new:
                wrapt.register_post_import_hook(functools.partial(_fire, entry), target)
            elif module := sys.modules.get(target):
                _fire(entry, module)


def patches_for(sm: int, features: Collection[str] = ()) -> list[Patch]:
    return [entry.patch for entry in _entries.values() if entry.patch.is_for(sm, features)]


def require_all(sm: int, features: Collection[str] = ()) -> None:
    require(*(patch.name for patch in patches_for(sm, features)))


def require(*names: str) -> None:
    """Refuse unless these patches are in place, or not needed by this vLLM."""
    entries = [_entries[name] for name in names]
    for entry in entries:
        _load_target(entry)
    problems = [
        f"patch '{entry.patch.name}' {entry.detail or entry.state}"
        for entry in entries
        if entry.state not in (APPLIED, SKIPPED)
    ]
    if problems:
        raise Refusal(
            f"vLLM {host.vllm_version()} is not as we expect: {'; '.join(problems)}. Install a "
            f"tested release ({host.TESTED_RELEASES[0]} to {host.TESTED_RELEASES[-1]}), "
            f"or {settings.USE_STOCK}."
        )


def restore_originals() -> None:
    # An engine in this process still calls the wrappers, which leave other engines alone.
    if state.running_plan:
        return
    for entry in _entries.values():
        _unwrap(entry)
        entry.state, entry.detail = NEVER_FIRED, ""


def _fire(entry: Entry, module: ModuleType) -> None:
    """Never raises: that would fail vLLM's import, and a second import would be unpatched."""
    if entry.state != NEVER_FIRED or not state.is_active:
        return
    try:
        if _skip_if_not_needed(entry):
            return
        for path, wrapper in entry.patch.probe(module).items():
            parent, name, original = wrapt.resolve_path(module, path)
            setattr(parent, name, wrapt.FunctionWrapper(original, wrapper))
            entry.originals.append((parent, name, original))
        entry.state = APPLIED
    except Exception as error:
        _unwrap(entry)
        entry.state = FAILED
        entry.detail = str(error) if isinstance(error, Mismatch) else f"raised {error!r}"


def _skip_if_not_needed(entry: Entry) -> bool:
    if not entry.patch.is_needed():
        entry.state, entry.detail = SKIPPED, "this vLLM does not need it"
    return entry.state == SKIPPED


def _load_target(entry: Entry) -> None:
    if entry.state != NEVER_FIRED or _skip_if_not_needed(entry):
        return
    try:
        _fire(entry, importlib.import_module(entry.patch.installed_target))
    except ImportError as error:
        entry.state = FAILED
        entry.detail = str(Mismatch(f"the module {entry.patch.target}", repr(error)))


def _unwrap(entry: Entry) -> None:
    while entry.originals:
        parent, name, original = entry.originals.pop()
        # Another package may have wrapped ours since, and would lose its own hook.
        if isinstance(vars(parent).get(name), wrapt.FunctionWrapper):
            setattr(parent, name, original)
