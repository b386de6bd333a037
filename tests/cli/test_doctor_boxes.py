"""Doctor's answers for the boxes that owners have, on headers of the published sizes."""

import json
import re
import shlex
from pathlib import Path

import pytest
from harness.doctor import found

from glm5_sm120_patch.cli import main

FLASH_SMALLEST, FLASH_3_BITS = (f"unsloth/GLM-5.3-Flash-GGUF:UD-{q}" for q in ("IQ1_S", "IQ3_XXS"))
GLM5_2_BITS, GLM5_4_BITS = (f"unsloth/GLM-5-GGUF:UD-{q}_K_XL" for q in ("Q2", "Q4"))
FLASH_NVFP4, GLM5_NVFP4 = "nvidia/GLM-5.3-Flash-NVFP4", "nvidia/GLM-5.1-NVFP4"
KINDS = {"RTX PRO 6000": (120, 95.6), "RTX 3090": (86, 24), "DGX Spark": (121, None)}
LAYOUT = "tp", "pp", "dcp", "nnodes", "gpu_memory_utilization", "max_num_batched_tokens"
ROOT = Path(__file__).parents[2]


def box(name):
    """Doctor's flags for a box such as "2 RTX 3090, 128 GiB of RAM"."""
    cards, kind, ram = re.fullmatch(r"(\d+) (.*?)(?:, (\d+) GiB of RAM)?", name).groups()
    flags = zip(("--sm", "--gpu-memory", "--host-memory"), (*KINDS[kind], ram), strict=True)
    return ["--cards", cards, *(str(word) for pair in flags if pair[1] for word in pair)]


def recipes():
    page = (ROOT / "docs/serving.md").read_text()
    rows = re.findall(r"(?m)^\| (\d [^|]*) \| `(\S+)`[^|]* \| `([^`]*)`", page)
    return [pytest.param(*row, id=f"{row[0]} {row[1]}") for row in rows]


def test_there_are_recipes_for_every_size_and_the_readme_has_no_others():
    rows = [each.values for each in recipes()]
    sizes = {name.split(",")[0] for name, _, _ in rows}
    assert sizes >= {*(f"{n} RTX PRO 6000" for n in (1, 2, 4, 8)), "2 DGX Spark", "4 DGX Spark"}
    readme = re.findall(r"(?m)^\| (\d [^|]*) \| `(\S+)`", (ROOT / "README.md").read_text())
    assert {name for name, _ in readme} >= {"1 RTX PRO 6000", "2 RTX 3090, 128 GiB of RAM"}
    assert set(readme) <= {row[:2] for row in rows}


@pytest.mark.parametrize(("cards", "model", "flags"), recipes())
def test_a_recipe_passes_and_is_doctors_own_layout(doctor, published, cards, model, flags):
    path = published(model)
    recipe, own = doctor(path, *box(cards), *shlex.split(flags)), doctor(path, *box(cards))
    assert found(recipe) == found(own) == {}
    assert [recipe["fit"][key] for key in LAYOUT] == [own["fit"][key] for key in LAYOUT]
    assert 0 <= recipe["fit"]["cpu_offload_gb"] - own["fit"]["cpu_offload_gb"] <= 2
    added = {word for word in shlex.split(recipe["serve"]) if word.startswith("-")}
    assert added - set(shlex.split(flags)) <= {
        *("--enable-auto-tool-choice", "--tool-call-parser", "--reasoning-parser", "--tokenizer"),
        *("--master-addr", "--node-rank"),
    }


