"""The `snap-agent` command."""

from snap_agent.app.cli.main import main

__all__ = ["main"]
