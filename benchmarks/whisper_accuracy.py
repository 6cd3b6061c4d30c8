"""Word error rate and time of our Whisper beside stock transformers in float32, on clean and noisy speech.

    python -m benchmarks.whisper_accuracy [--model openai/whisper-base] [--options '{"precision": "int8"}']

Lists the clips where one side makes more errors. Exits with 1 if ours is more than one point worse in either condition.
"""

import argparse
import json
import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterator

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # As in a worker. It is read when torch is imported.

import numpy as np
from transformers import WhisperForConditionalGeneration, WhisperProcessor, logging

from gateway.engine.hub import locate
from gateway.models import whisper
from gateway.runners.base import ModelSpec
from tests.media.samples import RATE, hiss, silence, speech
from tests.models.whisper_runs import run, stock_tokens, text_of, words_of

SHORT = [
    "Yes.",
    "No thanks.",
    "Hello there.",
    "Wait, stop.",
    "Go on.",
    "What time is it?",
    "Can you say that again?",
    "Turn off the kitchen lights.",
    "I would like to cancel my order.",
    "Is it going to rain this evening?",
    "Please call my sister after lunch.",
    "Where did I leave the car keys?",
    "That is not what I asked for.",
    "Tell me a story about a dragon.",
    "The parcel never reached our office.",
    "How far is the nearest railway station?",
    "Add butter and onions to the shopping list.",
    "My password stopped working last night.",
    "Could we move the meeting to Thursday?",
    "Which of these plants grows best in the shade?",
]
LONG = [
    "The ferry left before dawn, and by the time we woke the island was a thin line behind us.",
    "If the printer jams again, open the lower tray, pull the paper out gently, and press the green button.",
    "She had planned to study medicine, but a summer spent repairing boats with her uncle changed her mind.",
    "Our landlord promised to fix the heating in October, and we are still wearing coats at the dinner table.",
    "Bees find their way home by the angle of the sun, even when most of the sky is covered with clouds.",
    "Stir the flour into the melted butter, add the milk a little at a time, and keep the heat low until it thickens.",
    "The committee read every letter it received, argued for most of the afternoon, and then put off its decision.",
    "Nobody in the village could remember who had built the bridge, or why it stood so far from the river.",
]
PASSAGES = [" ".join(LONG[:2]), " ".join(LONG[2:5]), " ".join(LONG[4:])]
SIGNAL_TO_NOISE_DB = 5
MAX_LOSS_POINTS = 1.0


def clips() -> Iterator[tuple[str, str, str, np.ndarray]]:
    """Condition, length, text and samples, with as much around the speech as a voice detector leaves."""
    for length, texts in (("short", SHORT), ("long", LONG + PASSAGES)):
        for seed, text in enumerate(texts):
            for slope, voice in enumerate(("ljspeech", "john")):
                spoken = speech(text, voice)
                samples = np.concatenate([silence(0.3), spoken, silence(0.3)])
                noise_db = 20 * np.log10(spoken.std()) - SIGNAL_TO_NOISE_DB
                noise = hiss(len(samples) / RATE, noise_db, slope=slope, seed=seed)
                yield "clean", length, text, samples
                yield "noisy", length, text, samples + noise


def word_errors(said: str, written: str) -> int:
    """The fewest insertions, deletions and substitutions between the two."""
    words = words_of(written)
    costs = list(range(len(words) + 1))
    for expected in words_of(said):
        above, costs = costs, [costs[0] + 1]
        for index, word in enumerate(words):
            costs.append(min(above[index] + (word != expected), above[index + 1] + 1, costs[-1] + 1))
    return costs[-1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--options", type=json.loads, default={}, help="the model's settings, as JSON")
    arguments = parser.parse_args()
    logging.set_verbosity_error()
    ours = whisper.load(ModelSpec("whisper", arguments.model, options=arguments.options))
    stock = WhisperForConditionalGeneration.from_pretrained(locate(arguments.model), dtype="float32")
    processor = WhisperProcessor.from_pretrained(locate(arguments.model))
    sides = {
        "stock": lambda samples: processor.decode(
            stock_tokens(stock, processor.feature_extractor, samples), skip_special_tokens=True
        ),
        "ours": lambda samples: text_of(run(ours, samples)),
    }
    totals: dict[tuple[str, str], Counter] = defaultdict(Counter)
    for condition, length, text, samples in clips():
        counts = Counter(clips=1, words=len(words_of(text)))
        written = {}
        for side, transcribe in sides.items():
            started = time.perf_counter()
            written[side] = transcribe(samples)
            counts.update({f"{side} s": time.perf_counter() - started, side: word_errors(text, written[side])})
        if counts["ours"] != counts["stock"]:
            print(f"{condition}: {text}", *(f"  {side:5}{words}" for side, words in written.items()), sep="\n")
        totals[condition, length].update(counts)
        totals[condition, "together"].update(counts)

    print(f"{'':15} {'words':>6} {'stock WER':>10} {'our WER':>8} {'stock s/clip':>13} {'our s/clip':>11} {'ratio':>6}")
    for (condition, length), total in sorted(totals.items()):
        words, count = total["words"], total["clips"]
        print(
            f"{condition} {length:9} {words:6} {total['stock'] / words:10.1%} {total['ours'] / words:8.1%} "
            f"{total['stock s'] / count:13.2f} {total['ours s'] / count:11.2f} "
            f"{total['stock s'] / total['ours s']:6.1f}"
        )
    overall = [total for (_, length), total in totals.items() if length == "together"]
    return int(any(100 * (total["ours"] - total["stock"]) / total["words"] > MAX_LOSS_POINTS for total in overall))


if __name__ == "__main__":
    raise SystemExit(main())
