"""Embeds each clip in one view, for a trial fit at under a third of the starter's cost."""

from itertools import cycle

VIEW_ROTATION = (
    *("clean", "narrowband", "wideband", "clean"),
    *("mobile", "clean", "narrowband", "suppressed"),
)


def embed_rotating_views(embedder, clips):
    """Assign `VIEW_ROTATION` round-robin. Clips without a speech block are omitted."""
    examples = []
    for view in dict.fromkeys(VIEW_ROTATION):
        selected = [clip for clip, assigned in zip(clips, cycle(VIEW_ROTATION)) if assigned == view]
        examples += [
            example for example in embedder.embed_clips(selected, view) if example.block_count
        ]
    return examples
