"""Compile vLLM's mHC and linear attention for one architecture, without a GPU, at Flash's sizes.

Usage: compile_other_layers.py SM. It prints each kernel's shared memory in bytes, as JSON.
"""

import json
import os
import sys

from harness import pose
from harness.cpu import platform

HIDDEN, STREAMS, HEADS, WIDTH = 4096, 4, 16, 128  # one card of four
MIXES = (2 + STREAMS) * STREAMS
shared = {}


def note(name, size):
    shared[name] = max(size, shared.get(name, 0))


def compile_mhc(sm):
    import tilelang
    import torch
    import vllm.model_executor.layers.mhc  # noqa: F401  (it registers the operators)
    from vllm.model_executor.kernels.mhc import tilelang as ops
    from vllm.model_executor.warmup.jit_warmup_tilelang_helper import VllmTileLangJitKernel

    target = tilelang.tvm.target.Target({"kind": "cuda", "arch": f"sm_{sm}"})

    def compile_instead(_, kernel, args, kwargs=None):
        program = kernel.get_tir(*args, **kwargs or {})
        with tilelang.tvm.transform.PassContext(opt_level=3, config=kernel.pass_configs), target:
            built = tilelang.lower(program, target=target, enable_device_compile=True)
        for name, function in built.device_mod.functions.items():
            note(name.name_hint, int(function.attrs.get("dyn_shared_memory_buf", 0)))

    VllmTileLangJitKernel.launch = compile_instead
    weights = torch.zeros(MIXES, STREAMS * HIDDEN), torch.zeros(3), torch.zeros(MIXES)
    settings = 1e-5, 1e-6, 1e-6, 2.0, 20
    norm = {"norm_weight": torch.zeros(HIDDEN, dtype=torch.bfloat16), "norm_eps": 1e-5}
    for tokens in (2, 2048):
        streams = torch.zeros(tokens, STREAMS, HIDDEN, dtype=torch.bfloat16)
        post, comb = torch.zeros(tokens, STREAMS, 1), torch.zeros(tokens, STREAMS, STREAMS)
        x = streams[:, 0].contiguous()
        ops.mhc_fused_post_pre_tilelang(x, streams, post, comb, *weights, *settings, **norm)


def compile_linear_attention(sm, limit):
    import torch
    from triton.runtime.autotuner import Autotuner
    from vllm.models.glm5next.nvidia.ops.third_party import kda

    from glm5_sm120_patch.cli.check import compile_only

    def first_that_fits(tuner, *args, **kwargs):
        """As the autotuner, which passes over a configuration that is too large."""
        for config in tuner.configs:
            tuner.fn.run(*args, **kwargs, **config.all_kwargs())
            if compiled[-1].metadata.shared <= limit or config is tuner.configs[-1]:
                return
            compiled.pop()

    Autotuner.run = first_that_fits
    compiled = compile_only.compile_instead_of_launching(sm)
    x = torch.zeros(1, 128, HEADS, WIDTH, dtype=torch.bfloat16)
    a_log, bias = torch.zeros(1, 1, HEADS, 1), torch.zeros(HEADS * WIDTH)
    common = {
        **dict.fromkeys("qkv", x),
        "g_bias": bias,
        "initial_state": torch.zeros(1, HEADS, WIDTH, WIDTH),
        "cu_seqlens": torch.tensor([0, 128], dtype=torch.int32),
        "use_qk_l2norm_in_kernel": True,
        "lower_bound": -5.0,
    }
    beta = x[..., 0].contiguous()
    kda.chunk_kda_with_fused_gate(
        raw_g=x, beta=beta.float(), A_log=a_log, output_final_state=True, safe_gate=True, **common
    )
    slots = torch.zeros(1, dtype=torch.int32)
    gate = {"g": x, "a_log": a_log, "sigmoid_beta": True, "compute_gate": True}
    kda.fused_recurrent_kda(beta=beta, ssm_state_indices=slots, **gate, **common)
    for kernel in compiled:
        note(kernel.metadata.name, kernel.metadata.shared)


def main(sm):
    os.environ.update(CUDA_VISIBLE_DEVICES="", VLLM_USE_DEEP_GEMM="0")
    pose.on_gpu(sm)
    platform.install()
    import torch
    from harness.cpu import compiled_ops, cuda_runtime

    from glm5_sm120_patch.kernels.common.card import card_for

    cuda_runtime.install()
    compiled_ops.install()
    compile_mhc(sm)
    compile_linear_attention(sm, card_for(torch.device("cpu")).shared_bytes)
    print(json.dumps(shared))


if __name__ == "__main__":
    main(int(sys.argv[1]))
