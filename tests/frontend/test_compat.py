import re
from pathlib import Path

import rushlight


def test_private_pytorch_is_used_in_compat_alone():
    # An operator's name may start with an underscore and still be part of every exported graph.
    private = re.compile(
        r"\btorch(?!\.ops\.)(\.\w+)*\._(?!_)\w+|^from torch[\w.]* import .*\b_", re.MULTILINE
    )
    sources = Path(rushlight.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if private.search(path.read_text())] == ["compat.py"]
