"""What the shim's tests do inside a process with real vLLM. See `session.py`."""

import functools
import importlib
import json
import logging
import os
import pickle
import sys
import tempfile
import traceback
from pathlib import Path

from harness import cpu, pose
from harness.models import dense_drafts
from harness.models.spec import ModelSpec
from harness.session.checkpoints import load_checkpoint, load_edited, run_doctor  # noqa: F401
from harness.session.gguf import configure_gguf  # noqa: F401

LOGGED = []


def make_config(model=None, config=None, **engine_args):
    from vllm import EngineArgs

    folder = Path(tempfile.mkdtemp(dir="."))
    (folder / "config.json").write_text(
        json.dumps(ModelSpec(**model or {}).config() | (config or {}))
    )
    arguments = {"skip_tokenizer_init": True, "max_model_len": 256, "enforce_eager": True}
    return EngineArgs(str(folder.resolve()), **arguments | engine_args).create_engine_config()


def select(vllm_config):
    """Ask for a backend as a sparse MLA layer does."""
    from vllm.config import set_current_vllm_config
    from vllm.v1.attention.selector import get_attn_backend

    dtypes = vllm_config.model_config.dtype, vllm_config.cache_config.cache_dtype
    with set_current_vllm_config(vllm_config):
        return get_attn_backend(576, *dtypes, use_mla=True, use_sparse=True).get_name()


def attempt(action):
    try:
        return {"result": action()}
    except Exception as error:
        return {"error": str(error)}


def start(sm=120, environment=None, **settings):
    """Configure an engine and select its backend."""
    import glm5_sm120_patch
    from glm5_sm120_patch.shim import ledger

    pose.report_capability(sm)
    os.environ.update(environment or {})
    seen = {}

    def configure_and_select():
        config = make_config(**settings)
        seen["plan"] = config.additional_config.get("glm5_sm120_patch")
        seen["decode_backend"] = config.additional_config.get("decode_backend")
        seen["step"] = config.scheduler_config.max_num_batched_tokens
        seen["cache_dtype"] = config.cache_config.cache_dtype
        seen["draft_cache_dtype"] = getattr(config.speculative_config, "kv_cache_dtype", None)
        seen["draft_dcp"] = getattr(
            config.speculative_config, "draft_decode_context_parallel_size", None
        )
        keys = "index_topk_pattern", "indexer_types"
        seen["sharing"] = [getattr(config.model_config.hf_text_config, key, None) for key in keys]
        models = config.model_config, getattr(config.speculative_config, "draft_model_config", None)
        texts = [model.hf_text_config for model in models if model]
        seen["interleaves"] = [getattr(text, "indexer_rope_interleave", None) for text in texts]
        seen["backend"] = select(config)

    error = attempt(configure_and_select).get("error")
    needed = {patch.name for patch in ledger.patches_for(sm)}
    states = {
        p["name"]: p["state"] for p in glm5_sm120_patch.status()["patches"] if p["name"] in needed
    }
    return {**seen, "error": error, "log": LOGGED, "states": states}


def start_with_draft(method, draft=None, **settings):
    """`draft` has further keys for --speculative-config."""
    folder = Path(tempfile.mkdtemp(dir="."))
    config = dense_drafts.config(method, ModelSpec())
    (folder / "config.json").write_text(json.dumps(config))
    drafting = {"method": method, "model": str(folder.resolve()), "num_speculative_tokens": 2}
    return start(speculative_config=drafting | (draft or {}), **settings)


def select_with_driver(version, backend=None, sm=120, **settings):
    """Under this driver, configure an engine and select the backends of a draft and a tower."""
    from vllm.config import set_current_vllm_config
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import get_attn_backend

    from glm5_sm120_patch.planning import driver

    pose.report_capability(sm)
    driver.version = lambda: tuple(version)

    def configure_and_select():
        config = make_config(kv_cache_dtype="bfloat16", **settings)
        config.attention_config.backend = backend and AttentionBackendEnum[backend]  # as a draft's
        with set_current_vllm_config(config):
            draft = get_attn_backend(128, config.model_config.dtype, "auto").get_name()
        tower = getattr(config.model_config.multimodal_config, "mm_encoder_attn_backend", None)
        return {"draft": draft, "tower": tower and tower.name}

    return attempt(configure_and_select) | {"log": LOGGED}


def start_from_flags(flags, **settings):
    """As `start`, with the arguments that vLLM's parser makes of these flags."""
    from vllm import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    defaults, parsed = (vars(parser.parse_args(each)) for each in ([], flags))
    return start(**{k: v for k, v in parsed.items() if v != defaults[k]}, **settings)


def parse_serve_line(arguments):
    """Check these arguments as `vllm serve` does before it reads a model."""
    from vllm.entrypoints.common import cli_args
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = cli_args.make_arg_parser(FlexibleArgumentParser())
    try:
        parsed = parser.parse_args(arguments)
    except SystemExit:
        return {"error": "not parsed"}
    parsed.structured_outputs_config.reasoning_parser = parsed.reasoning_parser
    return attempt(lambda: cli_args.validate_api_server_args(parsed))


