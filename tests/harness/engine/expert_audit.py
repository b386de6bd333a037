"""Has each worker compare every offloaded expert's bytes with those that it loaded."""

import json
import os
import zlib
from pathlib import Path

from wrapt import when_imported, wrap_function_wrapper

_ASKED = "audit-experts"


def install():
    loaded = []

    def note(load, worker, args, kwargs):
        result = load(*args, **kwargs)
        loaded.extend(_survey())
        return result

    def compare_if_asked(step, worker, args, kwargs):
        result, folder = step(*args, **kwargs), Path(os.environ["GLM5_TEST_SCENARIO"])
        if (folder / _ASKED).exists():
            pairs = list(zip(loaded, _survey(), strict=True))
            found = {
                "experts": len(pairs),
                "moved": sum(then[0] != now[0] for then, now in pairs),
                "changed": sum(then[1] != now[1] for then, now in pairs),
            }
            (partial := folder / f"audit-{os.getpid()}.partial").write_text(json.dumps(found))
            partial.replace(partial.with_suffix(".json"))
        return result

    @when_imported("vllm.v1.worker.gpu_worker")
    def _(module):
        wrap_function_wrapper(module, "Worker.load_model", note)
        wrap_function_wrapper(module, "Worker.sample_tokens", compare_if_asked)


def audit(connection, folder):
    """For each rank: its offloaded layers' experts, those that moved and those that changed."""
    (folder / _ASKED).touch()
    connection.complete([[1, 2]], new_tokens=3, score_prompts=False)
    (folder / _ASKED).unlink()
    return [json.loads(file.read_text()) for file in folder.glob("audit-*.json")]


def _survey():
    """Each expert's place, and a checksum of its bytes."""
    from glm5_sm120_patch.backend.quantised.layers import offloaded_layers

    for _, cache in offloaded_layers():
        held = cache.held[0].shape[0]
        for place in cache.places.tolist():
            side, slot = (cache.held, place) if place < held else (cache.absent, place - held)
            runs = [w.data[at + slot * size :][:size] for w in side for at, size in w.expert_runs()]
            yield place, [zlib.crc32(run.cpu().numpy()) for run in runs]
