"""The `adapt` command, which runs without the `train` extra."""
