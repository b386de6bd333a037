"""The folders, in vLLM's cache, from which it reads a GGUF model's config and tokenizer."""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from glm5_sm120_patch.checkpoint.files import Folder, read_json
from glm5_sm120_patch.checkpoint.gguf import export
from glm5_sm120_patch.checkpoint.gguf.config import generation_config_json
from glm5_sm120_patch.checkpoint.gguf.header import Header
from glm5_sm120_patch.core.errors import Refusal, summarise

CONFIG, GENERATION = "config.json", "generation_config.json"
# The first describes another checkpoint's weights, and the second names code that stays behind.
_NOT_COPIED = ("quantization_config", "auto_map")


def root() -> Path:
    from vllm import envs

    return Path(envs.VLLM_CACHE_ROOT, "glm5_sm120_patch", "gguf").absolute()


def of_file(header: Header, with_tokenizer: bool) -> Path:
    return export.write_folder(header, root(), with_tokenizer)


def of_original(header: Header, original: str, revision: str | None) -> Path | None:
    """Return a folder with the original model's config, or None if that model has none.

    The file's end-of-turn ids are kept, because a server that misses one never stops.
    """
    config = _read(original, CONFIG, revision)
    if config is None:
        return None
    own = generation_config_json(header)
    config = {key: value for key, value in config.items() if key not in _NOT_COPIED}
    config["architectures"] = config.get("architectures") or ["GlmMoeDsaForCausalLM"]
    theirs = (None if os.path.isfile(original) else _read(original, GENERATION, revision)) or {}
    generation = own | theirs
    if ends := [end for source in (theirs or config, own) for end in _ends_of_turn(source)]:
        generation["eos_token_id"] = list(dict.fromkeys(ends))
    return _write({CONFIG: config, GENERATION: generation})


def _ends_of_turn(config: dict[str, Any]) -> list[int]:
    ids = config.get("eos_token_id")
    return [ids] if isinstance(ids, int) else list(ids or ())


def _read(model: str, name: str, revision: str | None) -> Any:
    if os.path.exists(model):
        path = Path(model) if os.path.isfile(model) else Path(model, name)
        files = Folder(path.parent, [path.name])
        return read_json(files, path.name)[0] if files.sizes else None
    from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

    try:
        return get_hf_file_to_dict(name, model, revision)
    except (OSError, ValueError) as error:
        raise Refusal(
            f"cannot read the {name} of {model} ({summarise(error)}). Check --tokenizer and "
            "--hf-config-path, or remove them: a GGUF file needs neither."
        ) from error


def _write(files: dict[str, Any]) -> Path:
    folder = root() / hashlib.sha256(json.dumps(files).encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        # By renaming, because several API servers may write and read it at once.
        with tempfile.TemporaryDirectory(dir=root()) as partial:
            Path(partial, name).write_text(json.dumps(content))
            Path(partial, name).replace(folder / name)
    return folder
