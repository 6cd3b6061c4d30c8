import pytest


@pytest.fixture
def rounded_as_for_a_gpu(monkeypatch):
    """Keeps a chat model's `int4` off the CPU's own kernels."""
    monkeypatch.setattr("gateway.runners.chat.options._INT8_TYPES", ())
