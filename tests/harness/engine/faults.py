"""Things that a scenario can break on purpose."""

import importlib
import inspect
import itertools
import json
import os
import re
import sys
import tempfile
import textwrap
from functools import partial
from pathlib import Path

from wrapt import when_imported, wrap_function_wrapper

from harness.cpu import quantised_layers
from harness.engine import expert_audit, mutations, sleeping

DRAFT_TOP_K = "harness: the draft attends to "
PROPOSED = "harness: the draft proposed "
CACHES = "harness: the layers' caches are "


def forbid_deep_gemm():
    """A posed Hopper still runs DeepGEMM's indexer kernels, which would hide a missed patch."""

    def refuse(original, instance, args, kwargs):
        raise RuntimeError(f"DeepGEMM's {original.__name__} was called")

    @when_imported("vllm.utils.deep_gemm")
    def _(deep_gemm):
        for name in list(vars(deep_gemm)):
            if re.fullmatch(r"(fp8|get)_\w*mqa_logits(_metadata)?", name):
                wrap_function_wrapper(deep_gemm, name, refuse)


def pad_indexer_keys():
    """Give the indexer more keys than slots, as a batch padded for a piecewise graph does."""

    def with_padding(forward, indexer, args, kwargs):
        hidden_states, q, k, weights = args
        return forward(hidden_states, q, k.repeat(2, 1), weights)

    @when_imported("vllm.model_executor.layers.sparse_attn_indexer")
    def _(layer):
        wrap_function_wrapper(layer, "SparseAttnIndexer.forward_cuda", with_padding)


def ignore_top_k(only_in_draft=False):
    """Have our backend attend to the whole context, whatever the indexer chose."""

    def attend_to_everything(forward, impl, args, kwargs):
        _, _, metadata, layer = args
        if only_in_draft and not _is_draft(layer):
            return forward(*args, **kwargs)
        holder = impl if impl.indexer is None else impl.indexer
        chosen, holder.topk_indices_buffer = holder.topk_indices_buffer, _whole_contexts(metadata)
        try:
            return forward(*args, **kwargs)
        finally:
            holder.topk_indices_buffer = chosen

    @when_imported("glm5_sm120_patch.backend.attention.impl")
    def _(impl):
        wrap_function_wrapper(impl, "SparseMLAImpl.forward_mqa", attend_to_everything)


def _is_draft(layer):
    """The draft's layer is numbered after the target's last."""
    from harness.engine import process

    config = json.loads(Path(process.scenario()["model"], "config.json").read_text())
    config = config.get("text_config", config)
    return f".layers.{config['num_hidden_layers']}." in layer.layer_name


def _whole_contexts(metadata):
    import torch

    queries, lengths = metadata.query_start_loc.diff().tolist(), metadata.seq_lens.tolist()
    last = torch.cat([torch.arange(n - q, n) for q, n in zip(queries, lengths, strict=True)])
    positions = torch.arange(max(lengths), dtype=torch.int32)
    return torch.where(positions <= last[:, None], positions, -1).to(metadata.seq_lens.device)


def skip_dcp_merge():
    """Each rank keeps its own top-k."""

    def keep_own(merge, _, args, kwargs):
        candidates, interleave, out = args
        own = candidates.clone()
        rank = sys.modules["vllm.distributed"].get_dcp_group().rank_in_group
        own[:, :, 0] = -1
        own[rank] = candidates[rank]
        return merge(own, interleave, out)

    @when_imported("glm5_sm120_patch.kernels.dcp")
    def _(module):
        wrap_function_wrapper(module, "fill_global_topk", keep_own)


def split_always():
    """Have the ranks share the indexer's rows, however few and short those are."""

    @when_imported("glm5_sm120_patch.backend.indexer.split")
    def _(split):
        split.is_worthwhile = lambda *shape: True


def skip_split_exchange():
    """Each rank takes its own rows' indices for the others' too."""

    @when_imported("glm5_sm120_patch.backend.indexer.split")
    def _(split):
        split.exchange = lambda own: own.repeat(split.get_tp_group().world_size, 1)


def drop_pending_mix():
    """A stage sends mHC's streams without its last layer's pending mix."""

    @when_imported("glm5_sm120_patch.backend.flash_stages")
    def _(stages):
        stages._finish_mixing = lambda layer, _, pending: (pending[1], None, None, None)


def import_in_front_end():
    """As a script does that imports the package. The processes that it starts do not."""
    if os.environ.setdefault("GLM5_TEST_FRONT_END", str(os.getpid())) == str(os.getpid()):
        importlib.import_module("glm5_sm120_patch")


