"""Run the rows, the systems taking turns, and print medians. Exits 1 if a run failed or left wrong data."""

import argparse
import json
import os
import platform
import subprocess
import sys
from pathlib import Path
from statistics import median

from benchmarks.measures import Result
from benchmarks.rows import ROWS, Row
from benchmarks.systems import SYSTEMS, System
from rreplay.errors import UserError
from rreplay.lab import Lab
from rreplay.lab.servers import server_binary

Figures = dict[str, dict[str, Result]]  # by row, then system

_LINE = "{:15} {:9} {:>8} {:>8} {:>6} {:>8} {:7} {:>7} {:>6}  {}"
_COSTS = ("peak MB", "CPU s")  # of the largest agent, and of all agents together over a whole run


def main() -> int:
    options = _parse_arguments()
    rows = [row for row in ROWS if not options.only or row.name in options.only]
    systems = [system for system in SYSTEMS if not options.system or system.name in options.system]
    server = subprocess.check_output([server_binary(), "--version"], text=True).partition(" sha=")[0]
    setting = f"{server}, Python {platform.python_version()}, {os.cpu_count()} {platform.machine()} cores"
    print(f"{setting}; scale {options.scale:g}\n")
    print(_LINE.format("row", "unit", "redis", "rreplay", "ratio", "target", "", *_COSTS, "").rstrip())
    figures: Figures = {}
    failed = False
    for row in rows:
        able = [s for s in systems if s.can_run(row.shape) and (s.name == "rreplay" or not row.agents_only)]
        figures[row.name], errors = _run(row, able, options.runs or row.runs, options.scale)
        print(_describe(row, figures), flush=True)
        for name, error in errors.items():
            print(f"{row.name} FAILED on {name}: {error}", file=sys.stderr)
        failed |= bool(errors.keys() & {"redis", "rreplay"})
        if options.json:
            plain = {
                name: {
                    system: {"value": result.value, **result.details} for system, result in results.items()
                }
                for name, results in figures.items()
            }
            document = {"machine": setting, "scale": options.scale, "rows": plain}
            options.json.write_text(json.dumps(document, indent=2) + "\n")
    return int(failed)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    names = [row.name for row in ROWS]
    parser.add_argument(
        "--only", action="extend", nargs="+", choices=names, metavar="ROW", help=" ".join(names)
    )
    parser.add_argument("--system", action="extend", nargs="+", choices=[system.name for system in SYSTEMS])
    parser.add_argument("--runs", type=int, help="for each row (default: 5 for the headline rows, else 1)")
    parser.add_argument("--scale", type=float, default=1, help="multiplies counts and durations (default: 1)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures there")
    options = parser.parse_args()
    if (options.runs is not None and options.runs < 1) or not options.scale >= 0.001:
        parser.error("--runs must be 1 or more, and --scale 0.001 or more")
    return options


def _run(
    row: Row, systems: list[type[System]], runs: int, scale: float
) -> tuple[dict[str, Result], dict[str, str]]:
    results: dict[str, list[Result]] = {system.name: [] for system in systems}
    errors: dict[str, str] = {}
    expected = None
    for kind in systems * runs:
        if kind.name in errors:
            continue
        with Lab() as lab:
            try:
                system = kind(lab, row.shape)
                result = row.measure(system, scale)
                expected = expected or result.digest
                if result.digest != expected:
                    raise AssertionError(f"the sites agree, but not with the first run of {systems[0].name}")
                if system.agents and sys.platform == "linux":
                    result.details["peak MB"] = max(agent.peak_memory() for agent in system.agents) / 2**20
                    result.details["CPU s"] = sum(agent.cpu_seconds() for agent in system.agents)
                results[kind.name].append(result)
            except Exception as error:  # one broken row must not cost the others their figures
                errors[kind.name] = "\n".join([repr(error), *(agent.log_tail(10) for agent in lab.agents)])
    return {name: _summary(each) for name, each in results.items() if name not in errors}, errors


def _summary(results: list[Result]) -> Result:
    details = {
        name: (max if name == "peak MB" else median)([result.details[name] for result in results])
        for name in results[0].details
    }
    return Result(median(result.value for result in results), details)


def _describe(row: Row, figures: Figures) -> str:
    results = figures[row.name]
    native, ours = results.get("redis"), results.get("rreplay")
    ratio = ours.value / native.value if ours and native and not row.absolute else None
    judged = ours.value if ours and row.absolute else ratio
    notes = []
    if row.versus:
        base = figures.get(row.versus, {}).get("rreplay")
        judged = ours.value / base.value if ours and base else None
        notes.append(f"{_number(judged)}x rreplay's {row.versus}" if base else f"compare with {row.versus}")
        if ours and base and row.shape.sites > 2 and not row.shape.withheld:
            cost = (1000 / ours.value - 1000 / base.value) / (row.shape.sites - 2)
            notes.append(f"{_number(cost)} us a write for each added site")
    for name, result in results.items():
        if name not in ("redis", "rreplay"):
            relative = f" ({result.value / native.value:.2f}x)" if native and not row.absolute else ""
            notes.append(f"{name} {_number(result.value)}{relative}")
        if shown := [f"{key} {_number(value)}" for key, value in result.details.items() if key not in _COSTS]:
            notes.append(f"{name}: {', '.join(shown)}")
    target = verdict = ""
    if row.target is not None:
        target = f"{'>=' if row.more_is_better else '<='}{row.target:g}{'' if row.absolute else 'x'}"
        if judged is not None:
            verdict = (
                "met" if (judged >= row.target if row.more_is_better else judged <= row.target) else "MISSED"
            )
    values = map(_number, [native.value if native else None, ours.value if ours else None, ratio])
    costs = (_number(ours.details.get(name) if ours else None) for name in _COSTS)
    return _LINE.format(row.name, row.unit, *values, target, verdict, *costs, "; ".join(notes)).rstrip()


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.2f}"


if __name__ == "__main__":
    try:
        sys.exit(main())
    except UserError as error:
        sys.exit(str(error))
