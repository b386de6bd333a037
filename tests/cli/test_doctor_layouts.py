"""Doctor plans the box, and checks the line that a user has."""

import shlex

import pytest
from harness.doctor import CARD, GLM5, GLM5_NVFP4, NVFP4, PARSERS, SMALL_CARD, found

from glm5_sm120_patch.cli import main
from glm5_sm120_patch.cli.doctor import start_up
from glm5_sm120_patch.cli.doctor.launch import Launch
from glm5_sm120_patch.core import vllm_traits

PRO_6000 = ("--sm", "120", "--gpu-memory", "95.6")
MTP = ("--speculative-config", '{"method": "mtp", "num_speculative_tokens": 2}')
WITH_MTP = GLM5_NVFP4 | {"num_nextn_predict_layers": 1}
GIB = 2**30


def split(fit):
    return fit["tp"], fit["pp"], fit["dcp"]


def test_glm5_in_nvfp4_takes_three_stages_of_two_on_six_cards(doctor, config, capsys):
    report = doctor(config(), *PRO_6000, "--cards", "6")
    *whole, offloaded = report["layouts"]
    assert [split(each) for each in whole] == [(2, 3, 1), (2, 3, 2), (1, 6, 1)]
    assert (split(offloaded), offloaded["cpu_offload_gb"] > 0) == ((4, 1, 1), True)
    assert report["serve"] == f"vllm serve MODEL -tp 2 --kv-cache-dtype bfloat16 -pp 3 {PARSERS}"
    lines = {"serve": report["serve"], "serve_by_node": [report["serve"]]}
    assert report["layouts"][0] == report["fit"] | lines
    assert found(report, "note")["layout"].startswith("Use -tp 2 -pp 3: fewer stages")
    main(["doctor", str(config()), *PRO_6000, "--cards", "6", "--verbose"])
    assert "Layouts that fit" in capsys.readouterr().out


@pytest.mark.parametrize("cards", ["--cards", "-tp"])
def test_flash_in_nvfp4_fits_two_cards_with_more_of_their_memory(doctor, config, cards):
    from transformers import AutoConfig

    flash = AutoConfig.for_model("glm5_next_text").to_dict() | {
        "architectures": ["Glm5NextForCausalLM"],
        "quantization_config": NVFP4 | {"ignore": ["*self_attn*", "*shared_experts*"]},
    }
    report = doctor(config(flash), *PRO_6000, cards, "2")
    assert report["fit"]["weights_gib"] == pytest.approx(88.2, rel=0.01)  # as its users report
    assert "-tp 2 --kv-cache-dtype fp8 --gpu-memory-utilization 0.98" in report["serve"]
    tight = "--gpu-memory-utilization", ".9", "--cpu-offload-gb", "0"
    assert not doctor(config(flash), *PRO_6000, cards, "2", *tight)["ok"]
    refused = doctor(config(flash), *PRO_6000, cards, "2", "--kv-cache-dtype", "nvfp4")
    assert any("rows hold rope" in problem for problem in found(refused).values())


def test_a_best_layout_with_a_short_context_is_said_to_be_short(doctor, config):
    flags = config(), "--sm", "120", "--cards", "1", "--gpu-memory-utilization", "0.9"
    weights = doctor(*flags, "--gpu-memory", "1000")["fit"]["weights_gib"]
    report = doctor(*flags, "--gpu-memory", (weights + 7) / 0.9)
    tokens = max(report["fit"]["longest_context"].values())
    assert 0 < tokens < 65_536
    assert f"holds only {tokens:,} tokens" in found(report, "note")["layout"]


def test_a_short_context_is_lengthened_by_sharing_the_cache_unless_tp_is_given(doctor, config):
    tight = config(), "--sm", "120", "--gpu-memory", "70"
    assert split(doctor(*tight, "--cards", "8")["fit"]) == (8, 1, 2)
    assert split(doctor(*tight, "-tp", "8")["fit"]) == (8, 1, 1)
    assert doctor(*tight, "--cards", "8", "-pp", "2")["fit"]["pp"] == 2


def test_the_four_bit_cache_is_offered_for_a_short_context_and_never_chosen(doctor, config):
    tight = config(), "--sm", "120", "--gpu-memory", "70", "-tp", "8"
    plain, asked = doctor(*tight), doctor(*tight, "--kv-cache-dtype", "nvfp4")
    tokens = asked["fit"]["longest_context"]["nvfp4_ds_mla"]
    assert tokens / plain["fit"]["longest_context"]["fp8_ds_mla"] == pytest.approx(1.63, abs=0.01)
    assert f"is {tokens:,} tokens" in found(plain, "note")["4-bit cache"]
    assert "--kv-cache-dtype fp8" in plain["serve"]
    assert "--kv-cache-dtype nvfp4" in asked["serve"]
    assert "4-bit cache" not in found(doctor(config(), *PRO_6000, "-tp", "8"), "note")


def test_a_tp_that_cannot_work_names_the_layout_that_does(doctor, config):
    problem = found(doctor(config(), *PRO_6000, "-tp", "6"))["fit"]
    assert problem.endswith("On these cards, -tp 2 -pp 3 fits.")


