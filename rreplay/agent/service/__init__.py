"""The processes of an agent, and which shards each one serves."""
