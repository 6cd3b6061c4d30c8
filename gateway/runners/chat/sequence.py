"""One reply in the making: its pages in the KV pool, and what becomes of each token chosen for it."""

import numpy as np
from torch import Tensor

from gateway.broker.messages import Chat, Done, Event, Failed, Logprob, Token
from gateway.engine.batcher import Sequence
from gateway.engine.features import Features
from gateway.engine.sampler import SampledToken, SamplingState
from gateway.runners.base import TaskError
from gateway.runners.chat.multimodal import MediaLayout
from gateway.runners.chat.prompt_builder import Prompt
from gateway.runners.chat.reply import ReplyParsers


class ChatSequence(Sequence):
    """One chat job: its tokens and pages, its sampling state, and the parser of its reply."""

    def __init__(self, task: Chat, tenant: str, prompt: Prompt, parsers: ReplyParsers, context_tokens: int) -> None:
        super().__init__(prompt.tokens, tenant)
        self.files = prompt.files
        self.input_tokens = len(prompt.tokens)
        self.sampling = SamplingState(task.sampling)
        self.ending: Done | Failed | None = None
        self._parsers = parsers
        self._reply = parsers.start(task)
        self._max_tokens = min(task.sampling.max_tokens or context_tokens, context_tokens - self.input_tokens)
        for token_id in task.resume:
            self._append(token_id)

    def features(self) -> list[tuple[list[int], Tensor | None]]:
        return [(file.indexes, file.features.value) for file in self.files]

    def unencoded(self) -> Features[MediaLayout] | None:
        """The first file that the encoder has yet to finish."""
        return next((file.features for file in self.files if file.features.value is None), None)

    def allowed(self) -> np.ndarray | None:
        """Which tokens may come next, or None for any. A grammar that gives out ends this job and no other."""
        try:
            return self._reply.allowed()
        except TaskError as error:
            self._fail(error)
            return None

    def accept(self, choice: SampledToken) -> list[Event]:
        """Appends a sampled token to the reply, and returns its events."""
        if self.ending:
            return []
        try:
            token = self._append(choice.token)
        except TaskError as error:
            self._fail(error)
            return []
        token_bytes = self._parsers.token_bytes
        # The token that ends a reply spells nothing, and is not part of it.
        if choice.logprob is not None and (spelling := token_bytes(choice.token)):
            token.logprob = Logprob(
                spelling, choice.logprob, [(token_bytes(each), value) for each, value in choice.top]
            )
        return [token]

    def _append(self, token_id: int) -> Token:
        """Adds a token to the sequence and parses it. Sets `ending` if the reply is over."""
        self.tokens.append(token_id)
        self.sampling.record(token_id)
        made = len(self.tokens) - self.input_tokens
        last = made >= self._max_tokens
        token = self._reply.push(token_id, last)
        if last or self._reply.finished:
            cached = min(self.cached_tokens, self.input_tokens)
            self.ending = Done(self._reply.finished or "length", self.input_tokens, cached, made)
        return token

    def _fail(self, error: TaskError) -> None:
        self.ending = Failed(error.message, error.code, "request", error.param)