def lose_final_norm():
    """A tensor that a GGUF file has never reaches the model."""

    def stream(original, loader, args, kwargs):
        return (pair for pair in original(*args, **kwargs) if pair[0] != "model.norm.weight")

    @when_imported("glm5_sm120_patch.backend.gguf.loader")
    def _(module):
        wrap_function_wrapper(module, "Loader._stream", stream)


def misdecode_gguf():
    """Our kernels get a weight's rows in another order than the file's."""

    def rolled(original, _, args, kwargs):
        return original(args[0].roll(1, -2), *args[1:], **kwargs)

    @when_imported("glm5_sm120_patch.kernels")
    def _(kernels):
        wrap_function_wrapper(kernels, "gguf_weight", rolled)


def print_draft_top_k():
    """No fault: the log gets the positions that each call of the draft, layer 2, attends to."""

    def forward(original, impl, args, kwargs):
        _, _, batch, layer = args
        if ".layers.2." in layer.layer_name:
            rows = impl.topk_indices[: batch.num_actual_tokens].sort().values
            print(f"{DRAFT_TOP_K}{rows.tolist()}")
        return original(*args, **kwargs)

    @when_imported("glm5_sm120_patch.backend.attention.impl")
    def _(module):
        wrap_function_wrapper(module, "SparseMLAImpl.forward_mqa", forward)


def print_proposals():
    """No fault: the log gets each request's known tokens and proposals, which stages hide."""

    def propose(original, speculator, args, kwargs):
        proposals = original(*args, **kwargs)
        call = inspect.signature(original).bind(*args, **kwargs).arguments
        batch = call["input_batch"]
        for row, request in enumerate(() if call.get("dummy_run") else batch.req_ids):
            if call["num_sampled"][row]:
                known = int(batch.seq_lens[row] - call["num_rejected"][row]) + 1
                print(PROPOSED + json.dumps([request, known, proposals[row].tolist()]))
        return proposals

    def start_up(original, worker, args, kwargs):
        result = original(*args, **kwargs)
        if worker.model_runner.speculator is not None:
            wrap_function_wrapper(worker.model_runner.speculator, "propose", propose)
        return result

    @when_imported("vllm.v1.worker.gpu_worker")
    def _(module):
        wrap_function_wrapper(module, "Worker.compile_or_warm_up_model", start_up)


def print_caches():
    """No fault: the log gets each attention layer's backend, format and allocated element type."""

    def describe(layer):
        cache = layer.kv_cache
        return [layer.get_attn_backend().get_name(), layer.kv_cache_dtype, str(cache.dtype)]

    def start_up(original, worker, args, kwargs):
        layers = worker.vllm_config.compilation_config.static_forward_context
        caches = {name: describe(each) for name, each in layers.items() if name.endswith(".attn")}
        print(f"{CACHES}{json.dumps(caches)}")
        return original(*args, **kwargs)

    @when_imported("vllm.v1.worker.gpu_worker")
    def _(module):
        wrap_function_wrapper(module, "Worker.compile_or_warm_up_model", start_up)


def forget_generated_folders():
    """Start a drafting worker as on another node, which lacks the front end's cache."""

    def start(original, worker, args, kwargs):
        config = kwargs["vllm_config"]
        models = config.model_config, config.speculative_config.draft_model_config
        for model, field in itertools.product(models, ("model", "tokenizer")):
            setattr(model, field, os.path.join("/absent", Path(getattr(model, field)).name))
        original(*args, **kwargs)

    def load_model(original, worker, args, kwargs):
        original(*args, **kwargs)
        assert Path(worker.vllm_config.model_config.model, "config.json").is_file()

    @when_imported("vllm.v1.worker.gpu_worker")
    def _(module):
        wrap_function_wrapper(module, "Worker.__init__", start)
        wrap_function_wrapper(module, "Worker.load_model", load_model)


def offload_from_cpu():
    """Have vLLM's offloader take CPU tensors for a card's, and move each to new memory."""

    @when_imported("vllm.model_executor.offloader.uva")
    def _(uva):
        source = textwrap.dedent(inspect.getsource(uva.UVAOffloader._maybe_offload_to_cpu))
        source = re.sub(r"""== (torch.device\("cpu"\)|"cpu")""", "is None", source)
        exec(source, vars(uva))
        uva.UVAOffloader._maybe_offload_to_cpu = uva._maybe_offload_to_cpu
        if hasattr(uva, "get_accelerator_view_from_cpu_tensor"):  # up to 0.35
            uva.get_accelerator_view_from_cpu_tensor = uva.torch.clone
        uva.is_uva_available = lambda: True


