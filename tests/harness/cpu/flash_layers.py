"""GLM-5.3-Flash's mHC and chunked linear attention, and its vision tower's rope.

They are TileLang, autotuned Triton and CUDA.
"""

from itertools import pairwise

from wrapt import when_imported


def install():
    when_imported("vllm.model_executor.layers.mhc")(mix_streams_in_torch)
    when_imported("vllm.models.glm5next.nvidia.ops.third_party.kda")(_prefill_in_torch)
    when_imported("vllm._custom_ops")(_norm_and_rotate_in_torch)
    when_imported("vllm.model_executor.layers.rotary_embedding.common")(_rotate_in_torch)
    ops = "vllm.model_executor.layers.mamba.ops"
    when_imported(f"{ops}.causal_conv1d")(_shield_arguments)
    # These two insist on CUDA tensors.
    for function in (gather_initial_states, scatter_states):
        when_imported(f"{ops}.{function.__name__}")(
            lambda module, function=function: setattr(module, function.__name__, function)
        )


def gather_initial_states(states, indices, has_initial_state):
    gathered = states[indices.long()]
    gathered[~has_initial_state] = 0
    return gathered


def scatter_states(states, updated, indices):
    states[indices.long()] = updated.to(states.dtype)


scatter_states.register_warmup = lambda **shapes: None


def _norm_and_rotate_in_torch(ops):
    import torch

    def in_place(qkv, q_heads, k_heads, v_heads, width, eps, q_norm, k_norm, table, **rope):
        assert rope["is_neox"]
        cos, sin = table[rope["position_ids"], None].float().chunk(2, -1)
        q, k, _ = qkv.unflatten(-1, (-1, width)).split([q_heads, k_heads, v_heads], 1)
        for part, weight in ((q, q_norm), (k, k_norm)):
            normed = torch.nn.functional.rms_norm(part.float(), (width,), weight.float(), eps)
            low, high = normed.chunk(2, -1)
            part.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], -1))

    ops.fused_qk_norm_rope = in_place


def _rotate_in_torch(rotary):
    """The tower's rope before 0.35, which ignores the engine's choice of native operators."""
    if hasattr(rotary, "ApplyRotaryEmb"):
        rotary.ApplyRotaryEmb.forward_cuda = rotary.ApplyRotaryEmb.forward_native


def _shield_arguments(convolution):
    """Its grid function writes torch tensors into the interpreter's converted arguments."""
    kernel = convolution._causal_conv1d_fwd_kernel

    def run(*args, grid, **kwargs):
        return type(kernel).run(kernel, *args, grid=lambda named: grid(dict(named)), **kwargs)

    kernel.run = run


def mix_streams_in_torch(mhc):
    """vLLM has torch versions, which leave out the norm that its kernels fuse."""
    from torch.nn.functional import rms_norm

    def with_norm(op, *args, norm_weight=None, norm_eps=0.0, **kwargs):
        *rest, mixed = type(op).forward_native(op, *args, **kwargs)
        if norm_weight is not None:
            normed = rms_norm(mixed.float(), norm_weight.shape, norm_weight.float(), norm_eps)
            mixed = normed.to(mixed.dtype)
        return *rest, mixed

    if hasattr(mhc, "MHCFusedPostPreOp"):
        mhc.MHCPreOp.forward = mhc.MHCFusedPostPreOp.forward = with_norm
        mhc.MHCPostOp.forward = mhc.MHCPostOp.forward_native


def _prefill_in_torch(kda):
    import triton.language as tl

    kda.chunk_kda_with_fused_gate = _delta_rule
    # Decoding runs as it is, but the interpreter cannot see through this alias.
    kda.fused_recurrent.exp = lambda x: tl.exp(x)


def _delta_rule(*, q, k, v, raw_g, beta, A_log, g_bias, initial_state, cu_seqlens, **rest):
    """Token by token. A state is [heads, value, key]."""
    import torch

    checkpoints, offsets = rest.get("checkpoint_state"), rest.get("checkpoint_offsets")
    q, k = (torch.nn.functional.normalize(x[0].float(), dim=-1) for x in (q, k))
    gate = A_log.view(-1, 1).exp() * (raw_g[0].float() + g_bias.view(raw_g.shape[2:]))
    decay = (rest["lower_bound"] * gate.sigmoid()).exp()
    out, states = torch.zeros_like(v), initial_state.float().clone()
    for request, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
        state = states[request]
        for t in range(start, end):
            state *= decay[t, :, None]
            surprise = v[0, t].float() - (state * k[t, :, None]).sum(-1)
            state += (beta[0, t, :, None] * surprise)[..., None] * k[t, :, None]
            out[0, t] = (state * q[t, :, None]).sum(-1) * q.shape[-1] ** -0.5
            if offsets is not None and offsets[request] == t - start + 1:  # for the prefix cache
                checkpoints[request] = state
    return out, states
