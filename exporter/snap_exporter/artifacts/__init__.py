"""The files of a model directory: head, graph and model card."""
