"""What one or more runs add up to, as a table for the guarantees page."""

import re
from collections import Counter

_SHOWN_OF_A_KIND = 4
_USAGE = {
    "memory_mb": "Memory, MB",
    "peak_memory_mb": "Peak memory, MB",
    "objects": "Python objects, in the agent that is never killed",
    "handles": "File handles",
    "rings_kb": "Rings, KB",
    "other_files_kb": "Other files, KB",
    "origins": "Origins",
    "seal_bytes": "Seal, bytes",
}


def samples(findings):
    shown = Counter()
    for finding in findings:
        shown[kind := re.sub(r"(?s)(: [a-z -]*).*", r"\1", finding)] += 1
        if shown[kind] <= _SHOWN_OF_A_KIND:
            yield finding


def table(results):
    def total(name):
        counts = sum((getattr(result, name) for result in results), Counter())
        return f"{counts.total():,} ({', '.join(f'{kind} {n:,}' for kind, n in sorted(counts.items()))})"

    def course(usage, name):
        return " → ".join(f"{usage[at][name]:,}" for at in (0, len(usage) // 2, -1))

    clean, findings = sum(r.clean_faults for r in results), sum(len(r.findings) for r in results)
    rows = {
        "Result": f"FAILED: {findings} findings after {clean:,} clean faults" if findings else "Passed",
        "Seeds": ", ".join(str(result.seed) for result in results),
        "Time": f"{sum(r.seconds for r in results):,} s, {sum(r.rounds for r in results)} rounds",
        "Faults": total("faults"),
        "Operations": total("operations"),
        "Conflicts logged": total("conflicts"),
        "Full syncs": sum(result.full_syncs for result in results),
    }
    for name, label in _USAGE.items():
        rows[label] = "; ".join(course(result.usage, name) for result in results if result.usage)
    lines = ["| | |", "|---|---|", *(f"| {label} | {text} |" for label, text in rows.items())]
    return "\n".join(
        [*lines, "", "Usage is the highest agent's, after the first, the middle and the last round."]
    )
