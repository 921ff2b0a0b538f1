"""Decoding and gating throughput on a directory, on one thread and with prefetch processes."""

import tempfile
import time
from pathlib import Path

from harness import SAMPLE_RATE, create_parser, write_call_directory
from snap_agent.pipeline.items import Ended
from snap_agent.pipeline.segmentation.segmenter import SegmenterFactory
from snap_agent.sources.files.batch import segment_paths
from snap_agent.sources.files.reader import FileReader

if __name__ == "__main__":  # each process imports this file
    parser = create_parser(__doc__)
    parser.add_argument("--calls", type=int, default=300, help="of 60 s each")
    parser.add_argument("--processes", type=int, nargs="+", default=[0, 2])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = write_call_directory(arguments.manifest, arguments.calls, Path(name, "calls"))
        for process_count in arguments.processes:
            started = time.perf_counter()
            items = segment_paths(
                [str(directory)], FileReader(SegmenterFactory(2 * SAMPLE_RATE)), process_count
            )
            decoded_s = (
                sum(item.audio_samples for item in items if isinstance(item, Ended)) / SAMPLE_RATE
            )
            speed_factor = decoded_s / (time.perf_counter() - started)
            print(f"{process_count} processes: {speed_factor:.0f} times real time")
