"""A conversation as a model's inputs. Its processor reads the media, and never sees a user's text."""

from typing import Any, Literal

import numpy as np
import torch
from msgspec.structs import replace

from gateway.broker.messages import Chat, Media
from gateway.media.audio import decode_audio
from gateway.media.images import decode_image
from gateway.runners.base import TaskError
from gateway.runners.chat.prompt_builder import PromptBuilder
from gateway.runners.chat.renderer import PromptRenderer, without_oldest_turn

_MAX_SIDE, _LOW_DETAIL_SIDE = 2048, 512
_PROBE = "Probe"


class GeneralPrompts:
    """Builds the inputs of `generate()` from a conversation. Safe to use from several threads at once."""

    def __init__(self, processor: Any, renderer: PromptRenderer, context_tokens: int, audio_s: float) -> None:
        self._processor = processor
        self._renderer = renderer
        self._context_tokens = context_tokens
        self._audio_s = audio_s
        self._text = PromptBuilder(renderer, None, context_tokens)
        self._listener = getattr(processor, "feature_extractor", None) or getattr(processor, "audio_processor", None)
        readers: dict[Literal["image", "video", "audio"], Any]
        readers = {"image": getattr(processor, "image_processor", None), "audio": self._listener}
        self.placeholders = {kind: text for kind in readers if readers[kind] and (text := self._placeholder(kind))}

    def inputs(self, task: Chat) -> dict[str, Any]:
        """The model's inputs for the task, without its oldest turns if it allows that and they do not fit."""
        files = [part for message in task.messages for part in message.parts if isinstance(part, Media)]
        if not files:
            ids = torch.tensor([self._text.build(task, "").tokens])
            return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if unknown := [file.kind for file in files if file.kind not in self.placeholders]:
            raise TaskError(f"This model does not support {unknown[0]} input.", "unsupported_modality", "messages")
        while True:
            try:
                return self._with_media(task)
            except TaskError as error:
                shorter = task.drop_oldest and error.code == "context_length_exceeded" and without_oldest_turn(task)
                if not shorter:
                    raise
                task = shorter

    def _with_media(self, task: Chat) -> dict[str, Any]:
        """The inputs for a conversation with files.

        The processor is given the files between end tokens, which the text then replaces.
        """
        words = [replace(each, parts=[part for part in each.parts if isinstance(part, str)]) for each in task.messages]
        self._text.build(replace(task, messages=words, drop_oldest=False), "")
        pieces = self._renderer.render(task)
        if not (files := [piece for piece in pieces if isinstance(piece, Media)]):
            return self.inputs(task)
        made = self._process(files)
        ids = made["input_ids"][0].tolist()
        gaps = [index for index, token in enumerate(ids) if token == self._processor.tokenizer.eos_token_id]
        tokens: list[int] = []
        sources: list[int] = []
        for piece in pieces:
            if isinstance(piece, Media):
                indexes = range(gaps.pop(0) + 1, gaps[0])
                tokens, sources = tokens + ids[indexes.start : indexes.stop], [*sources, *indexes]
            else:
                tokens, sources = tokens + piece, sources + [gaps[0]] * len(piece)
        if len(tokens) >= self._context_tokens:
            raise self._text.too_long(f"{len(tokens)} tokens")
        for name, value in made.items():
            is_for_each_token = isinstance(value, torch.Tensor) and value.shape[:2] == (1, len(ids))
            if is_for_each_token and not value.is_floating_point():
                made[name] = value[:, sources]
        return made | {"input_ids": torch.tensor([tokens])}

    def _process(self, files: list[Media]) -> dict[str, Any]:
        """Decodes the files and runs the model's processor on them, with an end token between each two."""
        gap = self._processor.tokenizer.eos_token
        media: dict[str, Any] = {}
        if images := [each for each in files if each.kind == "image"]:
            sides = [_LOW_DETAIL_SIDE if each.detail == "low" else _MAX_SIDE for each in images]
            media["images"] = [
                [decode_image(each.data, max_side=side) for each, side in zip(images, sides, strict=True)]
            ]
        if sounds := [each.data for each in files if each.kind == "audio"]:
            media["sampling_rate"] = rate = self._listener.sampling_rate  # type: ignore[union-attr]
            media["audio"] = [
                np.concatenate([*decode_audio(each, max_seconds=self._audio_s, rate=rate)]) for each in sounds
            ]
        text = gap + "".join(self.placeholders[file.kind] + gap for file in files)
        try:
            return dict(self._processor(text=[text], **media, return_tensors="pt"))
        except ValueError as error:
            raise TaskError(
                f"The model's processor refused these files: {error}", "invalid_value", "messages"
            ) from None

    def _placeholder(self, kind: str) -> str:
        """What the chat template writes for a file, found by rendering a message with and without one."""

        def rendered(*parts: dict[str, str]) -> str:
            message = {"role": "user", "content": [*parts, {"type": "text", "text": _PROBE}]}
            return self._renderer.template.probe([message])

        before, _, after = rendered().partition(_PROBE)
        whole = rendered({"type": kind})
        if self._renderer.template.takes_parts and whole.startswith(before) and whole.endswith(_PROBE + after):
            text = whole[len(before) : -len(_PROBE + after)]
            # The renderer keeps the white space around a placeholder that it knows.
            if text.strip():
                return text.strip() if self._renderer.template.placeholder else text
        return str(getattr(self._processor, f"{kind}_token", None) or "")
