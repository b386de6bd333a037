"""Our NVFP4 and int4 experts beside Marlin's NVFP4. Exits with 1 if one misses its must.

It prints a line of JSON for each shape. On Hopper, Marlin needs a vLLM whose PTX the driver reads.
"""

import functools
import json
import sys

import torch

from glm5_sm120_patch.cli.bench import gguf_shapes, measure
from glm5_sm120_patch.verify import accuracy

# A rank's experts, and their two sides.
LAYERS = {
    "GLM-5, TP8": gguf_shapes.GLM5_TP8,
    "Flash, TP4": (288, 4096, 512),
    "Flash, TP2": (288, 4096, 1024),
}
# By tokens: the must and the aim, for our time over Marlin's.
TARGETS = {1: (0.8, 0.45), 4: (1, 0.7), 32: (1.1, 0.85), 256: (1.1, 0.85), 4096: (1.25, 0.9)}
TYPES = ("NVFP4", "INT4_32", "INT4_128")


class Marlin:
    """vLLM draws its weights. Each expert has its own copy of the same two matrices."""

    def __init__(self, count, hidden, width):
        from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
        from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4
        from vllm.scalar_type import scalar_types

        self._plain, stacks = [], []
        for shape in ((2 * width, hidden), (hidden, width)):
            like = torch.randn(shape, device="cuda", dtype=torch.bfloat16) * 0.02
            plain, *packed = marlin_utils_fp4.rand_marlin_weight_nvfp4_like(like, 16)
            self._plain.append(plain.double())
            stacks.append([each.expand(count, *each.shape).contiguous() for each in packed])
        codes, scales, overall = zip(*stacks, strict=True)
        self._operands = *codes, None, None, *scales
        self._run = functools.partial(
            fused_marlin_moe,
            quant_type_id=scalar_types.float4_e2m1f.id,
            global_scale1=overall[0],
            global_scale2=overall[1],
            workspace=marlin_utils.marlin_make_workspace_new(like.device, 4),
        )

    def instead_of(self, draw):
        """The same draw, judged by these weights."""
        x, *_, shares, _ = draw.inputs

        def error(out):
            gate, up = (x[-1:].double() @ self._plain[0]).chunk(2, 1)
            expected = torch.nn.functional.silu(gate) * up @ self._plain[1] * shares[-1].sum()
            return accuracy.dissimilarity(out[-1:], expected)

        return draw._replace(error=error)

    def __call__(self, x, *layer_and_routes):
        return functools.partial(self._run, x, *self._operands, *layer_and_routes[-2:])


def rows(l2_bytes):
    for title, sizes in LAYERS.items():
        marlin, peer = Marlin(*sizes), {}
        for name in TYPES:
            for tokens, (must, aim) in TARGETS.items():
                shape = gguf_shapes.experts(name, tokens, sizes)
                draws = measure.rotating_draws(shape, l2_bytes)
                if tokens not in peer:
                    theirs = list(map(marlin.instead_of, draws))
                    peer[tokens] = measure.check_and_time(shape, theirs, marlin)
                ours = measure.check_and_time(shape, draws)
                times = [each.get("us", float("nan")) for each in (ours, peer[tokens])]
                ratio = round(times[0] / times[1], 3)
                row = {"layer": title, "type": name, "tokens": tokens, "ratio": ratio}
                yield row | {"must": must, "aim": aim, "ours": ours, "marlin": peer[tokens]}


def main():
    card, is_ok = torch.cuda.get_device_properties(0), True
    print(json.dumps({"gpu": card.name}))
    for row in rows(card.L2_cache_size):
        print(json.dumps(row), flush=True)
        is_ok &= row["ratio"] <= row["must"]
    return int(not is_ok)


if __name__ == "__main__":
    sys.exit(main())