def test_a_users_own_flags_come_back_in_the_line(doctor, config):
    flags = ["--kv-cache-dtype", "fp8", "-pp", "2", "--gpu-memory-utilization", "0.93"]
    flags += ["--cpu-offload-gb", "2.5", *MTP]
    report = doctor(config(WITH_MTP), *PRO_6000, "--tensor-parallel-size", "4", *flags)
    assert shlex.split(report["serve"])[3 : 5 + len(flags)] == ["-tp", "4", *flags]
    assert list(report["fit"]["longest_context"]) == ["fp8_ds_mla"]


def test_start_up_is_asked_about_the_stages_and_the_draft(doctor, config, monkeypatch):
    asked = []
    monkeypatch.setattr(start_up, "ask_vllm", lambda q: asked.append(q) or {"patches": {}})
    doctor(config(WITH_MTP), *PRO_6000, "--cards", "6", *MTP)
    assert f"-pp 3 {' '.join(MTP)}" in " ".join(asked[0]["arguments"])
    assert "speculative_config" not in asked[0]["instead"]


def test_offload_and_a_draft_move_the_fit_by_their_size(doctor, config):
    path = config(GLM5_NVFP4 | {"num_nextn_predict_layers": 1})
    plain, lighter, drafting = (
        doctor(path, *CARD, *flags)["fit"] for flags in ((), ("--cpu-offload-gb", "3"), MTP)
    )
    assert plain["weights_gib"] - lighter["weights_gib"] == pytest.approx(3 - 2 * 3 / 75)  # staged
    experts = 256 * 3 * 6144 * 2048 * 4.5 / 8 / 8 / GIB
    assert experts < drafting["weights_gib"] - plain["weights_gib"] < experts + 0.3
    more = drafting["bytes_per_token"]["fp8_ds_mla"] - plain["bytes_per_token"]["fp8_ds_mla"]
    assert more == 656 + 132


def test_a_missing_mtp_layer_is_a_problem_once_it_is_asked_for(doctor, model):
    folder = model(drop=r"layers\.2\.")
    assert doctor(folder, *SMALL_CARD)["ok"]
    assert list(found(doctor(folder, *SMALL_CARD, *MTP))) == ["mtp weights"]


def test_a_draft_with_its_own_files_is_said_to_be_left_out(doctor, config):
    report = doctor(config(), *CARD, "--speculative-config", '{"method": "eagle3", "model": "a/b"}')
    assert "not counted" in found(report, "not checked")["draft"]


def test_a_cache_format_that_start_up_refuses_is_a_problem(doctor, config):
    assert "cannot use" in found(doctor(config(), *CARD, "--kv-cache-dtype", "int8"))["plan"]


@pytest.mark.parametrize(
    ("layers", "stages"), [(78, 3), (78, 4), (78, 5), (78, 8), (61, 7), (3, 2)]
)
def test_stages_are_cut_as_vllm_cuts_them(plain_settings, layers, stages):
    from vllm.distributed.utils import get_pp_indices

    expected = [range(*get_pp_indices(layers, stage, stages)) for stage in range(stages)]
    assert Launch(1, stages).stages(layers) == expected


def test_a_users_partition_counts(doctor, config, monkeypatch):
    flags = config(), *PRO_6000, "-tp", "2", "-pp", "3"
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "60,9,9")
    assert "no room" in found(doctor(*flags))["fit"]
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "39,39")
    assert "must give 3 sizes that add up to 78" in found(doctor(*flags))["fit"]


def test_stages_that_an_older_vllm_would_refuse_are_not_offered(doctor, config, monkeypatch):
    flags = config(GLM5_NVFP4 | {"index_topk_pattern": "FSSS" * 19}), *PRO_6000, "--cards", "8"
    assert 2 in {each["pp"] for each in doctor(*flags)["layouts"]}
    monkeypatch.setattr(vllm_traits, "SENDS_TOPK_BETWEEN_STAGES", lambda module: False)
    assert {each["pp"] for each in doctor(*flags)["layouts"]} == {1}


def test_parsers_follow_the_family_and_the_chat_template(doctor, config, model):
    deepseek = config(GLM5 | {"architectures": ["DeepseekV32ForCausalLM"]})
    assert "--tool-call-parser deepseek_v32" in doctor(deepseek, "--sm", "120")["serve"]
    folder = model()
    (folder / "chat_template.jinja").write_text("<think>")
    assert doctor(folder, *SMALL_CARD)["serve"].endswith("bfloat16 --reasoning-parser glm47")


@pytest.mark.parametrize(
    "flags",
    [
        ("--gpu-memory-utilization", "95"),
        ("--cpu-offload-gb", "nan"),
        ("--speculative-config", "{method: mtp}"),
        ("--speculative-config", "[" * 100_000),
        ("--cards", "0"),
    ],
    ids=lambda flags: " ".join(flags)[:40],
)
def test_a_wrong_value_gets_an_example(capsys, flags):
    with pytest.raises(SystemExit):
        main(["doctor", *flags])
    assert "such as" in capsys.readouterr().err


def test_a_gb10s_line_leaves_the_host_some_memory(doctor, config):
    """Its memory is the host's, and from 0.34 vLLM takes all that it finds free."""
    report = doctor(config(), "--sm", "121", "--gpu-memory", "119.6", "--cards", "8")
    assert all("--gpu-memory-utilization 0.82 " in each["serve"] for each in report["layouts"])
    assert report["layouts"]


def test_mtp_without_an_mtp_layer_is_a_problem(doctor, config):
    report = doctor(config(GLM5_NVFP4 | {"num_nextn_predict_layers": 0}), *CARD, *MTP)
    assert "has no MTP layer" in " ".join(found(report).values())
