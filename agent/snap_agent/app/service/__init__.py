"""The agent as a service of systemd, launchd or the Windows Task Scheduler."""
