"""Whose kernels the plan gives a safetensors checkpoint's 4-bit weights."""

from types import SimpleNamespace

import pytest
import torch
from harness import mock_hub
from harness.models import checkpoint, flash_formats
from harness.models.quantize import FORMATS
from harness.models.spec import ModelSpec
from safetensors.torch import save_file

from glm5_sm120_patch.checkpoint import config
from glm5_sm120_patch.core import settings
from glm5_sm120_patch.core.errors import Refusal
from glm5_sm120_patch.patches.engine.four_bit import _load_model, _refuse_to_save
from glm5_sm120_patch.planning import driver, four_bit, nvcc
from glm5_sm120_patch.shim.plan import KEY, Plan

OLD, NEW = (13, 0), (13, 2)
FASTER = "they decode faster than Marlin, which vLLM would take"
WEIGHTS_ONLY = {"config_groups": {"group_0": {"input_activations": None}}}
IN_SIXTEENS = {
    "config_groups": {"0": {"weights": {"type": "int", "num_bits": 4, "group_size": 16}}}
}
pytestmark = pytest.mark.xdist_group("four-bit-kernels")


def engine_of(model="absent", backend="auto", dp=1, offload=0, loader="auto"):
    return SimpleNamespace(
        model_config=SimpleNamespace(model=str(model), revision=None, hf_token=None),
        load_config=SimpleNamespace(download_dir=None, load_format=loader),
        kernel_config=SimpleNamespace(moe_backend=backend, linear_backend="auto"),
        parallel_config=SimpleNamespace(data_parallel_size=dp, enable_eplb=False),
        cache_config=SimpleNamespace(cpu_offload_gb=offload),
        lora_config=None,
        speculative_config=None,
    )


def spec_of(declared):
    saved = ModelSpec().saved_config() | {"quantization_config": declared}
    return config.read(saved, "config.json", takes_defaults=False)[0]


@pytest.fixture
def why(monkeypatch):
    def why(form, sm=120, version=NEW, has_nvcc=True, asked="auto", keys=(), **engine):
        monkeypatch.setattr(driver, "version", lambda: version)
        monkeypatch.setattr(nvcc, "_unmet_need", lambda *_: None if has_nvcc else "needs one")
        monkeypatch.setenv(settings.FOUR_BIT, asked)
        return (
            four_bit.why_ours(spec_of(FORMATS[form].config | dict(keys)), engine_of(**engine), sm)
            or "vLLM's"
        )

    return why


@pytest.mark.parametrize(
    ("form", "machine", "reason"),
    [
        ("int4", {}, FASTER),
        ("int4", {"version": OLD}, "the driver is too old for Marlin"),
        ("mxfp4", {"version": OLD}, "the driver is too old for Marlin"),
        ("int4", {"version": OLD, "sm": 86}, FASTER),
        ("int4", {"version": OLD, "backend": "triton"}, "vLLM's"),
        ("int4", {"version": OLD, "asked": "vllm"}, "vLLM's"),
        ("int4", {"version": OLD, "dp": 2}, "vLLM's"),
        ("int4", {"loader": "sharded_state"}, "vLLM's"),
        ("int4", {"loader": "dummy"}, "vLLM's"),
        ("int4", {"loader": "tensorizer"}, "vLLM's"),
        ("nvfp4", {"version": OLD}, "vLLM's"),
        ("nvfp4", {"has_nvcc": False}, "vLLM's need an nvcc that this machine lacks"),
        ("nvfp4", {"has_nvcc": False, "sm": 89}, FASTER),
        ("nvfp4", {"asked": " Ours"}, f"{settings.FOUR_BIT} is ours"),
        ("nvfp4", {"version": OLD, "keys": WEIGHTS_ONLY}, "the driver is too old for Marlin"),
        ("nvfp4", {"asked": "ours", "keys": {"weight_scale_encoding": "csf"}}, "vLLM's"),
        ("int4", {"version": OLD, "keys": {"transform_config": {"a": 1}}}, "vLLM's"),
        ("int4", {"version": OLD, "keys": IN_SIXTEENS}, "vLLM's"),
        ("nvfp4", {"offload": 1}, "only with them do offloaded experts follow the traffic"),
        ("nvfp4", {"offload": 1, "backend": "cutlass"}, "vLLM's"),
        ("fp8", {"asked": "ours"}, "vLLM's"),
    ],
)
def test_ours_serve_where_vllms_cannot_or_are_slower(why, form, machine, reason):
    assert why(form, **machine) == reason


