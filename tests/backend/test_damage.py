"""The check of values, on what no tiny model has: each GGUF type, and odd patterns of zeros."""

import random
from types import SimpleNamespace

import gguf
import numpy
import pytest
import torch
from harness.models import byte_damage
from safetensors.torch import save_file

from glm5_sm120_patch import kernels
from glm5_sm120_patch.backend.gguf import values
from glm5_sm120_patch.backend.loading import damage
from glm5_sm120_patch.backend.loading.screen import Screen, Suspect
from glm5_sm120_patch.checkpoint.gguf.header import Header, TensorInfo
from glm5_sm120_patch.core.errors import Refusal
from glm5_sm120_patch.core.ggml_types import TYPES
from glm5_sm120_patch.verify.quantised import Quantised

EXPERTS = "model.layers.0.mlp.experts"


def holding(**parameters):
    layer = torch.nn.Module()
    for name, tensor in parameters.items():
        layer.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
    return layer


@pytest.mark.parametrize("rows", [16, 12], ids=["banded", "in-row-order"])
@pytest.mark.parametrize("type_name", TYPES)
def test_every_type_shows_its_zero_rows_and_bad_scales(sampler, device, type_name, rows):
    blocks = Quantised.random(sampler, type_name, 3, rows, 512).blocks().cpu()
    size = blocks[0].numel()
    span = byte_damage.Span("", "", 2 * size, size, rows, type_name)
    scale = None
    if type_name == "NVFP4":  # each byte of its blocks is finite
        scale, blocks = torch.tensor([1, 1, torch.nan], device=device), blocks & 0x7E
    else:
        _, start, pattern, _ = byte_damage.not_finite(span, random.Random(0))
        blocks.view(-1)[start : start + len(pattern) // 2] = torch.tensor([*bytes.fromhex(pattern)])
    blocks[1, 5] = 0
    weight = kernels.gguf_weight(blocks.to(device), type_name, scale)
    layer = holding(blocks=weight.data)
    layer.expert_map = torch.tensor([-1, 0, -1, 1, -1, 2])
    layer.quant_method = SimpleNamespace(
        stores=[SimpleNamespace(name="blocks", experts=[1, 3, 5], weight=lambda _: weight)]
    )
    found = [(each.expert, each.is_finite) for each in Screen(layer, device).suspects()]
    assert found == [(3, True), (5, False)]


@pytest.mark.parametrize(
    ("dtype", "largest", "bad"),
    [
        (torch.float8_e4m3fn, 0xFE, 0xFF),
        (torch.float8_e5m2, 0x7B, 0x7C),
        (torch.uint8, 0xFE, 0xFF),
        (torch.float8_e8m0fnu, 0xFE, 0xFF),
    ],
)
def test_the_largest_finite_scale_is_no_suspect(device, dtype, largest, bad):
    scales = torch.full((4, 4), largest, dtype=torch.uint8, device=device)
    model = torch.nn.Sequential(holding(weight_scale=scales.view(dtype)))
    assert not list(Screen(model, device).suspects())
    scales[2, 1] = bad
    assert list(Screen(model, device).suspects()) == [Suspect("0.weight_scale", None, False)]


def test_the_rows_with_which_vllm_pads_a_table_are_no_suspects(device):
    layer = holding(weight=torch.ones(8, 4, device=device))
    layer.weight[5:], layer.shard_indices = 0, SimpleNamespace(num_org_elements=5)
    model = torch.nn.ModuleDict({"lm_head": layer})
    assert not list(Screen(model, device).suspects())
    layer.weight[4] = 0
    assert list(Screen(model, device).suspects()) == [Suspect("lm_head.weight", None, True)]


def test_a_layer_is_screened_before_repacking_hides_its_nan(device):
    layer = holding(weight=torch.tensor([[1.0, torch.nan]], device=device))
    layer.quant_method = SimpleNamespace(
        process_weights_after_loading=lambda layer: layer.weight.fill_(1)
    )
    screen = Screen(layer, device)
    with screen.before_repacking():
        layer.quant_method.process_weights_after_loading(layer)
    assert list(screen.suspects()) == [Suspect("weight", None, False)]


def judge(tmp_path, tensors):
    save_file(tensors, tmp_path / "shard")
    places = dict.fromkeys(map(damage.place_of, tensors), True)
    damage.refuse_any(damage.in_safetensors([str(tmp_path / "shard")]), places)


def test_zero_rows_beside_padded_columns_or_a_half_dead_row_are_sound(tmp_path):
    padded, dying = torch.ones(64, 64), torch.ones(64, 64)
    padded[:, 48:], padded[8:24] = 0, 0
    dying[::4], dying[8:16], dying[16:21, :32] = 0, 0, 0
    judge(tmp_path, {"padded.weight": padded, "dying.weight": dying, "eye.weight": torch.eye(64)})


def int4_expert(number, packed, scale):
    varied = torch.arange(1, 65).view(8, 8)
    parts = {"weight_packed": varied.int() * packed, "weight_scale": varied.float() * scale}
    return {
        f"{EXPERTS}.{number}.{matrix}_proj.{leaf}": tensor.clone()
        for matrix in ("gate", "up", "down")
        for leaf, tensor in parts.items()
    }


@pytest.mark.parametrize(("packed", "scale", "blamed"), [(0, 1, "packed"), (1, 0, "scale")])
def test_an_expert_is_pruned_only_if_its_values_and_scales_agree(tmp_path, packed, scale, blamed):
    judge(tmp_path, int4_expert(0, 1, 1) | int4_expert(1, 0, 0))
    with pytest.raises(Refusal, match=rf"{EXPERTS}\.1\.down_proj\.weight_{blamed} has zeros"):
        judge(tmp_path, int4_expert(0, 1, 1) | int4_expert(1, packed, scale))


def test_pruning_explains_neither_a_shard_of_zeros_nor_most_of_a_layer(tmp_path):
    sound, pruned = int4_expert(0, 1, 1), int4_expert(1, 0, 0)
    with pytest.raises(Refusal, match="has zeros"):
        judge(tmp_path, sound | pruned | int4_expert(2, 0, 0))
    shards = [str(tmp_path / "a"), str(tmp_path / "b")]
    for tensors, shard in zip((sound, pruned), shards, strict=True):
        save_file(tensors, shard)
    with pytest.raises(Refusal, match=r"b is damaged: .*experts\.1"):
        damage.refuse_any(damage.in_safetensors(shards), {(0, 1): True})


@pytest.mark.parametrize("leaf", ["qzeros", "input_scale", "input_global_scale"])
def test_zero_points_and_input_scales_are_never_all_zero(tmp_path, leaf):
    judge(tmp_path, {f"{EXPERTS}.0.up_proj.input_global_scale": torch.zeros(1)})  # never routed to
    with pytest.raises(Refusal, match=f"o_proj.{leaf} has zeros"):
        judge(tmp_path, {f"o_proj.{leaf}": torch.zeros(2, 4, dtype=torch.int32)})


def test_tensors_from_no_file_are_judged_as_they_pass():
    def pass_on(tensors):
        return dict(damage.refusing_holes(tensors.items(), "source"))

    sound = int4_expert(0, 1, 1) | int4_expert(1, 0, 0) | {"a.weight": torch.ones(4, 8).T}
    assert pass_on(sound).keys() == sound.keys()
    for name in ("a.weight", f"{EXPERTS}.0.up_proj.weight_scale"):
        with pytest.raises(Refusal, match=f"source is damaged: {name} has zeros"):
            pass_on(sound | {name: torch.zeros(8, 8)})


def test_a_pruned_expert_may_mix_types_whose_zeros_are_not_zero_bytes(tmp_path):
    stack, found = numpy.random.default_rng(0).normal(size=(2, 8, 64)).astype("float32"), []
    stack[1] = 0
    for part, name in (("gate", "Q4_0"), ("up", "Q5_0"), ("down", "Q8_0")):
        kind = gguf.GGMLQuantizationType[name]
        gguf.quantize(stack, kind).tofile(tmp_path / part)
        header = Header((), {}, {part: TensorInfo(part, kind, stack.shape, tmp_path / part, 0)})
        weight = SimpleNamespace(name=f"{EXPERTS}.{part}_proj.weight", tensors=[part])
        found += values.as_in_file(header, weight)
    damage.refuse_any(found, {(0, 1): True})
    with pytest.raises(Refusal, match="expert 1 of down has zeros"):
        damage.refuse_any([found[0]._replace(name=found[1].name), *found[2:]], {(0, 1): True})
