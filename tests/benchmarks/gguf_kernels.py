"""Our GGUF kernels beside llama.cpp's, on one rank's share of GLM-5's layers under `-tp 8`.

Its argument is a folder with llama.cpp's CUDA build of ggml, and then any types to limit it to.
It prints a line of JSON for each shape, and exits with 1 if a result is wrong.
"""

import json
import sys

import llama_kernels
import torch

from glm5_sm120_patch.cli.bench import gguf_shapes, measure
from glm5_sm120_patch.core.ggml_types import TYPES

# Those that published files have for their experts.
EXPERT_TYPES = [name for name in TYPES if name.endswith("_K") or name.startswith(("IQ", "MX"))]
SHAPES = [
    *gguf_shapes.LINEAR,
    *(gguf_shapes.GgufExperts(n, t) for n in EXPERT_TYPES for t in gguf_shapes.EXPERT_TOKENS),
]


def compare(shape, library, l2_bytes):
    calls = measure.rotating_inputs(shape, l2_bytes)
    ours = measure.time_ours(shape, calls)
    is_linear = isinstance(shape, gguf_shapes.GgufLinear)
    peer_us, out = library.time(llama_kernels.linear if is_linear else llama_kernels.experts, calls)
    peer_error = shape.error(out.to(calls[-1][0].device), *calls[-1])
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
    for shape in SHAPES:
        if shape.type_name in (type_names or TYPES):
            results.append(compare(shape, library, card.L2_cache_size))
            print(json.dumps(results[-1]), flush=True)
    return any(result["ratio"] is None for result in results)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
