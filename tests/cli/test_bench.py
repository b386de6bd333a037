import json
from xml.etree import ElementTree

import pytest
import torch

from glm5_sm120_patch.cli import main
from glm5_sm120_patch.cli.bench import (
    chart,
    gguf_shapes,
    indexer_shapes,
    measure,
    occupancy,
    shapes,
)
from glm5_sm120_patch.cli.bench import command as bench
from glm5_sm120_patch.verify.samples import Sampler

GPU = {"name": "A <card>", "sm": 90, "compiled_for": 120, "bytes_per_second": 1e12, "l2_bytes": 1}
GPU |= {"rtx_occupancy": False}
SMALL_SHAPES = {
    "scattered": lambda: shapes.attention(shapes.FP8, 1, 8, live=40, is_scattered=True),
    "block table": lambda: shapes.attention(shapes.BF16, 1, 8, live=40, has_table=True),
    "paged logits": lambda: indexer_shapes.paged(2, 128),
    "prefill logits": lambda: indexer_shapes.prefill(16, 128),
    "paged top-k": lambda: indexer_shapes.paged(2, 128, selects=True),
    "prefill top-k": lambda: indexer_shapes.prefill(2, 128, selects=True),
    "linear": lambda: gguf_shapes.linear("Q8_0", 32, 256, 2),
    "experts": lambda: gguf_shapes.experts("Q8_0", 2, (2, 256, 256)),
    "offloaded": lambda: gguf_shapes.offloaded("Q8_0", 2, (3, 256, 256)),
}


@pytest.fixture
def untimed(monkeypatch, device):
    """Everything but the clock, on small caches."""
    monkeypatch.setattr(shapes, "_DECODE_ROWS", 1024)
    monkeypatch.setattr(indexer_shapes, "_PAGED_WIDTH", 256)
    monkeypatch.setattr(indexer_shapes, "TOPK", 16)
    monkeypatch.setattr(measure, "Sampler", lambda _: Sampler(device))
    monkeypatch.setattr(measure, "copy_bandwidth", lambda: 1e12)
    monkeypatch.setattr(measure, "_time_in_graph", lambda calls: (1.0, calls[-1]()))
    monkeypatch.setattr(bench.machine, "describe_gpu", lambda _: dict(GPU))
    monkeypatch.setattr(shapes, "ALL", [indexer_shapes.paged(2, 128)._replace(peers={})])
    monkeypatch.setattr(gguf_shapes, "TOP_K", 1)
    yield
    gguf_shapes._layer.cache_clear()


def report_with(ours, peers):
    shape = {"name": "a shape", "is_headline": True, "target": None, "floor_us": 1.0}
    return {
        "gpu": GPU,
        "software": {"triton": "3"},
        "shapes": [{**shape, "ours": ours, "peers": peers}],
    }


@pytest.mark.usefixtures("untimed")
@pytest.mark.parametrize("kind", SMALL_SHAPES)
def test_a_time_counts_only_for_a_right_output(kind):
    shape, draws = SMALL_SHAPES[kind](), []

    def draw(sampler):
        draws.append(shape.draw(sampler))
        return draws[-1]

    def broken(*inputs):
        raise ImportError("no such library")

    peers = {
        "right": lambda *inputs: draws[-1].ours,
        "wrong": lambda *inputs: lambda: draws[-1].ours() * 2,
        "absent": broken,
    }
    result = measure.measure(shape._replace(draw=draw, peers=peers), GPU)
    assert "us" in result["ours"]
    assert "us" in result["peers"]["right"]
    assert result["peers"]["wrong"]["error"].startswith("wrong output")
    assert result["peers"]["absent"] == {"error": "ImportError: no such library"}


@pytest.mark.usefixtures("untimed")
@pytest.mark.parametrize("dtype", [shapes.BF16, shapes.FP8], ids=str)
def test_rope_free_rows_are_compared_with_the_same_keys_in_wide_ones(dtype):
    result = measure.measure(shapes.attention(dtype, 1, 16, live=40, has_rope=False), GPU)
    assert "us" in result["ours"]
    assert "us" in result["peers"]["ours with rope"]


