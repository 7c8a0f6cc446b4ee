import pytest

from gemkiln.backends.library import instruction_sets


@pytest.fixture(params=instruction_sets())
def instruction_set(request, monkeypatch):
    monkeypatch.setenv("GEMKILN_ISA", request.param)
    return request.param
