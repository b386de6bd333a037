"""Our packed layers on the plugin's kernels, against dequantised weights.

`python -m gguf_files.layer_errors DEVICE FOLDER` writes each case's relative error to errors.json.
It is a program of its own, because it imports vLLM.
"""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

from harness import cpu
from harness.cpu import gguf_ops

WIDTH, EXPERTS, ROUTES = 256, 8, 8
# Decode, prefill, and the first count whose routes pass CUDA's grid.
TOKENS = (1, 100, 8192)


def main(device, folder):
    import gguf
    import numpy
    import torch
    from harness.gguf_models import blocks
    from vllm_gguf_plugin import ops

    from glm5_sm120_patch.backend.gguf import shares
    from glm5_sm120_patch.backend.gguf.experts import PackedExperts
    from glm5_sm120_patch.backend.gguf.linear import PackedLinear
    from glm5_sm120_patch.checkpoint.gguf import header, packing

    def stored(name, kind, *stack):
        kind, path = gguf.GGMLQuantizationType[kind], folder / name
        matrix = numpy.random.default_rng(len(name)).normal(0, WIDTH**-0.5, (*stack, WIDTH, WIDTH))
        data = blocks.like(matrix.astype(numpy.float32), kind, name)
        data.tofile(path)
        plain = torch.from_numpy(gguf.dequantize(data, kind)).to(device)
        return header.Tensor(name, kind, matrix.shape, path, 0), plain

    def built(method, *sizes):
        layer = torch.nn.Module()
        layer.tp_rank, layer.tp_size = 0, 1
        with torch.device(device):
            method.create_weights(layer, *sizes)
        for store in method.stores:
            shares.fill(layer, store)
        return lambda *inputs: method.apply(layer, *inputs).float()

    def strided_input(tokens):
        return torch.randn(tokens, 2 * WIDTH, device=device).bfloat16()[:, :WIDTH]

    def linear(kinds, tokens):
        tensors, plain = zip(*map(stored, ("first", "second"), kinds), strict=True)
        layer, x = built(PackedLinear(list(tensors)), WIDTH, [WIDTH] * 2), strided_input(tokens)
        # Before 0.29 vLLM traces these layers, and allows no graph break.
        torch.compiler.reset()
        traced = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
        return traced(x), x.float() @ torch.cat(plain).T

    def experts(kinds, tokens):
        parts = [stored(n, k, EXPERTS) for n, k in zip(("gate", "up", "d"), kinds, strict=True)]
        tensors, (gate, up, down) = zip(*parts, strict=True)
        method = PackedExperts(SimpleNamespace(tp_rank=0, tp_size=1), list(tensors))
        layer, x = built(method, EXPERTS, WIDTH, WIDTH), strided_input(tokens + 1)
        weights, chosen = torch.rand(tokens + 1, EXPERTS, device=device).topk(ROUTES)
        each = torch.nn.functional.silu(x.float() @ gate.mT) * (x.float() @ up.mT) @ down.mT
        routed = each.transpose(0, 1).take_along_dim(chosen[..., None], 1)
        chosen[-1] = -1  # as vLLM pads a batch
        out = layer(x, weights, chosen, None, None)
        return out[:-1], (routed * weights[..., None]).sum(1)[:-1]

    # On the CPU one stand-in serves every type. The library cannot make blocks of IQ1_M.
    kinds = ["Q4_K", "IQ4_XS"] if device == "cpu" else sorted({*packing.QUANTISED} - {"IQ1_M"})
    torch.manual_seed(0)
    errors = {}
    for kind in kinds:
        cases = [(linear, (kind, kind)), (linear, (kind, "Q8_0"))]
        cases += [(experts, (kind, kind, kind)), (experts, (kind, "Q8_0", "Q6_K"))]
        cases += [(experts, (kind, kind, "Q4_0")), (experts, ("Q4_0", "Q4_0", kind))]
        for run, mix in cases:
            for tokens in TOKENS:
                got, expected = run(mix, tokens)
                worst = ((got - expected).norm(dim=1) / expected.norm(dim=1)).max()
                errors[f"{run.__name__} {'/'.join(mix)} x {tokens}"] = worst.item()
    (folder / "errors.json").write_text(
        json.dumps({"is_compiled": ops._CUDA_ENABLED, "errors": errors})
    )


if __name__ == "__main__":
    if sys.argv[1] == "cpu":
        cpu.boot(120)
        gguf_ops.install()
        del os.environ["TORCHDYNAMO_DISABLE"]
    main(sys.argv[1], Path(sys.argv[2]))
