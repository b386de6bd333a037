"""Our GGUF kernels beside llama.cpp's, on one rank's slice of GLM-5's layers under `-tp 8`.

Its argument is a folder with llama.cpp's CUDA build of ggml, and then any types to limit it to.
It prints a line of JSON for each shape, and exits with 1 if a result is wrong or experts are slow.
"""

import itertools
import json
import math
import sys

import llama_kernels
import torch

from glm5_sm120_patch.cli.bench import gguf_shapes, measure
from glm5_sm120_patch.core.ggml_types import TYPES

# Those that published files have for their experts.
EXPERT_TYPES = [name for name in TYPES if name.endswith("_K") or name.startswith(("IQ", "MX"))]
MUST = 0.6  # our experts' time over llama.cpp's
AIMS = {1: 0.3, 4: 0.45, 32: 0.4, 256: 0.35, 4096: 0.35}


def shapes_of(type_names):
    """Each shape, with the function that describes it to llama.cpp, and its targets."""
    for matrix, tokens in itertools.product(gguf_shapes.MATRICES, gguf_shapes.LINEAR_TOKENS):
        if matrix[0] in type_names:
            yield gguf_shapes.linear(*matrix, tokens), llama_kernels.linear, {}
    for name, tokens in itertools.product(EXPERT_TYPES, gguf_shapes.EXPERT_TOKENS):
        if name in type_names:
            targets = {"must": MUST, "aim": AIMS[tokens]}
            yield gguf_shapes.experts(name, tokens), llama_kernels.experts, targets


def compare(shape, build, library, l2_bytes):
    draws = measure.rotating_draws(shape, l2_bytes)
    ours = measure.check_and_time(shape, draws)
    peer_us, out = library.time(build, [draw.inputs for draw in draws])
    peer_error = draws[-1].error(out.to(draws[-1].inputs[0].device))
    is_right = "us" in ours and peer_error <= measure.PEER_DISSIMILARITY
    return {
        "name": shape.name,
        "ratio": round(ours["us"] / peer_us, 3) if is_right else None,
        "ours": ours,
        "llama.cpp": {"us": peer_us, "dissimilarity": peer_error},
    }


def main(folder, *type_names):
    library, card = llama_kernels.Library(folder), torch.cuda.get_device_properties(0)
    print(json.dumps({"gpu": card.name}))
    results = []
    for shape, build, targets in shapes_of(type_names or TYPES):
        results.append(compare(shape, build, library, card.L2_cache_size) | targets)
        print(json.dumps(results[-1]), flush=True)
    return any(
        each["ratio"] is None or each["ratio"] > each.get("must", math.inf) for each in results
    )


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
