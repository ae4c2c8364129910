import sys
import time
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from rreplay.agent.console.client import ask_one, locate
from rreplay.cli.options import DEFAULT_CONFIG, ConfigOption, JsonOption
from rreplay.cli.output import human_duration, human_size, print_json, print_table, say
from rreplay.errors import UserError

Report = dict[str, Any]

_WATCH_S = 1.0
_TIMEOUT_S = 10.0
_CLEAR_SCREEN = "\033[H\033[2J"


def status(
    config: ConfigOption = DEFAULT_CONFIG,
    json: JsonOption = False,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Redraw every second.")] = False,
) -> None:
    """Say whether this site is caught up, and if not, why and until when."""
    if json and watch:
        raise UserError("--json prints one document, so it cannot go with --watch; leave one out")
    settings = locate(config)
    if not watch:
        (print_json if json else _show)(ask_one(settings, "status", timeout=_TIMEOUT_S))
        return
    while True:
        try:
            report = ask_one(settings, "status", timeout=_TIMEOUT_S)
        except UserError as error:  # an agent that is being restarted is worth watching too
            report = error
        print(_CLEAR_SCREEN if sys.stdout.isatty() else "\n", end="")
        if isinstance(report, UserError):
            say(str(report))
        else:
            _show(report)
        sys.stdout.flush()
        time.sleep(_WATCH_S)


def _show(report: Report) -> None:
    say(f"Site {report['site']} {_verdict(report)}.")
    for line in (*report["problems"], *_outlook(report)):
        say(f"  ! {line}")
    say()
    print_table(
        ("shard", "master", "state", "lease holder", "position", "window"),
        (_shard_row(shard, report["agent"]) for shard in report["shards"]),
    )
    if report["flows"]:
        say()
        print_table(("topology", "link", "lag", "pending", "lag back", "pending back"), _topology(report))
    rates, conflicts = report["rates"], report["conflicts"]
    say()
    say(
        f"{rates['commands_captured']:.0f} local and {rates['commands_applied']:.0f} remote writes a second. "
        f"{sum(conflicts.values())} conflicts since the start, {human_duration(report['uptime_s'])} ago."
    )


def _verdict(report: Report) -> str:
    if report["caught_up"]:
        return "is caught up" if report["flows"] else "is running, and knows no other site"
    return "is NOT caught up" if report["ready"] else "is NOT ready"


def _outlook(report: Report) -> Iterator[str]:
    if report["caught_up"]:
        return
    for shard, sync in report["sync"].items():
        if sync.get("total_bytes"):
            done = f"{human_size(sync['done_bytes'])} of {human_size(sync['total_bytes'])}"
            until = (
                "" if sync["left_s"] is None else f", done in {human_duration(sync['left_s'])} at this rate"
            )
            yield f"shard {shard} is {sync['step']}: {done}{until}"
    for flow in report["flows"]:
        if report["site"] in (flow["from"], flow["to"]) and flow["pending_bytes"] and flow["lag_s"] > 1:
            due = flow["caught_up_in_s"]
            until = "not shrinking now" if due is None else f"done in {human_duration(due)} at this rate"
            size = human_size(flow["pending_bytes"])
            yield f"{flow['to']} has yet to apply {size} from {flow['from']}: {until}"
    if left := [ring["time_left_s"] for ring in report["rings"] if ring["time_left_s"] is not None]:
        yield f"at this rate the rings last {human_duration(min(left))} more, and then whole keys are sent"


def _shard_row(shard: Report, agent: str) -> tuple[Any, ...]:
    state = shard["state"] if shard["phase"] in (None, "live") else f"{shard['state']}, {shard['phase']}"
    holder = shard["holder"]
    if holder and holder.partition(".")[0] == agent:
        holder += " (this agent)"
    position = shard["origin"] and f"{shard['origin']} #{shard['seq']}"
    summary = None
    if window := shard["window"]:
        summary = (
            f"{window['frames']} frames, {human_duration(window['age_s'])}" if window["frames"] else "empty"
        )
        summary += f", held by {window['held_by']}" if window["held_by"] else ""
    return shard["shard"], shard["master"], state, holder, position, summary


def _topology(report: Report) -> Iterator[tuple[Any, ...]]:
    """Each link once, under the site that is nearer to this one."""
    sites = report["topology"]
    flows = {(flow["from"], flow["to"]): flow for flow in report["flows"]}
    order, drawn = [report["site"]], set()
    for site in order:
        drawn.add(site)
        linked = [
            s
            for s in sites
            if s not in drawn and (s in sites[site]["sends_to"] or site in sites[s]["sends_to"])
        ]
        order += [other for other in linked if other not in order]
        if linked:
            yield site, "", "", "", "", ""
        for other in linked:
            sends, receives = other in sites[site]["sends_to"], site in sites[other]["sends_to"]
            arrow = f"{'<' if receives else '-'}-{'>' if sends else '-'}"
            there, back = flows.get((site, other)), flows.get((other, site))
            yield f"  {arrow} {other}", _link_state(report, site, other), *_lag(there), *_lag(back)


def _link_state(report: Report, site: str, other: str) -> str:
    if site == report["site"] and (peer := report["peers"].get(other)):
        trip = peer["round_trip_s"]
        return str(peer["state"]) if trip is None else f"up, round trip {human_duration(trip)}"
    ends = [report["topology"][name] for name in (site, other)]
    if not any(end["reachable"] for end in ends):
        return "unknown"
    links = (link for agent in ends[0]["agents"].values() for link in agent["links"])
    return "up" if any(link.partition("/")[0] == other for link in links) else "down"


def _lag(flow: Report | None) -> tuple[str, str]:
    return (human_duration(flow["lag_s"]), human_size(flow["pending_bytes"])) if flow else ("-", "-")
