"""A model's files, on disk or on the hub."""

from __future__ import annotations

import codecs
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

from glm5_sm120_patch.core.errors import Refusal

CONFIG = "config.json"
LFS_POINTER = b"version https://git-lfs"
_LARGEST_JSON = 200 << 20


class Files(Protocol):
    location: str
    """What `vllm serve` takes."""
    sizes: dict[str, int]
    is_remote: bool

    def read(self, name: str, spans: Sequence[tuple[int, int]]) -> list[bytes]:
        """The bytes of each (start, end). Raises Refusal if they cannot be had."""


class Folder:
    is_remote = False

    def __init__(self, path: Path, only: Iterable[str] | None = None) -> None:
        """Holds the files at the top of `path`, or else those of `only` that exist."""
        self.location = str(path)
        try:
            found = {
                name: path / name for name in sorted(os.listdir(path) if only is None else only)
            }
            self.sizes = {
                name: file.stat().st_size for name, file in found.items() if file.is_file()
            }
        except OSError as error:
            raise Refusal(f"cannot read {path}: {error.strerror}. Check its access.") from error

    def read(self, name: str, spans: Sequence[tuple[int, int]]) -> list[bytes]:
        path = Path(self.location, name)
        try:
            with path.open("rb", buffering=0) as file:
                return [os.pread(file.fileno(), end - start, start) for start, end in spans]
        except OSError as error:
            raise Refusal(f"cannot read {path}: {error.strerror}. Check its access.") from error


def has_weights(files: Files) -> bool:
    return any(name.endswith(".safetensors") for name in files.sizes)


def start_of(files: Files, name: str, length: int = 64) -> bytes:
    return files.read(name, [(0, min(length, files.sizes[name]))])[0]


def read_json(files: Files, name: str) -> tuple[dict[str, Any], str]:
    """The object in a file, and the file's encoding."""
    where = os.path.join(files.location, name)
    if files.sizes[name] > _LARGEST_JSON or name.endswith((".safetensors", ".gguf")):
        raise Refusal(f"{where} is not a JSON file. Give the model's folder or its config.json.")
    raw = start_of(files, name, files.sizes[name])
    if raw.startswith(LFS_POINTER):
        raise Refusal(f"{where} is a Git LFS pointer. Run `git lfs pull` there.")
    encoding = json.detect_encoding(raw)
    try:
        text = codecs.decode(raw, encoding)
        content = json.loads(text)
    except UnicodeDecodeError as error:
        raise Refusal(
            f"{where} is not {encoding} text (byte {error.start}). Save it as UTF-8."
        ) from error
    except json.JSONDecodeError as error:
        raise Refusal(f"{where} {_explain(error)}") from error
    if not isinstance(content, dict):
        raise Refusal(f"{where} holds no JSON object. Download the model's own file again.")
    return content, encoding


def _explain(error: json.JSONDecodeError) -> str:
    if not error.doc.strip():
        return "is empty. Download it again."
    if error.doc.lstrip().startswith("<"):
        return "is a web page, not JSON. Download the raw file."
    return (
        f"is not valid JSON at line {error.lineno}, column {error.colno} ({error.msg}). "
        "Correct that, or download it again."
    )
