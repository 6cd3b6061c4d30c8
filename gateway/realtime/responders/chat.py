"""Answers each turn with a chat model or a cascade, and begins the work before the turn is over."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from msgspec import structs

from gateway.broker.messages import Audio, Done, Token
from gateway.realtime.context import CallContext
from gateway.realtime.core.commands import Finish, Respond, Resume, Say, Write
from gateway.realtime.core.items import Item, MessageItem, SpokenText, Turn, Utterance
from gateway.realtime.core.ports import Responder
from gateway.realtime.core.response import Response
from gateway.realtime.core.session import Session
from gateway.realtime.responders.prompts import Prompt, PromptMessage, Remainder, entries_of
from gateway.realtime.responders.reply import Reply


class ChatResponder(Responder):
    """Answers with a chat model or a cascade, and starts early where it can."""

    def __init__(self, context: CallContext, session: Session) -> None:
        self._context = context
        self._streaming: dict[str, tuple[Reply, asyncio.Task[None]]] = {}
        self._prefill: Reply | None = None
        self._speculative: Reply | None = None
        self._latest: tuple[Reply, SpokenText] | None = None

    def prefill(self, session: Session, items: Sequence[Item]) -> None:
        """Makes one token of a reply, which leaves all before the new turn in the model's cache."""
        if self._prefill:
            self._prefill.discard()
        if session.speculates:
            settings = structs.replace(session.settings, max_output_tokens=1)
            entries = [*entries_of(items), PromptMessage("user", ["..."])]
            self._prefill = Reply(self._context, Prompt(replace(session, settings=settings, voices=None), entries))

    def speculate(self, session: Session, items: Sequence[Item] | None) -> None:
        prompt = self._prompt(session, items, None) if items and session.speculates else None
        if self._speculative and self._speculative.prompt != prompt:
            self._speculative.discard()
            self._speculative = None
        if prompt and not self._speculative:
            self._speculative = Reply(self._context, prompt, self._prefill)

    def respond(self, response: Response, request: Respond | None, items: list[Item], turn: Turn | None) -> None:
        prompt = self._prompt(response.session, items, request)
        if self._speculative and self._speculative.prompt == prompt:
            reply, self._speculative = self._speculative, None
        else:
            reply = Reply(self._context, prompt, None if request else self._prefill)
        if response.conversation:
            self._latest = reply, response.text
        if prompt.read_aloud:
            # The message marks its text as read, even if the response is cancelled before any audio.
            self._context.submit(Write(response.id, opens_message=True))
        self._streaming[response.id] = reply, self._context.start(self._stream(response.id, reply, turn))

    def cancel(self, response: Response) -> None:
        if streaming := self._streaming.pop(response.id, None):
            streaming[0].discard()
            streaming[1].cancel()

    def close(self) -> None:
        for reply in filter(None, (self._prefill, self._speculative)):
            reply.discard()
        self._prefill = self._speculative = self._latest = None

    def _prompt(self, session: Session, items: Sequence[Item], request: Respond | None) -> Prompt:
        """All that the reply to a request depends on: the text to say, or the conversation to answer."""
        if isinstance(request, Resume):
            return Prompt(session, [], automatic=True, remainder=self._remainder(session, items))
        if not isinstance(request, Say):
            remainder = None if request else self._remainder(session, items)
            return Prompt(session, entries_of(items), automatic=request is None, remainder=remainder)
        if session.can_read:
            if session.kind == "chat" and not request.session:
                # These instructions are the chat model's, and a voice would take them as its style.
                session = replace(session, settings=structs.replace(session.settings, instructions=None))
            return Prompt(session, [PromptMessage("user", [request.text])], read_aloud=True)
        # The chat model has the only voice, so it is asked.
        order = "Speak the user's message aloud, word for word. Add nothing."
        settings = structs.replace(session.settings, instructions=order, tools=[], tool_choice="none", only_tool=None)
        return Prompt(replace(session, settings=settings), [PromptMessage("user", [request.text])])

    def _remainder(self, session: Session, items: Sequence[Item]) -> Remainder | None:
        """What is left of the latest reply, if the caller cut it off and has added nothing but sounds since."""
        if not self._latest or self._latest[1].interrupted_s is None:
            return None
        (reply, text), interruptions = self._latest, []
        for item in reversed(items):
            part = item.parts[0] if isinstance(item, MessageItem) and item.parts and not item.idle else None
            if not isinstance(part, Utterance) or part.started_at < reply.started_at:
                break
            interruptions.append(part)
        if not interruptions:
            return None
        if not reply.source:  # It was still waiting for the words of an earlier interruption.
            rest = reply.prompt.remainder
            return rest and replace(rest, interruptions=[*rest.interruptions, *interruptions])
        said = text.written[: text.cut_sentence_start()]
        if isinstance(reply.source, str):
            return Remainder(interruptions, "", reply.source[len(said) :].strip())
        if text.is_complete and session.can_read:
            return Remainder(interruptions, "", text.written[len(said) :].strip())
        return Remainder(interruptions, reply.said + said, reply.source)

    async def _stream(self, response_id: str, reply: Reply, turn: Turn | None) -> None:
        """Passes a reply's events to the call as commands, no faster than its client takes them."""
        submit = self._context.submit
        try:
            async for event in reply.events():
                await self._context.drain()
                if isinstance(event, Token):
                    submit(Write(response_id, event.text or event.refusal, calls=event.calls))
                elif isinstance(event, Audio):
                    timings_ms, turn = (reply.report_timings(turn), None) if event.pcm and turn else (None, turn)
                    submit(Write(response_id, pcm=event.pcm, timings_ms=timings_ms))
                elif isinstance(event, Done):
                    submit(Finish(response_id, event))
                else:
                    submit(Write(response_id, word_ends=event.words))
        except Exception as error:
            submit(Finish(response_id, self._context.explain(error)))
        self._streaming.pop(response_id, None)
        reply.discard()


class ReadingResponder(ChatResponder):
    """Answers with only a speech model: it reads aloud what it is given, or else what was added since it last spoke."""

    def prefill(self, session: Session, items: Sequence[Item]) -> None: ...

    def _prompt(self, session: Session, items: Sequence[Item], request: Respond | None) -> Prompt:
        if isinstance(request, Say | Resume):
            return super()._prompt(session, items, request)
        remainder = None if request else self._remainder(session, items)
        if request is None or request.items is None:
            messages = [item for item in items if isinstance(item, MessageItem)]
            unread = takewhile(lambda item: item.role != "assistant", reversed(messages))
            items = [item for item in unread if item.role == "user" and not item.idle][::-1]
        return Prompt(session, entries_of(items), True, request is None, remainder)
