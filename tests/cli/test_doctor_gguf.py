"""doctor on a GGUF file."""

import importlib.util
import json
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
from harness import loopback
from harness.gguf_models import convert, installs
from harness.gguf_models.spec import GgufSpec

from glm5_sm120_patch import patches
from glm5_sm120_patch.checkpoint.gguf import header, layout, metadata
from glm5_sm120_patch.cli import main
from glm5_sm120_patch.cli.doctor import start_up

CARD = ("--sm", "120", "--gpu-memory", "96")
GLM5 = GgufSpec(layers="F" * 78, dense_layers=3, heads=64, top_k=2048, mtp=True).config() | {
    "vocab_size": 154_880,
    "hidden_size": 6144,
    "intermediate_size": 12_288,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "q_lora_rank": 2048,
    "max_position_embeddings": 202_752,
}


@pytest.fixture
def doctor(monkeypatch, capsys):
    """Runs in this process, without the slow import of vLLM, and as if the plugin were there."""
    answer = {"patches": {patch.name: ("applied", "") for patch in patches.ALL}}
    monkeypatch.setattr(start_up, "ask_vllm", lambda question: answer)
    for name in ("VLLM_PLUGINS", "GLM5_SM120_PATCH"):
        monkeypatch.delenv(name, raising=False)
    find_spec = importlib.util.find_spec

    def run(path, tp=1, *flags, has_plugin=True):
        def find(name):
            return has_plugin if name == "vllm_gguf_plugin" else find_spec(name)

        monkeypatch.setattr(importlib.util, "find_spec", find)
        status = main(["doctor", str(path), *CARD, "--tp", str(tp), *flags, "--json"])
        report = json.loads(capsys.readouterr().out)
        assert status == (2 if "error" in report else 0 if report["ok"] else 1)
        return report

    return run


@pytest.fixture
def full_size(monkeypatch, tmp_path):
    """A file whose header is read as GLM-5's own, with every matrix in one type."""

    def pose(kind, **changes):
        path, config = tmp_path / "GLM-5.gguf", GLM5 | changes
        fields = {f"glm-dsa.{key}": value for key, value in convert.metadata_of(config).items()}
        tensors, sizes = {}, SimpleNamespace(**config)
        for weight in layout.target(sizes) + layout.draft(sizes):
            for name, shape in weight.tensors.items():
                found = convert.kind_of(name, len(shape), {"*_k_b.*": "Q8_0", "*": kind})
                tensors[name] = header.Tensor(name, found, shape, path, 0)
        posed = header.Header((path,), fields | {"general.architecture": "glm-dsa"}, tensors)
        monkeypatch.setattr(header, "read", lambda path: posed)
        path.touch()
        return path

    return pose


def said(report, level="problem"):
    return " ".join(each["message"] for each in report["findings"] if each["level"] == level)


def test_it_reports_the_architecture_shards_and_types(doctor, write, small_tensors, capsys):
    shards = write(tensors_a_shard=25)
    report = doctor(shards[1])
    described = report["model"]["gguf"]
    assert (report["model"]["layers"], report["model"]["layers_sharing_topk"]) == (2, 1)
    assert described["shards"] == [shard.name for shard in shards]
    in_q6_k = [data.nbytes for data, kind in small_tensors.values() if kind.name == "Q6_K"]
    assert described["types"]["Q6_K"] == {"tensors": len(in_q6_k), "bytes": sum(in_q6_k)}
    assert report["serve"].startswith(f"vllm serve {shards[0]} --tokenizer ORIGINAL -tp 1")
    main(["doctor", str(shards[0]), *CARD])
    assert re.search(r"GGUF +glm-dsa, 3 shards, .* Q6_K \d+\.\d%", capsys.readouterr().out, re.S)


def test_a_file_is_known_by_its_first_bytes_too(doctor, write):
    assert doctor(*write(name="blob"))["model"]["quantization"] == "GGUF"


def test_faults_of_the_file_are_problems(doctor, write):
    first, second, _ = write(tensors_a_shard=25)
    second.unlink()
    assert second.name in said(doctor(first))
    assert "lacks indexer weights" in said(doctor(*write({"blk.0.indexer.k_norm.bias": None})))


def test_an_incomplete_mtp_layer_is_a_warning(doctor, write):
    report = doctor(*write({"blk.2.nextn.enorm.weight": None}))
    assert report["ok"]
    assert "blk.2.nextn.enorm.weight" in said(report, "warning")


def test_a_folder_of_gguf_files_gets_their_first_shards(doctor, write):
    first, second, _ = write(tensors_a_shard=25)
    error = doctor(first.parent)["error"]
    assert first.name in error
    assert second.name not in error


def test_software_that_cannot_read_the_file_is_a_problem(doctor, write, monkeypatch):
    (path,) = write()
    assert "pip install" in said(doctor(path, has_plugin=False))
    assert "force" in said(doctor(path, 1, "--sm", "90"))
    monkeypatch.setenv("VLLM_PLUGINS", "glm5_sm120_patch")
    assert "Add gguf" in said(doctor(path))


def test_the_fit_of_glm5(doctor, full_size):
    # 744 billion parameters of 4.5 bits, and a little more for what is dequantised or copied.
    report = doctor(full_size("Q4_K"), 8)
    assert report["ok"]
    assert 1.02 < report["fit"]["weights_gib"] * 2**30 / (744e9 * 4.5 / 8 / 8) < 1.06
    assert "no room for a cache" in said(doctor(full_size("Q4_K"), 4))


def test_the_limits_of_the_plugins_kernels(doctor, full_size):
    assert "cannot be split 16 ways" in said(doctor(full_size("Q4_K"), 16))
    assert re.search("passes 2 GiB.* to 4 or more", said(doctor(full_size("Q8_0"), 2)))
    assert "2 GiB" not in said(doctor(full_size("Q8_0"), 4))
    assert "384 experts" in said(doctor(full_size("Q4_K", n_routed_experts=384), 8))


def test_an_early_glm52_file_is_known_by_its_context(doctor, full_size):
    path = full_size("Q4_K", max_position_embeddings=1 << 20)
    kinds = metadata.config_of(header.read(path)).indexer_types
    assert [n for n, kind in enumerate(kinds) if kind == "full"] == [0, 1, *range(2, 78, 4)]
    assert doctor(path, 8)["ok"]


def test_only_a_gguf_file_needs_the_library(write):
    code = (
        "import sys; sys.modules['gguf'] = None; import glm5_sm120_patch.patches;"
        "from glm5_sm120_patch.cli import main; sys.exit(main(sys.argv[1:]))"
    )
    done = subprocess.run([sys.executable, "-c", code, "doctor", *write()], capture_output=True)
    assert done.returncode == 2
    assert re.search(rb"needs the gguf library.*pip install", done.stderr)


@pytest.mark.slow
def test_it_probes_the_real_plugin(write, monkeypatch):
    for name, value in (loopback.ENVIRONMENT | {"PYTHONPATH": installs.plugin()}).items():
        monkeypatch.setenv(name, value)
    command = [sys.executable, "-m", "glm5_sm120_patch", "doctor", *write(), *CARD, "--json"]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    states = {patch["name"]: patch["state"] for patch in report["patches"]}
    assert states["gguf_loader"] == states["gguf_draft_config"] == "applied"