def start_with_changed_vllm(module, name, replacement, **settings):
    """`replacement` is the source of a lambda, or None to remove the name."""
    import glm5_sm120_patch

    glm5_sm120_patch.deactivate()
    *parents, name = name.split(".")
    owner = functools.reduce(getattr, parents, importlib.import_module(module))
    setattr(owner, name, eval(replacement)) if replacement else delattr(owner, name)
    glm5_sm120_patch.activate()
    return start(**settings)


def start_with_override_function(changes, **settings):
    return start(hf_overrides=functools.partial(_updated, changes), **settings)


def _updated(changes, config):
    config.update(changes)
    return config


def start_as_version(version):
    import vllm

    vllm.__version__ = version
    return start()


def start_with_custom_taken():
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    register_backend(AttentionBackendEnum.CUSTOM, "another.package.Backend")
    return {
        "automatic": start()["backend"],
        "explicit_plan": start(attention_backend="CUSTOM")["plan"],
        "custom": AttentionBackendEnum.CUSTOM.get_path(),
    }


def toggle():
    """Deactivate and activate again, around engines with a bf16 cache, which stock refuses."""
    from vllm.model_executor.layers import sparse_attn_indexer as layer

    import glm5_sm120_patch
    from glm5_sm120_patch import hooks

    def engine():
        return attempt(lambda: select(make_config(kv_cache_dtype="bfloat16")))

    seen, original = {}, layer.sparse_attn_indexer.__wrapped__
    glm5_sm120_patch.deactivate()
    hooks.load_as_plugin()
    seen["restored"] = layer.sparse_attn_indexer is original
    seen["inactive"] = engine()
    early = make_config(kv_cache_dtype="bfloat16")
    glm5_sm120_patch.activate()
    glm5_sm120_patch.activate()
    seen["wrapped_once"] = layer.sparse_attn_indexer.__wrapped__ is original
    seen["configured_early"] = attempt(lambda: select(early))
    seen["active"] = engine()
    glm5_sm120_patch.deactivate()
    seen["running_engine_keeps_our_indexer"] = _reaches_our_indexer(layer.sparse_attn_indexer)
    seen["inactive_again"] = engine()
    return {**seen, "log": LOGGED}


def _reaches_our_indexer(function):
    import inspect
    from unittest import mock

    parameters = inspect.signature(function).parameters.values()
    with mock.patch("glm5_sm120_patch.backend.indexer.layer.run", return_value="ours"):
        return function(*(None for each in parameters if each.default is each.empty)) == "ours"


def unserved_sparse_model():
    """After an engine of ours, one whose sparse layers are not ours to serve."""
    from vllm.model_executor.layers.sparse_attn_indexer import sparse_attn_indexer

    ours = select(make_config(kv_cache_dtype="bfloat16"))
    other = make_config(
        kv_cache_dtype="bfloat16", config={"architectures": ["DeepseekV3ForCausalLM"]}
    )
    before = _reaches_our_indexer(sparse_attn_indexer)
    selection = attempt(lambda: select(other))
    after = attempt(lambda: _reaches_our_indexer(sparse_attn_indexer))
    return {"ours": ours, "selection": selection, "reaches_our_indexer": [before, after]}


def share_additional_config():
    given = {"mine": 1}
    ours = make_config(additional_config=given)
    os.environ["GLM5_SM120_PATCH"] = "off"
    stock = make_config(additional_config=ours.additional_config)
    compile_key = getattr(ours, "compile_factors", None) or ours.compute_hash
    planned_key = compile_key()
    with_plan = ours.additional_config
    ours.additional_config = given
    return {
        "given": given,
        "ours": list(with_plan),
        "stock": list(stock.additional_config),
        "changes_hash": planned_key != compile_key(),
    }


def pickle_plan():
    return {"hex": pickle.dumps(make_config().additional_config).hex()}


def _import_once():
    cpu.boot(120)
    from vllm.platforms import cuda

    from glm5_sm120_patch.shim import ledger

    cuda.NonNvmlCudaPlatform.device_count = classmethod(lambda cls: 8)
    os.environ["GLM5_SM120_PATCH"] = "off"
    for family in ("glm", "deepseek"):
        attempt(lambda: select(make_config({"family": family})))  # noqa: B023
    del os.environ["GLM5_SM120_PATCH"]
    for sm in (80, 120):
        ledger.require_all(sm)
    importlib.import_module("vllm.v1.attention.selector")._cached_get_attn_backend.cache_clear()

    handler = logging.Handler()
    handler.emit = lambda record: LOGGED.append(f"{record.levelname} {record.getMessage()}")
    logging.getLogger("vllm.glm5_sm120_patch").addHandler(handler)


def _serve():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to stdout
    _import_once()
    for line in sys.stdin:
        function, keywords = json.loads(line)
        if child := os.fork():
            if os.waitpid(child, 0)[1]:
                sys.exit("a fork died")
            continue
        try:
            answer = json.dumps(globals()[function](**keywords))
        except BaseException:
            answer = json.dumps({"crash": traceback.format_exc()})
        print(answer, file=answers, flush=True)
        os._exit(0)


if __name__ == "__main__":
    _serve()
