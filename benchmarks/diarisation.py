"""The diarisation error rate of meetings made of Debian's human recordings, through the API.

python -m benchmarks.diarisation [MODEL]
"""

import argparse

import numpy as np

from tests.media.meetings import diarisation_errors, meeting
from tests.media.samples import recording
from tests.servers import serve

MEETINGS = ["en fr", "it ru", "en it ru", "fr ru es", "en fr it ru", "es fr it ru"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="whisper-base")
    parser.add_argument("--seconds", type=float, default=60)
    arguments = parser.parse_args()
    totals = np.zeros(4)
    with serve("--model", arguments.model) as server:
        create = server.client.with_options(timeout=600).audio.transcriptions.create
        for seed, voices in enumerate(MEETINGS, 100):
            samples, turns = meeting(voices.split(), arguments.seconds, seed)
            segments = create(model=arguments.model, file=recording(samples), response_format="diarized_json").segments
            errors = diarisation_errors([(each.speaker, each.start, each.end) for each in segments], turns)
            totals += errors
            print(f"{voices:12} {len({each.speaker for each in segments})} labels  {_rates(errors)}", flush=True)
    print(f"{'all':22} {_rates(totals)}")


def _rates(errors: np.ndarray) -> str:
    missed, invented, confused = errors[:3] / errors[3]
    return f"{missed + invented + confused:.1%}: {missed:.1%} missed, {invented:.1%} invented, {confused:.1%} confused"


if __name__ == "__main__":
    main()
