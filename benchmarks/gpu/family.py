"""One family's process: `python -m benchmarks.gpu.family MODEL SIZE DEVICE FILE`."""

import sys
from pathlib import Path

from benchmarks.gpu import calls, cascade, omni, speech, vision
from benchmarks.gpu.__main__ import ON_REQUEST
from benchmarks.gpu.trial import Trial

FAMILIES = {
    "vibevoice": speech.vibevoice,
    "moss-voicegen": speech.moss,
    "qwen3-omni": omni.qwen3_omni,
    "minicpm-v": vision.minicpm_v,
    "smolvlm": vision.smolvlm,
    "personaplex": calls.personaplex,
    "kokoro": cascade.kokoro,
    "parakeet": cascade.transcriber,
    "whisper-turbo": cascade.transcriber,
    "assistant": cascade.voice_to_voice,
}

if __name__ == "__main__":
    model, size, device, file = sys.argv[1:]
    FAMILIES[model](Trial(model, None if model in ON_REQUEST else size, device, Path(file)))
