"""The settings of the family, beside those of any chat model."""

from typing import Annotated, Literal

import msgspec
import torch

from gateway.runners.chat.options import ChatOptions

MIN_VIDEO_TOKENS = 64


class Options(ChatOptions):
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    max_video_tokens: Annotated[int, msgspec.Meta(ge=MIN_VIDEO_TOKENS)] | None = None
    feature_cache_mb: Annotated[float, msgspec.Meta(ge=0)] = 1000
    talker_temperature: Annotated[float, msgspec.Meta(ge=0)] = 0.9

    def for_device(self, device: torch.device) -> "Options":
        """A step that reads prompts also makes everyone's next frame, so on a GPU it has to last under 80 ms."""
        if device.type == "cpu":
            return self
        return msgspec.structs.replace(self, max_jobs=self.max_jobs or 64, prefill_tokens=self.prefill_tokens or 1024)
