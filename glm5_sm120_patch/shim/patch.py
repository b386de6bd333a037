"""What a patch is, and the probes that patches share."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from glm5_sm120_patch.core import host
from glm5_sm120_patch.shim.plan import current_plan

# wrapt's calling convention: (wrapped, instance, args, kwargs).
Wrapper = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]


class Mismatch(Exception):
    """vLLM's code is not what a patch was written for."""

    def __init__(self, wanted: str, found: str) -> None:
        super().__init__(f"wanted {wanted}, found {found}")


@dataclass(frozen=True)
class Patch:
    name: str
    target: str
    """The vLLM module whose import fires the patch."""
    releases: str
    """The releases known to have this seam. It only feeds reports; the probe decides."""
    reason: str
    remove_when: str
    probe: Callable[[ModuleType], Mapping[str, Wrapper]]
    """Returns wrappers by attribute path for the code that it finds, or raises Mismatch."""
    is_needed: Callable[[], bool] = lambda: True
    """Whether the installed vLLM has the problem at all."""
    is_for_gpu: Callable[[int], bool] = lambda sm: True
    """Whether an engine planned for this architecture depends on the patch."""
    feature: str | None = None
    """If named, only an engine whose plan lists this feature depends on the patch."""
    upstream_issue: int | None = None
    """Its number in vLLM's tracker."""
    moved_from: str | None = None
    """The target's name in older releases, which have only the one or the other."""

    @property
    def targets(self) -> tuple[str, ...]:
        return (self.target, self.moved_from) if self.moved_from else (self.target,)

    @property
    def installed_target(self) -> str:
        return next(filter(host.source_of, self.targets), self.target)

    def is_for(self, sm: int, features: Collection[str] = ()) -> bool:
        return self.is_for_gpu(sm) and (self.feature is None or self.feature in features)

    def is_pinned_to(self, version: str | None) -> bool | None:
        """Whether `releases` holds this version, or None if it names no release."""
        # A build from a clone without tags calls itself 0.1.dev, whatever code it holds.
        if version is None or version.startswith("0.1.dev"):
            return None
        from packaging.specifiers import SpecifierSet  # vLLM brings packaging
        from packaging.version import InvalidVersion, Version

        try:
            return SpecifierSet(self.releases).contains(Version(version), prereleases=True)
        except InvalidVersion:
            return None


def expect_callable(module: ModuleType, path: str) -> Any:
    try:
        found = functools.reduce(getattr, path.split("."), module)
    except AttributeError:
        raise Mismatch(f"{module.__name__}.{path}", "no such name") from None
    if not callable(found):
        raise Mismatch(f"{module.__name__}.{path} to be callable", type(found).__name__)
    return found


def expect_parameters(module: ModuleType, path: str, *accepted: str) -> str:
    """Return the one of `accepted`, each a list such as "q, k", that the function takes.

    A new parameter may change what the others mean, so the whole list has to match.
    """
    found = ", ".join(inspect.signature(expect_callable(module, path)).parameters)
    if found not in accepted:
        wanted = " or ".join(f"{path}({parameters})" for parameters in accepted)
        raise Mismatch(wanted, f"{path}({found})")
    return found


def expect_call(module: ModuleType, name: str) -> None:
    """A wrapper on a module's global is idle if the code that called it has moved elsewhere."""
    if not re.search(rf"(?<![\w.])(?<!def ){name}\(", host.source_of(module.__name__)):
        raise Mismatch(f"a call to {name} in {module.__name__}", "none")


def under_plan(replacement: Callable[..., Any]) -> Wrapper:
    """Call `replacement` for an engine that we serve, and the original for any other."""

    def wrapper(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return (replacement if current_plan() else wrapped)(*args, **kwargs)

    return wrapper


@contextlib.contextmanager
def shadowed(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Replace a module's global or an instance's method, for one call into vLLM."""
    own = vars(owner).get(name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)
