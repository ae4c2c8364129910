"""An agent's settings, from a TOML file and the environment. docs/configuration.md describes each."""

from rreplay.config.load import load_config
from rreplay.config.model import Address, Config, Filter, Peer, Redis, RedisTls, Route, Tls

__all__ = ["Address", "Config", "Filter", "Peer", "Redis", "RedisTls", "Route", "Tls", "load_config"]
