"""snap-model trace: compares clips pairwise by source embedding. Needs no train extra."""

import json
import logging
import sys
from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from snap_agent.app.api.clip_scoring import ClipResult, score_clip_file
from snap_agent.app.api.detector import Detector
from snap_agent.app.api.references import require_tracing
from snap_agent.audio.discovery import iter_audio_files
from snap_agent.errors import ConfigError, InputError
from snap_agent.formatting.text import escape_control_characters, format_error_rates
from snap_agent.model.contract import Tracing
from snap_exporter.parallel import map_clips

log = logging.getLogger(__name__)

EXCLUSION_REASONS = {
    "not_detected": "Not traced, as they do not sound synthetic",
    "incomplete": "Not traced, as they were not scored in full",
    "too_little_speech": "Not traced, as they have too little speech",
}


def trace_clips(detector: Detector, names: Sequence[str], as_json: bool) -> int:
    """Print the comparison of the files and directories in `names`.

    Returns the exit status: 1 if a clip was unreadable; the others are still compared. Raises
    ConfigError if there are fewer than 2 clips or the model has no source head.
    """
    tracing = require_tracing(detector.model)
    files = (
        map(str, iter_audio_files(Path(name))) if Path(name).is_dir() else [name] for name in names
    )
    names = [name for file_names in files for name in file_names]
    if len(names) < 2:
        raise ConfigError(f"there is {len(names)} clip; a comparison requires at least 2.")

    def score_clip(name: str) -> ClipResult | None:
        try:
            return score_clip_file(detector.model, detector.threshold, name, detector.factory)
        except InputError as error:
            log.error("%s", error)
            return None

    results = zip(names, map_clips(score_clip, names, "scoring"), strict=True)
    clips = [(name, result) for name, result in results if result]
    if as_json or not sys.stdout.isatty():
        for pair in _compare_pairs(clips, tracing):
            print(json.dumps(pair))
        log.info("%s", format_error_rates(tracing.rates))
    else:
        print(*map(escape_control_characters, _format_report(clips, tracing)), sep="\n")
    return int(len(clips) < len(names))


def _compare_pairs(
    clips: Sequence[tuple[str, ClipResult]], tracing: Tracing
) -> Iterator[dict[str, Any]]:
    for (a_name, a), (b_name, b) in combinations(clips, 2):
        similarity, judgement = None, "unsure"
        if a.signature is not None and b.signature is not None:
            similarity = round(float(a.signature @ b.signature), 4)
            # Genuine clips also have similar embeddings, and must not be attributed to a generator.
            if a.verdict == b.verdict == "synthetic":
                judgement = tracing.classify_similarity(similarity)
        yield {
            "a": a_name,
            "b": b_name,
            "similarity": similarity,
            "judgement": judgement,
            "error_rate": tracing.rates.get_error_rate(judgement),
            "a_verdict": a.verdict,
            "b_verdict": b.verdict,
        }


def _format_report(clips: Sequence[tuple[str, ClipResult]], tracing: Tracing) -> Iterator[str]:
    traced = [(name, result) for name, result in clips if result.verdict == "synthetic"]
    signatures = np.array([result.signature for _, result in traced])
    groups = cluster_clips(signatures @ signatures.T, tracing.same_above) if traced else []
    shared = [members for members in groups if len(members) > 1]
    sections = {
        f"Group {number}: likely one generator": [traced[index][0] for index in members]
        for number, members in enumerate(shared, 1)
    }
    sections["In no group"] = [traced[members[0]][0] for members in groups if len(members) == 1]
    for verdict, heading in EXCLUSION_REASONS.items():
        sections[heading] = [name for name, result in clips if result.verdict == verdict]
    for heading, members in sections.items():
        if members:
            yield from [heading, *(f"  {name}" for name in members), ""]
    yield (
        f"Clips in different groups may still share a generator. "
        f"{format_error_rates(tracing.rates)}"
    )


def cluster_clips(similarities: np.ndarray, same_above: float) -> list[list[int]]:
    """Return clusters of indices, largest first, by complete-linkage agglomerative clustering.

    Every pair within a cluster has a similarity above `same_above`.
    """
    linkage, groups = similarities.copy(), {index: [index] for index in range(len(similarities))}
    np.fill_diagonal(linkage, -np.inf)
    while linkage.max() > same_above:
        target_index, source_index = divmod(int(linkage.argmax()), len(linkage))
        linkage[target_index] = linkage[:, target_index] = np.minimum(
            linkage[target_index], linkage[source_index]
        )
        linkage[source_index] = linkage[:, source_index] = -np.inf
        groups[target_index] = sorted(groups[target_index] + groups.pop(source_index))
    return sorted(groups.values(), key=len, reverse=True)