@pytest.mark.parametrize(
    ("cards", "model"),
    [
        ("1 RTX PRO 6000", FLASH_SMALLEST),
        ("2 RTX 3090, 128 GiB of RAM", FLASH_SMALLEST),
        ("2 DGX Spark", FLASH_NVFP4),
        ("4 DGX Spark", FLASH_3_BITS),
        ("4 RTX PRO 6000", FLASH_NVFP4),
        ("8 RTX PRO 6000", GLM5_NVFP4),
    ],
)
@pytest.mark.usefixtures("doctor")  # which spares the import of vLLM
def test_the_answer_comes_first_and_fits_a_screen(published, capsys, cards, model):
    main(["doctor", str(published(model)), *box(cards)])
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("No problem found")
    assert lines[2].startswith("  vllm serve ")
    labels = [line.split()[0] for line in lines if line[:1].isupper()]
    assert labels[1:5] == ["Why", "Weights", "Context", "Speed"]
    assert sum(len(line) // 100 + 1 for line in lines) <= 32
    assert not any("engine_plan" in line for line in lines)


def test_two_3090s_hear_what_they_can_hold_and_not_a_tp_that_they_lack(doctor, published):
    problem = found(doctor(published(GLM5_4_BITS), *box("2 RTX 3090, 128 GiB of RAM")))["fit"]
    assert "tp" not in problem
    assert 120 < int(re.search(r"a GGUF or 4-bit one may have (\d+) GB", problem)[1]) < 160
    ram = int(re.search(r"takes (\d+) GiB of RAM", problem)[1])
    assert doctor(published(GLM5_4_BITS), *box(f"2 RTX 3090, {ram} GiB of RAM"))["ok"]


def test_offload_keeps_within_the_hosts_memory(doctor, published):
    path = published(FLASH_SMALLEST)
    small, own = box("2 RTX 3090, 64 GiB of RAM"), ("-tp", "2", "--cpu-offload-gb", "30")
    assert not doctor(path, *small)["ok"]
    assert "the host has 64" in found(doctor(path, *small, *own))["host memory"]
    unseen = doctor(path, *box("2 RTX 3090"), *own)
    assert "76 GiB of RAM" in found(unseen, "not checked")["host memory"]
    # No more than the weights can be offloaded, whatever the flag allows.
    assert doctor(path, *box("2 RTX 3090, 128 GiB of RAM"), *own[:3], "999")["ok"]


def test_a_checkpoint_of_the_size_that_is_said_to_fit_does(doctor, published):
    problem = found(doctor(published(FLASH_3_BITS), *box("1 DGX Spark")))["fit"]
    most = int(re.search(r"up to about (\d+) GB", problem)[1])
    assert most - 10 < (path := published(FLASH_SMALLEST)).stat().st_size / 1e9 < most
    assert doctor(path, *box("1 DGX Spark"))["ok"]


def test_two_sparks_are_two_nodes_with_one_memory_each(doctor, published):
    sparks = box("2 DGX Spark")
    assert "no room" in found(doctor(published(GLM5_NVFP4), *sparks))["fit"]
    report = doctor(path := published(FLASH_NVFP4), *sparks)
    first, second = report["serve_by_node"]
    assert first == report["serve"]
    assert first.endswith(" --nnodes 2 --master-addr FIRST_NODE --node-rank 0")
    assert second == f"{first[:-1]}1 --headless"
    assert report["fit"]["memory_gib"] * report["fit"]["gpu_memory_utilization"] < 101
    assert "one memory" in found(doctor(path, *sparks, "--cpu-offload-gb", "9"))["plan"]
    greedy = doctor(path, *sparks, "--gpu-memory-utilization", "0.9")
    assert "hangs" in found(greedy, "warning")["host memory"]


@pytest.mark.parametrize("tp", [2, 4, 8])
def test_advice_on_dcp_is_given_only_where_it_lengthens_the_context(doctor, published, tp):
    path, advised = published(GLM5_NVFP4), []
    weights = doctor(path, "--sm", "120", "-tp", tp)["fit"]["weights_gib"]
    for cache_gib in (1, 2, 4, 8):
        flags = path, "--sm", "120", "-tp", tp, "--gpu-memory-utilization", "1"
        flags += "--max-num-batched-tokens", "8192"
        plain = doctor(*(flags := (*flags, "--gpu-memory", f"{weights + 5 + cache_gib:.2f}")))
        advised.append(note := found(plain, "note").get("fit"))
        if note:
            dcp, tokens = re.search(r"--dcp (\d+) .* is ([\d,]+) tokens", note).groups()
            longest = doctor(*flags, "--dcp", dcp)["fit"]["longest_context"]["fp8_ds_mla"]
            assert f"{longest:,}" == tokens
            assert longest > plain["fit"]["longest_context"]["fp8_ds_mla"]
    assert advised[-1]
    assert not advised[0]


def test_all_requests_share_more_than_one_may_take(doctor, published):
    fit = doctor(published(GLM5_NVFP4), *box("8 RTX PRO 6000"))["fit"]
    room = (95.6 * 0.9 - 5 - fit["weights_gib"]) * 2**30
    assert fit["longest_context"]["fp8_ds_mla"] == 202_752
    assert 0 <= room / fit["bytes_per_token"]["fp8_ds_mla"] - fit["cache_tokens"]["fp8_ds_mla"] < 64


def test_the_ceiling_is_a_tokens_bytes_over_the_bandwidth(doctor, published):
    def seconds(*flags):
        report = doctor(published(GLM5_NVFP4), "--sm", "120", *flags)
        return 1 / report["fit"]["ceiling"]["tokens_per_second"]

    hidden, expert = 6144, 3 * 6144 * 2048 * 4.5 / 8
    attention = hidden * (2048 + 576 + 64 * 256 + 160) + 2048 * (64 * 256 + 4096) + 512 * 64 * 448
    read = 75 * (9 * expert + 2 * 256 * hidden) + 3 * 6 * expert
    read += 2 * (78 * attention + 154_880 * hidden)
    assert seconds("-tp", "1") == pytest.approx(read / 1792e9, rel=0.01)
    assert seconds("-tp", "1", "-pp", "4") == pytest.approx(seconds("-tp", "1"))
    slower = seconds("-tp", "1", "--cpu-offload-gb", "64") - seconds("-tp", "1")
    misses = 0.2 + 0.5 * 64 * 2**30 / (75 * 256 * expert)  # of those that even routes would have
    assert slower == pytest.approx(misses * 64 * 2**30 * 8 / 256 * (1 / 53e9 - 1 / 1792e9))


@pytest.mark.parametrize(
    ("cards", "is_named"),
    [("2 RTX PRO 6000", False), ("4 RTX PRO 6000", True), ("4 DGX Spark", False)],
)
def test_the_pcie_all_reduce_is_named_for_more_than_two_cards(doctor, published, cards, is_named):
    report = doctor(published(FLASH_NVFP4), *box(cards))
    assert ("vllm bench serve" in found(report, "note").get("all-reduce", "")) == is_named
    assert "PCIE_IPC" not in json.dumps(report["serve_by_node"])


def test_flash_with_88_3_gib_a_card_has_room_on_two(doctor, published):
    fit = doctor(published(FLASH_NVFP4), *box("2 RTX PRO 6000"))["fit"]
    assert (round(fit["weights_gib"], 1), fit["cpu_offload_gb"]) == (88.3, 0)
    assert fit["longest_context"]["fp8_ds_mla"] > 131_072


def test_an_offloaded_cache_counts_against_the_hosts_memory(doctor, published):
    path, kv = published(FLASH_SMALLEST), ("--kv-offloading-size", "64")
    assert not doctor(path, *box("2 RTX 3090, 128 GiB of RAM"), *kv)["ok"]
    assert " ".join(kv) in doctor(path, *box("2 RTX 3090, 192 GiB of RAM"), *kv)["serve"]
    assert "host memory" in found(doctor(path, *box("2 RTX PRO 6000, 64 GiB of RAM"), *kv))
    assert "one memory" in found(doctor(path, *box("2 DGX Spark"), *kv))["host memory"]


@pytest.mark.parametrize("given", ["0", "10"])
def test_too_little_offload_is_kept_and_told_what_would_do(doctor, published, given):
    flags = published(FLASH_SMALLEST), *box("2 RTX 3090, 128 GiB of RAM")
    enough = doctor(*flags)["fit"]["cpu_offload_gb"]
    assert f"Offloading {enough} GiB" in found(doctor(*flags, "--cpu-offload-gb", given))["fit"]


@pytest.mark.parametrize(
    ("cards", "step"), [("8 RTX 3090", 2048), ("2 DGX Spark", 2048), ("4 RTX PRO 6000", 8192)]
)
def test_the_step_is_vllms_default_for_the_card(doctor, published, cards, step):
    report = doctor(published(FLASH_3_BITS), *box(cards))
    assert report["fit"]["max_num_batched_tokens"] == step
    assert "--max-num-batched-tokens" not in report["serve"]
