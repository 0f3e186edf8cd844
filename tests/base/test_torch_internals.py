"""A failure here names a private part of torch that the installed version has dropped."""

import pkgutil

import pytest

from prectrain.base import torch_internals


@pytest.mark.parametrize("name", torch_internals.NAMES)
def test_torch_has_the_name(name):
    assert pkgutil.resolve_name(name) is not None


@pytest.mark.parametrize(("make", "name"), torch_internals.ATTRIBUTES)
def test_an_instance_has_the_attribute(make, name):
    path, _, last = name.rpartition(".")
    assert hasattr(getattr(make(), path) if path else make(), last)