def test_a_choice_that_cannot_be_had_is_refused(why, monkeypatch):
    with pytest.raises(Refusal, match="Set it to one of auto, ours, vllm"):
        why("int4", asked="marlin")
    with pytest.raises(Refusal, match="do not support --data-parallel-size"):
        why("int4", asked="ours", dp=2)
    monkeypatch.setattr(four_bit.vllm_traits, "TAKES_OUR_FOUR_BIT_LAYERS", lambda: False)
    with pytest.raises(Refusal, match=r"need vLLM 0\.35"):
        why("int4", asked="ours")


def test_a_group_that_ours_do_not_read_still_needs_marlin(monkeypatch):
    monkeypatch.setattr(driver, "version", lambda: OLD)
    declared = FORMATS["int4"].config
    driver.check_marlin(spec_of(declared), engine_of(), 120, beside_ours=True)
    wide = {"targets": ["re:.*o_proj"], "weights": {"type": "int", "num_bits": 8}}
    mixed = declared | {"config_groups": declared["config_groups"] | {"group_1": wide}}
    with pytest.raises(Refusal, match="dense Marlin"):
        driver.check_marlin(spec_of(mixed), engine_of(), 120, beside_ours=True)


def test_an_mxfp8_draft_needs_marlin_under_any_of_its_names(monkeypatch):
    monkeypatch.setattr(driver, "version", lambda: OLD)
    model = ModelSpec(family="flash", layers="LF", mtp=True)
    declared = {"quantization": flash_formats.ALL["flash-by-layer"].config(model, [])}
    saved = model.saved_config() | {"quantization_config": declared}
    spec, engine = config.read(saved, "config.json", takes_defaults=False)[0], engine_of()
    driver.check_marlin(spec, engine, 120, beside_ours=True)
    engine.speculative_config = SimpleNamespace(method="mtp")
    with pytest.raises(
        Refusal, match=r"MXFP8 experts use it\. Update the driver, or serve without"
    ):
        driver.check_marlin(spec, engine, 120, beside_ours=True)
    engine.additional_config, engine.model_config.hf_config = {}, SimpleNamespace(**saved)
    spec.configure(engine)
    assert "model.layers.2.mlp.experts" in declared["quantization"]["quantized_layers"]


def test_every_shard_on_disk_is_compared(why, tmp_path):
    for number in range(7):
        scales = {"gate": 1.0, "up": 1.0 + (number == 0)}
        named = {f"model.layers.{number}.mlp.{p}_proj.weight_scale_2": s for p, s in scales.items()}
        save_file(
            {n: torch.tensor(s) for n, s in named.items()}, tmp_path / f"{number}.safetensors"
        )
    assert "one global scale" in why("nvfp4", model=tmp_path)


@pytest.mark.parametrize("form", ["nvfp4", "nvfp4-own-scales"])
def test_unequal_global_scales_are_found_here_and_on_the_hub(why, tmp_path, monkeypatch, form):
    spec = ModelSpec(hidden=256, vocabulary=64, heads=2, experts=2, quantization=form)
    folder = checkpoint.write(spec, tmp_path).served
    with mock_hub.serving(folder, tmp_path / "cache", monkeypatch) as server:
        reasons = {why(form, model=name) for name in (folder, "owner/model")}
        assert why(form, model="owner/absent") == "vLLM's"
    assert ["one global scale" in each for each in reasons] == [form == "nvfp4-own-scales"]
    assert not server.downloads


def test_a_dense_draft_keeps_vllms_layers():
    class Config:
        def get_quant_method(self, layer, prefix):
            return "vLLM's"

    plan = {KEY: Plan(120, "bfloat16", four_bit_reason="asked").as_data()}
    engine, theirs = (
        SimpleNamespace(additional_config=plan, quant_config=Config()),
        Config.get_quant_method,
    )
    eagle = SimpleNamespace(architecture="Eagle3", hf_config=SimpleNamespace(model_type="eagle"))
    assert _load_model(lambda *_: Config.get_quant_method, None, (engine, eagle), {}) is theirs


def test_only_an_engine_on_vllms_kernels_saves_its_state():
    def save(reason):
        plan = {KEY: Plan(120, "bfloat16", four_bit_reason=reason).as_data()}
        worker = SimpleNamespace(vllm_config=SimpleNamespace(additional_config=plan))
        return _refuse_to_save(lambda: "saved", worker, (), {})

    assert save(None) == "saved"
    with pytest.raises(Refusal, match=f"{settings.FOUR_BIT}=vllm for the engine that saves"):
        save("asked")
