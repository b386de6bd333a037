"""The report of `bench`, as it is written to JSON, and the figures that follow from it."""

from typing import TypedDict

from glm5_sm120_patch.cli import machine


class Gpu(machine.Gpu):
    bytes_per_second: float
    rtx_occupancy: bool


class Timing(TypedDict, total=False):
    """One contestant on one shape. It has the first two, or an error."""

    us: float
    dissimilarity: float
    error: str


class Measured(TypedDict):
    name: str
    is_headline: bool
    """Whether the chart shows it."""
    target: None
    floor_us: float
    ours: Timing
    peers: dict[str, Timing]


class Report(TypedDict):
    ok: bool
    software: dict[str, str | None]
    gpu: Gpu
    shapes: list[Measured]


def is_ok(shape: Measured) -> bool:
    return "us" in shape["ours"]


def ratio(shape: Measured) -> float | None:
    """Return our time over the fastest peer's."""
    times = [peer["us"] for peer in shape["peers"].values() if "us" in peer]
    return shape["ours"]["us"] / min(times) if times and is_ok(shape) else None


def headline(report: Report) -> str:
    gpu = report["gpu"]
    return (
        f"{gpu['name']}, {gpu['bytes_per_second'] / 1e12:.2f} TB/s; "
        f"ours compiled for SM{gpu['compiled_for']} by Triton {report['software']['triton']}"
    ) + ", at an RTX card's occupancy" * gpu["rtx_occupancy"]
