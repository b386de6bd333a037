"""How fast are the kernels on this GPU, beside whichever peers run on it?"""

import argparse
import contextlib
import json
import time
from pathlib import Path

from glm5_sm120_patch.cli import console, machine
from glm5_sm120_patch.cli.bench import chart, results
from glm5_sm120_patch.core.errors import Refusal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output",
        type=Path,
        metavar="FILE.json",
        help="where to write the results, with the chart beside them (default: a new file here)",
    )
    parser.add_argument(
        "--rtx-occupancy",
        action="store_true",
        help="run only as many of attention's programs at once as an RTX card can",
    )


def run(options: argparse.Namespace) -> results.Report:
    json_file, chart_file = _new_files(options.output)
    software = machine.describe_software()
    found = machine.describe_gpu("Timing needs one; `check --compile-for 120` does not.")
    from glm5_sm120_patch.cli.bench import measure, occupancy, shapes

    is_padded = options.rtx_occupancy
    bandwidth = measure.copy_bandwidth()
    gpu: results.Gpu = {**found, "bytes_per_second": bandwidth, "rtx_occupancy": is_padded}
    measured: list[results.Measured] = []
    report: results.Report = {"ok": False, "software": software, "gpu": gpu, "shapes": measured}
    with occupancy.as_on_rtx() if is_padded else contextlib.nullcontext():
        for shape in shapes.ALL:
            console.progress(len(measured) + 1, len(shapes.ALL), shape.name)
            measured.append(measure.measure(shape, gpu))
            report["ok"] = len(measured) == len(shapes.ALL) and all(map(results.is_ok, measured))
            # After every shape, so that a peer which hangs or crashes loses nothing.
            json_file.write_text(json.dumps(report, indent=1) + "\n")
    chart_file.write_text(chart.draw(report), encoding="utf-8")
    print(f"Wrote {json_file} and {chart_file}. The first holds everything.")
    return report


def _new_files(output: Path | None) -> tuple[Path, Path]:
    json_file = output or Path(time.strftime("glm5-sm120-bench-%Y%m%d-%H%M%S.json"))
    if json_file.suffix != ".json":
        raise Refusal(f"--output must name a .json file, not {json_file}.")
    files = json_file, json_file.with_suffix(".svg")
    for file in files:
        try:
            file.touch(exist_ok=False)
            file.unlink()
        except OSError as error:
            raise Refusal(
                f"cannot create {file}: {error.strerror}. Pass another --output."
            ) from None
    return files


def render(report: results.Report) -> str:
    shapes = report["shapes"]
    peers = list(dict.fromkeys(name for shape in shapes for name in shape["peers"]))
    timed = [name for name in peers if any("us" in s["peers"].get(name, {}) for s in shapes)]
    header = ["microseconds per call", "floor", "ours", *timed, "ratio"]
    lines = [results.headline(report), "", console.table(header, (_row(s, timed) for s in shapes))]
    reasons = {
        f"{name}: {result['error']}": None
        for shape in shapes
        for name, result in {"ours": shape["ours"], **shape["peers"]}.items()
        if "error" in result
    }
    return "\n".join([*lines, "", "Not timed:", *reasons] if reasons else lines)


def _row(shape: results.Measured, peers: list[str]) -> list[str]:
    def time_of(result: results.Timing) -> str:
        return f"{result['us']:,.1f}" if "us" in result else "-"

    ratio = results.ratio(shape)
    return [
        shape["name"],
        f"{shape['floor_us']:,.1f}",
        time_of(shape["ours"]) if results.is_ok(shape) else "FAILED",
        *(time_of(shape["peers"].get(name, {})) for name in peers),
        "-" if ratio is None else f"{ratio:.2f}",
    ]
