"""The ledger of the cases that do not pass, and the table of a sweep's counts."""

import json
from collections import Counter, defaultdict
from pathlib import Path

LEDGER = Path(__file__).with_name("ledger.json")
"""For each target, each case that does not pass, with the kind of failure and its reason."""
_KINDS = "pass", "unsupported", "random", "consumer", "wrong", "crashed"


def kind_of(outcome):
    return outcome.partition(":")[0]


def read():
    return json.loads(LEDGER.read_text()) if LEDGER.exists() else {}


def expected_kind(ledger, target, name):
    return kind_of(ledger.get(target, {}).get(name, "pass"))


def write(results):
    """`results` has outcomes by target and name. The other cases' entries stay."""
    ledger = defaultdict(dict, read())
    for (target, name), outcome in results.items():
        ledger[target].pop(name, None)
        if outcome != "pass":
            ledger[target][name] = outcome
    LEDGER.write_text(json.dumps(ledger, indent=1, sort_keys=True) + "\n")


def table(results, is_ordinary):
    rows = defaultdict(Counter)
    for (target, name), outcome in results.items():
        rows[target, "ordinary" if is_ordinary(name) else "other"][kind_of(outcome)] += 1
    lines = [
        "| Target | Types | Pass | Unsupported | Random | Consumer's fault | Wrong | Crashed |"
    ]
    lines.append("|---" * 8 + "|")
    for row, counts in sorted(rows.items()):
        share = f"{counts['pass']} ({counts['pass'] / counts.total():.1%})"
        cells = *row, share, *(str(counts[kind]) for kind in _KINDS[1:])
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
