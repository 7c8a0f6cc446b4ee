import pytest

from gemkiln.backends.sessions import instruction_sets


@pytest.fixture(params=instruction_sets())
def instruction_set(request, monkeypatch):
    monkeypatch.setenv("GEMKILN_ISA", request.param)
    return request.param