def mix_streams_in_torch():
    """For a GPU host without TileLang: vLLM's own torch versions of mHC run in its place."""
    from harness.cpu import flash_layers

    when_imported("vllm.model_executor.layers.mhc")(flash_layers.mix_streams_in_torch)

    @when_imported("glm5_sm120_patch.planning.nvcc")
    def _(nvcc):
        nvcc.check_mhc = lambda sm: None


def see_one_card():
    """Across nodes, vLLM goes by the number of cards to tell which ranks are neighbours."""

    @when_imported("vllm.platforms.cuda")
    def _(cuda):
        cuda.CudaPlatform.device_count = classmethod(lambda cls: 1)


def fill_the_host():
    @when_imported("glm5_sm120_patch.core.host_memory")
    def _(module):
        module.available_bytes = lambda: 1 << 29


def forget_latent_scale():
    """The reader of a 4-bit cache takes the layer's scale for 1."""

    def unscaled(sparse_mla, _, args, kwargs):
        return sparse_mla(*args, **kwargs | {"latent_scale": 1.0})

    @when_imported("glm5_sm120_patch.kernels")
    def _(kernels):
        wrap_function_wrapper(kernels, "sparse_mla", unscaled)


def read_last_block():
    """As a kernel might that reads a block which it was not given."""

    def read_first(attend, impl, args, kwargs):
        args[1][-1].clone()
        return attend(*args, **kwargs)

    @when_imported("glm5_sm120_patch.backend.attention.impl")
    def _(impl):
        wrap_function_wrapper(impl, "SparseMLAImpl.attend", read_first)


def empty_triton_cache():
    root = Path(os.environ["VLLM_CACHE_ROOT"])
    root.mkdir(parents=True, exist_ok=True)
    os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp(dir=root)


def skip_autotuning():
    """vLLM's linear attention would compile its candidate tilings for minutes."""

    def first_only(prune, tuner, args, kwargs):
        return prune(*args, **kwargs)[:1]

    @when_imported("triton.runtime.autotuner")
    def _(autotuner):
        wrap_function_wrapper(autotuner, "Autotuner.prune_configs", first_only)


def require_settled_stream():
    """No fault: it stops a stage that noted its CUDA stream while vLLM could still change that."""

    def check(initialise, handler, args, kwargs):
        from vllm.utils.torch_utils import _current_stream_tls

        initialise(*args, **kwargs)
        assert getattr(_current_stream_tls, "value", None), "the stream is not settled"

    @when_imported("vllm.v1.worker.gpu.pp_utils")
    def _(module):
        wrap_function_wrapper(module, "PPHandler.__init__", check)


def keep_gpu_behind():
    """A tiny model's GPU waits for the host. A real one's lags, which is when races show."""

    def after_a_pause(execute, worker, args, kwargs):
        import torch

        torch.cuda._sleep(200_000_000)  # cycles
        return execute(*args, **kwargs)

    @when_imported("vllm.v1.worker.gpu_worker")
    def _(module):
        wrap_function_wrapper(module, "Worker.execute_model", after_a_pause)


# The self-test would stop these engines, which are there to show that a later check can fail.
PAST_THE_SELF_TEST = {"ignore_top_k", "draft_ignores_top_k", "skip_dcp_merge"}
FAULTS = {
    "require_settled_stream": require_settled_stream,
    "keep_gpu_behind": keep_gpu_behind,
    "print_caches": print_caches,
    "print_proposals": print_proposals,
    "print_draft_top_k": print_draft_top_k,
    "mutate_for_self_test": mutations.try_each,
    "forget_latent_scale": forget_latent_scale,
    "read_last_block": read_last_block,
    "skip_autotuning": skip_autotuning,
    "empty_triton_cache": empty_triton_cache,
    "forget_generated_folders": forget_generated_folders,
    "mix_streams_in_torch": mix_streams_in_torch,
    "audit_experts": expert_audit.install,
    "see_one_card": see_one_card,
    "fill_the_host": fill_the_host,
    "offload_from_cpu": offload_from_cpu,
    "sleep_on_cpu": sleeping.on_cpu,
    "sleep_between_batches": sleeping.between_batches,
    "lose_final_norm": lose_final_norm,
    "misdecode_gguf": misdecode_gguf,
    "skip_dcp_merge": skip_dcp_merge,
    "drop_pending_mix": drop_pending_mix,
    "dequantise_in_torch": quantised_layers.install,
    "split_always": split_always,
    "skip_split_exchange": skip_split_exchange,
    "import_in_front_end": import_in_front_end,
    "forbid_deep_gemm": forbid_deep_gemm,
    "pad_indexer_keys": pad_indexer_keys,
    "ignore_top_k": ignore_top_k,
    "draft_ignores_top_k": partial(ignore_top_k, only_in_draft=True),
}
