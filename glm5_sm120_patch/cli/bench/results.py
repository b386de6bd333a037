"""Figures derived from a benchmark report."""

from __future__ import annotations

from typing import Any


def is_ok(shape: dict[str, Any]) -> bool:
    return "us" in shape["ours"]


def ratio(shape: dict[str, Any]) -> float | None:
    """Our time over the fastest peer's."""
    times = [peer["us"] for peer in shape["peers"].values() if "us" in peer]
    return shape["ours"]["us"] / min(times) if times and is_ok(shape) else None


def headline(report: dict[str, Any]) -> str:
    gpu = report["gpu"]
    return (
        f"{gpu['name']}, {gpu['bytes_per_second'] / 1e12:.2f} TB/s; "
        f"ours compiled for SM{gpu['compiled_for']} by Triton {report['software']['triton']}"
    )
