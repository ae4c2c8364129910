import msgspec
import typer

from rreplay.agent.console.client import AgentDown, ask_one
from rreplay.cli.options import DEFAULT_CONFIG, ConfigOption, JsonOption
from rreplay.cli.output import print_json, print_table, say
from rreplay.config import load_config


def doctor(config: ConfigOption = DEFAULT_CONFIG, json: JsonOption = False) -> None:
    """Check Redis, the disk, the clocks and the peers, and print each fix. Exits with 1 on an error."""
    import asyncio

    from rreplay.agent.console.checks import Finding
    from rreplay.agent.console.doctor import examine

    settings, peers = load_config(config), None
    findings = [
        Finding("config", str(settings.path), "warning", *line.split("; ", 1)) for line in settings.warnings
    ]
    try:
        peers = ask_one(settings, "status")["peers"]
    except AgentDown:
        findings.append(
            Finding("agent", settings.site, "warning", "not running", "start it with `rreplay run`")
        )
    findings += asyncio.run(examine(settings, peers))
    if json:
        print_json({"findings": msgspec.to_builtins(findings)})
    else:
        print_table(
            ("result", "check", "of", "found"), ((f.level, f.check, f.subject, f.detail) for f in findings)
        )
        if fixes := [f"  {f.check} ({f.subject}): {f.fix}" for f in findings if f.fix]:
            for line in ("", "To fix:", *fixes):
                say(line)
    if any(finding.level == "error" for finding in findings):
        raise typer.Exit(1)