@pytest.mark.usefixtures("untimed")
def test_four_bit_rows_are_compared_with_the_same_values_in_fp8(monkeypatch):
    monkeypatch.setattr(shapes, "TOPK", 40)
    result = measure.measure(shapes.attention(shapes.FOUR_BIT, 1, 8, live=40), GPU)
    assert "us" in result["ours"]
    assert "us" in result["peers"]["ours with fp8"]


@pytest.mark.usefixtures("untimed")
def test_prefill_logits_are_timed_in_the_padded_rows_that_a_server_has(sampler):
    assert indexer_shapes.prefill(2, 100).draw(sampler).ours().stride(0) == 256


@pytest.mark.usefixtures("untimed")
def test_the_latent_scale_is_not_made_anew_in_each_timed_call(sampler, monkeypatch):
    monkeypatch.setattr(shapes.kernels, "sparse_mla", lambda *_, latent_scale, **__: [latent_scale])
    ours = shapes.attention(shapes.FOUR_BIT, 1, 8).draw(sampler).ours
    assert isinstance(ours(), torch.Tensor)
    assert ours() is ours()


@pytest.mark.usefixtures("untimed")
@pytest.mark.parametrize(("keys_overlap", "share"), [(True, 0.9), (False, 0)])
def test_adjacent_tokens_share_nine_keys_in_ten_where_the_shape_says(sampler, keys_overlap, share):
    *_, indices = (
        shapes.attention(shapes.FP8, 30, 8, keys_overlap=keys_overlap).draw(sampler).inputs
    )
    assert (indices[1:] == indices[:-1]).float().mean(1).sub(share).abs().max() < 0.03


@pytest.mark.usefixtures("untimed")
def test_it_writes_json_and_a_chart_and_never_overwrites(capsys, tmp_path):
    output = tmp_path / "mine.json"
    assert main(["bench", "--json", "--output", str(output)]) == 0
    written = output.read_text()
    report = json.loads(written)
    assert json.loads(capsys.readouterr().out) == report
    assert report.keys() >= {"ok", "software", "gpu", "shapes"}  # these keys are released
    (shape,) = report["shapes"]
    assert shape.keys() >= {"name", "is_headline", "target", "floor_us", "ours", "peers"}
    assert shape["ours"].keys() >= {"us", "dissimilarity"}
    assert "memory floor" in output.with_suffix(".svg").read_text()

    assert main(["bench", "--output", str(output)]) == 2
    assert "Pass another --output" in capsys.readouterr().err
    assert output.read_text() == written


@pytest.mark.usefixtures("untimed")
def test_our_own_wrong_output_is_a_bad_verdict(monkeypatch, capsys, tmp_path):
    right = shapes.kernels.paged_indexer_logits
    monkeypatch.setattr(shapes.kernels, "paged_indexer_logits", lambda *inputs: -right(*inputs))
    assert main(["bench", "--output", str(tmp_path / "mine.json")]) == 1
    assert "FAILED" in capsys.readouterr().out


def test_the_ratio_is_to_the_fastest_peer_that_ran():
    peers = {"slow": {"us": 40.0}, "fast": {"us": 10.0}, "absent": {"error": "needs Hopper"}}
    report = report_with({"us": 6.0}, peers)
    text = bench.render(report)
    assert text.splitlines()[3].endswith(" 0.60")
    assert "absent: needs Hopper" in text
    labels = [element.text for element in ElementTree.fromstring(chart.draw(report))]
    assert "0.60" in labels


def test_without_a_gpu_it_says_so_and_leaves_no_file(command, tmp_path):
    done = command("bench")
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "no NVIDIA GPU" in done.stderr


@pytest.mark.parametrize("multiprocessor", [102_400, 167_936, 233_472])
def test_padding_lets_as_many_programs_fit_as_on_an_rtx_card(multiprocessor):
    for shared in range(12_032, 101_377, 128):
        padded = occupancy.padded(shared, multiprocessor)
        assert multiprocessor // (padded + 1024) == 102_400 // (shared + 1024), shared
