import pytest

from rushlight.targets.triton import generate


@pytest.fixture
def modules(monkeypatch):
    """The Triton modules that are generated during a test, oldest first."""
    seen, write = [], generate.generate
    monkeypatch.setattr(generate, "generate", lambda loops: seen.append(write(loops)) or seen[-1])
    return seen
