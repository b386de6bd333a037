import json

import pytest
from harness.served_cases import SERVED, four_bit_readers_that_run_alone

from glm5_sm120_patch import kernels
from glm5_sm120_patch.cli import main
from glm5_sm120_patch.cli.check import compile_only
from glm5_sm120_patch.verify import cases

SM120_SHARED_BYTES = 101_376


def test_the_interpreter_passes_and_says_that_no_gpu_ran(command):
    done = command("check", TRITON_INTERPRET="1")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "nothing ran on a GPU" in done.stdout


@pytest.mark.parametrize(
    "spoil", [lambda logits: logits * 1.01, lambda logits: logits * float("nan")]
)
def test_a_wrong_kernel_is_a_bad_verdict(monkeypatch, capsys, spoil):
    right = kernels.indexer_logits
    monkeypatch.setattr(cases, "COMMON", ["prefill logits", "paged logits: 32 heads, 1 a request"])
    monkeypatch.setattr(kernels, "indexer_logits", lambda *a, **k: spoil(right(*a, **k)))
    assert main(["check", "--json"]) == 1
    report = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert [result["ok"] for result in report["results"]] == [False, True]


def test_without_a_gpu_it_points_to_compile_for(command):
    done = command("check", "--json")
    assert done.returncode == 2
    assert "--compile-for 120" in json.loads(done.stdout)["error"]


@pytest.mark.parametrize("architectures", ["75", "", "120,", "hopper"])
def test_an_unknown_architecture_lists_the_known_ones(capsys, architectures):
    with pytest.raises(SystemExit, match="2"):
        main(["check", "--compile-for", architectures])
    assert "80,86,89,90,120,121" in capsys.readouterr().err


def test_what_a_server_launches_compiles_and_fits_on_sm120():
    # The slow test below compiles the other GGUF types.
    results = compile_only.compile_cases([120], SERVED)
    assert four_bit_readers_that_run_alone(results) == []
    for result in results:
        assert result["ok"], result
        assert result["shared_bytes"] <= SM120_SHARED_BYTES
        assert (result["shared_bytes"] == 0) == ("writer" in result["case"])  # it has one warp


def test_each_kernel_compiles_for_an_architecture_without_fp8():
    names = [name for name in cases.COMMON if "fp8 cache, 8 heads, s" in name or "logits" in name]
    four_bit = [name for name in cases.COMMON if "4-bit" in name][-2:]  # a reader, and the writer
    assert [r for r in compile_only.compile_cases([86], names[:4] + four_bit) if not r["ok"]] == []


@pytest.mark.slow
def test_what_a_server_launches_compiles_and_fits_on_older_cards():
    assert [r for r in compile_only.compile_cases([80, 86, 89], SERVED) if not r["ok"]] == []


@pytest.mark.slow
def test_every_variant_compiles_and_fits(command):
    done = command("check", "--compile-for", "sm_120,12.1", "--json")
    report = json.loads(done.stdout)
    assert [result for result in report["results"] if not result["ok"]] == []
    assert len(report["results"]) == 2 * len(cases.ALL)
    assert done.returncode == 0
