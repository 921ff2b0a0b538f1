"""Training of the source head, whose signatures identify generators."""
