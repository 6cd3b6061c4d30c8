"""One reply: its text as any chat job, its positions on three axes, and its speech if it has a voice."""

from typing import cast

from gateway.broker.messages import Chat
from gateway.models.qwen3_omni.positions import Positions
from gateway.models.qwen3_omni.processor import OmniLayout
from gateway.models.qwen3_omni.speech import Speech
from gateway.runners.chat.prompt_builder import Placeholder, Prompt
from gateway.runners.chat.reply import ReplyParsers
from gateway.runners.chat.sequence import ChatSequence


class OmniSequence(ChatSequence):
    """A chat job that may also be spoken.

    A spoken reply's `ending` is that of its text. The job goes on until its speech has ended too.
    """

    def __init__(self, task: Chat, tenant: str, prompt: Prompt, parsers: ReplyParsers, context_tokens: int) -> None:
        super().__init__(task, tenant, prompt, parsers, context_tokens)
        self.positions = Positions((file.indexes[0], layout_of(file).offsets) for file in self.files)
        self.speech: Speech | None = None

    @property
    def is_only_speaking(self) -> bool:
        """Whether its text has ended and only its speech goes on."""
        return bool(self.ending and self.speech and self.speech.script.is_complete)


def layout_of(file: Placeholder) -> OmniLayout:
    return cast(OmniLayout, file.features.layout)
