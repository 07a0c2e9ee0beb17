"""The ledger of known failures, the results of a sweep, and the coverage table made from them."""

import json
from collections import Counter, defaultdict
from pathlib import Path

from conformance.cases import Case, Outcome

LEDGER = Path(__file__).with_name("ledger.json")
"""For each sweep, each entry that does not pass, with the kind of failure and its reason."""
ROOT = Path(__file__).parents[2]

_ITERATIVE = ("eig", "ldl", "lstsq", "matrix_rank", "pca_lowrank", "pinv", "svd", "cond")
_NEEDS_SINGULAR_VALUES = ("linalg.matrix_norm", "linalg.norm", "norm.nuc")


def is_left_out(entry):
    """Sparse tensors, and what needs eigenvalues, singular values or symmetric pivoting."""
    iterative = entry.removeprefix("linalg.").startswith(_ITERATIVE)
    return iterative or entry.startswith(_NEEDS_SINGULAR_VALUES) or "sparse" in entry


def read_ledger(path=LEDGER):
    return json.loads(path.read_text("utf-8")) if path.exists() else {}


def expected_kind(ledger, case):
    return ledger.get(case.sweep, {}).get(case.entry, "pass").partition(":")[0]


def read_results(path):
    rows = map(json.loads, path.read_text("utf-8").splitlines()) if path.exists() else ()
    return {Case(*row[:4]): Outcome(*row[4:]) for row in rows}


def write_ledger(results, path):
    ledger = defaultdict(dict, read_ledger(path))
    for case, outcome in results.items():
        ledger[case.sweep].pop(case.entry, None)
        if outcome.kind != "pass":
            ledger[case.sweep][case.entry] = f"{outcome.kind}: {outcome.reason}"
    path.write_text(json.dumps(ledger, indent=1, sort_keys=True) + "\n")


def table(results):
    """A dialect's share is of the entries that pass on the CPU."""
    sweeps = defaultdict(Counter)
    for case, outcome in sorted(results.items()):
        on_cpu = results.get(case._replace(target="cpu", sizes="static"), Outcome("pass"))
        excused = is_left_out(case.entry) or (case.target != "cpu" and on_cpu.kind != "pass")
        benign = outcome.kind in ("pass", "unsupported")
        kind = "left out" if outcome.kind == "untraceable" or (excused and benign) else outcome.kind
        database = "ModuleInfo" if case.entry.startswith("module.") else "OpInfo"
        sweeps[database, *case[:3]][kind] += 1
    lines = [
        "| Database | Target | Sizes | Dtype | Pass | Unsupported"
        " | Consumer's fault | Wrong or crashed | Left out |",
        "|---" * 9 + "|",
    ]
    for sweep, counts in sorted(sweeps.items(), key=lambda item: item[0][0], reverse=True):
        counted = max(counts.total() - counts["left out"], 1)
        share = f"{counts['pass']} ({counts['pass'] / counted:.1%})"
        bad = counts["wrong"] + counts["error"] + counts["crash"]
        others = (counts[kind] for kind in ("unsupported", "consumer"))
        cells = *sweep, share, *others, bad, counts["left out"]
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def write_table(results):
    page = ROOT / "docs" / "coverage.md"
    before, _, rest = page.read_text("utf-8").partition("| Database |")
    page.write_text(f"{before}{table(results)}\n\n{rest.partition(chr(10) * 2)[2]}")
