"""Each trait holds on exactly the releases that it declares."""

import pytest
from harness import releases
from packaging.specifiers import SpecifierSet

from glm5_sm120_patch import patches
from glm5_sm120_patch.core import host, vllm_traits

TRAITS = {
    name: value
    for name, value in vars(vllm_traits).items()
    if isinstance(value, vllm_traits.Trait | vllm_traits.ModelTrait)
}
QUICK = (releases.NEW_MODEL_CODE, releases.LEGACY_MODEL_CODE)
EVERY_RELEASE = [
    pytest.param(release, marks=[] if release in QUICK else [pytest.mark.releases])
    for release in host.TESTED_RELEASES
]


@pytest.fixture
def release(request, monkeypatch):
    """Makes this release's source the one that is read."""
    monkeypatch.setattr(host, "_package_folder", lambda: releases.package_folder(request.param))
    monkeypatch.setattr(host, "source_of", host.source_of.__wrapped__)
    return request.param


@pytest.mark.parametrize("release", EVERY_RELEASE, indirect=True)
def test_the_source_has_the_traits_that_are_declared_for_it(release):
    declared = {name for name, trait in TRAITS.items() if release in SpecifierSet(trait.releases)}
    assert {name for name, trait in TRAITS.items() if trait()} == declared


@pytest.mark.parametrize("release", EVERY_RELEASE, indirect=True)
def test_a_patch_is_needed_on_the_releases_that_it_is_pinned_to(release, monkeypatch):
    monkeypatch.setattr(host, "vllm_version", lambda: release)
    pinned = {patch.name for patch in patches.ALL if patch.is_pinned_to(release)}
    assert {patch.name for patch in patches.ALL if patch.is_needed()} == pinned


def test_a_new_release_extends_every_open_range(monkeypatch):
    monkeypatch.setattr(host, "TESTED_RELEASES", (*host.TESTED_RELEASES, "0.99.1"))
    assert vllm_traits.since("0.30") == ">=0.30,<0.100"
