import signal

from rreplay.cli.options import DEFAULT_CONFIG, ConfigOption


def run(config: ConfigOption = DEFAULT_CONFIG) -> None:
    """Run the agent in the foreground. SIGHUP reloads the config, and SIGTERM stops it."""
    # Until the agent handles it, a reload would end the process. The config is about to be read anyway.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)

    import uvloop

    from rreplay.agent.service.supervisor import run_agent

    uvloop.run(run_agent(config))
