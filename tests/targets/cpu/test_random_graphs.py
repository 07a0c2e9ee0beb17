"""The CPU target against the interpreter, in memory with untouchable pages on either side."""

import pytest
from graphs import RandomGraph

SHARES = 5


@pytest.mark.parametrize("share", range(SHARES))
def test_random_graphs_agree_with_the_interpreter(share, machine, request):
    for number in range(share, request.config.getoption("graphs"), SHARES):
        seed = number * 100 + machine.vector_bytes
        try:
            RandomGraph(seed).check()
        except Exception as error:
            error.add_note(f"RandomGraph({seed})")
            raise
