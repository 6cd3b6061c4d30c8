"""Turns a model's tokens, one at a time, into text, reasoning and tool calls."""

import codecs
import threading
from enum import Enum, auto
from typing import Literal

import numpy as np
import regex
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerFast

from gateway.broker.messages import Chat, Token
from gateway.runners.chat.grammar import Constraint, Grammars
from gateway.runners.chat.scanner import Scanner
from gateway.runners.chat.template import END_THINK, THINK, ChatTemplate
from gateway.runners.chat.tools import CALL_START, callable_tools
from gateway.runners.chat.vocabulary import Vocabulary

# A small model may otherwise repeat a call until its context is full.
_MAX_CALLS = 16
# A small model copies these from its prompt. They are nothing to show or to speak.
_STRAY_TAG = r"</tools?(?:[_-]\w{1,12})?>|<tools?[_-](?:response|result|output)s?>"
_NOT_A_CALL = regex.compile(f"{THINK}|{END_THINK}|{_STRAY_TAG}")
_MAX_SEPARATOR_CHARACTERS = 4


class _Phase(Enum):
    """Which part of a reply the model is writing."""

    THOUGHT = auto()
    PROSE = auto()
    """Free text, in which a thought or a call may begin."""
    CHOICE = auto()
    """Under the grammar, and not yet known to be an answer or a call."""
    JSON = auto()
    CALL = auto()
    AFTER_CALL = auto()
    """Free, so that a model which goes on with anything but a call ends its reply and is not forced into one."""


class ReplyParser:
    """Parses one reply's tokens into text, reasoning and tool calls. The same tokens always give the same events."""

    def __init__(
        self, task: Chat, vocabulary: Vocabulary, template: ChatTemplate, constraint: Constraint | None
    ) -> None:
        self.finished: Literal["stop", "tool_calls"] | None = None
        self._vocabulary = vocabulary
        self._constraint = constraint
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._tag_scanner, self._stop_scanner = Scanner(), Scanner()
        self._stops = [stop for stop in task.sampling.stop if stop]
        self._calls = template.call_format.reader(task.tools)
        self._most_calls = _MAX_CALLS if task.parallel_tool_calls and task.only_tool is None else 1
        self._separator = ""

        self._format, self._tools = template.call_format, callable_tools(task)
        # A model that has seen calls may write one even when it is offered no tools.
        self._knows_calls = bool(task.tools) or any(message.tool_calls for message in task.messages)
        tags = [THINK, END_THINK] * (vocabulary.think_id is not None) + [_STRAY_TAG, CALL_START] * self._knows_calls
        self._tags = regex.compile("|".join(tags) or "(*FAIL)")

        forced = task.tool_choice == "required" or task.json_schema is not None
        self._answer_phase = _Phase.CHOICE if forced else _Phase.PROSE
        self._phase = _Phase.THOUGHT if template.opens_thought[task.think] else self._answer_phase
        self._thought_opener = vocabulary.think_id if task.think and self._phase is _Phase.CHOICE else None
        """The token that may come before the grammar's first."""
        self._at_start = True
        self._after_tag = self._phase is _Phase.THOUGHT

    def allowed(self) -> NDArray[np.bool_] | None:
        """Which tokens may come next, or None for any. Raises `TaskError` if the schema proves too complex."""
        if constraint := self._active_constraint():
            mask = constraint.allowed()
            if self._thought_opener is not None:
                mask[self._thought_opener] = True
            return mask
        if self._phase is _Phase.THOUGHT and self._answer_phase is _Phase.CHOICE:
            # The reply must not end in its thought, without the answer that it owes.
            return self._all_but(*self._vocabulary.eos_ids)
        if self._knows_calls and not self._tools and self._vocabulary.call_id is not None:
            return self._all_but(self._vocabulary.call_id)
        return None

    def push(self, token_id: int, last: bool) -> Token:
        """Takes the next token. With `last`, nothing is held back."""
        token = Token(token_id)
        ended = token_id in self._vocabulary.eos_ids
        complete = False
        if token_id == self._thought_opener:
            self._enter(_Phase.THOUGHT)
            piece = b""
        elif constraint := self._active_constraint():
            constraint.advance(token_id)
            complete = constraint.complete
            piece = self._vocabulary.piece(token_id)
        else:
            piece = self._vocabulary.prose(token_id)
        self._thought_opener = None

        text = self._utf8.decode(piece, last or ended)
        if text and self._at_start:
            # It parts the reply from a prompt that ends in "Assistant:", or is SentencePiece's mark of a new word.
            text, self._at_start = text.removeprefix(" "), False
        # A reply that is cut short loses what may have been the start of a call.
        while (rest := self._read(text, token, ended or (last and not self._knows_calls))) is not None:
            text = rest

        if complete and self._phase is _Phase.CALL and self._calls.count < self._most_calls:
            self._phase, self._separator = _Phase.AFTER_CALL, ""
        elif complete or self._is_done_calling():
            ended = True

        # What comes before a call is not the beginning of a stop string, since no more text follows.
        final = last or ended or self._phase is _Phase.CALL
        token.text, stop, _ = self._stop_scanner.feed(token.text, self._stops, final)
        if stop:
            self.finished, token.calls = "stop", []
        elif ended:
            self.finished = "tool_calls" if self._calls.count else "stop"
        return token

    def _is_done_calling(self) -> bool:
        """Whether the reply should end here: it has gone on to prose after a call, or begun a call with no tools."""
        if self._phase is _Phase.AFTER_CALL:
            return bool(self._separator.strip(" \n;,")) or len(self._separator) > _MAX_SEPARATOR_CHARACTERS
        return self._phase is _Phase.CALL and not self._tools

    def _all_but(self, *token_ids: int) -> NDArray[np.bool_]:
        """A mask that allows every token but these."""
        mask = np.ones(self._vocabulary.size, np.bool_)
        mask[list(token_ids)] = False
        return mask

    def _active_constraint(self) -> Constraint | None:
        return self._constraint if self._phase in (_Phase.CHOICE, _Phase.JSON, _Phase.CALL) else None

    def _read(self, text: str, token: Token, last: bool) -> str | None:
        """Adds the text to the token. If the phase changes on the way, returns what is left for the next phase."""
        if self._after_tag:
            text = text.lstrip("\n")
            self._after_tag = not text
        match self._phase:
            case _Phase.THOUGHT:
                return self._read_thought(text, token, last)
            case _Phase.PROSE:
                return self._read_prose(text, token, last)
            case _Phase.CHOICE:
                return self._read_choice(text)
            case _Phase.JSON:
                token.text += text
            case _Phase.CALL:
                token.calls += self._calls.feed(text)
            case _Phase.AFTER_CALL:
                return self._read_after_call(text, last)
        return None

    def _read_thought(self, text: str, token: Token, last: bool) -> str | None:
        """Reads reasoning. At its closing tag, returns the text that follows."""
        thought, tag, rest = self._tag_scanner.feed(text, [END_THINK], last)
        token.reasoning += thought
        if not tag:
            return None
        self._enter(self._answer_phase)
        return rest if self._phase is _Phase.PROSE else self._begin_grammar("", rest)

    def _read_prose(self, text: str, token: Token, last: bool) -> str | None:
        """Reads ordinary text. At a tag that begins a thought or a call, returns the text for that phase."""
        words, tag, rest = self._tag_scanner.search(text, self._tags, last)
        token.text += words
        if not tag:
            return None
        if _NOT_A_CALL.fullmatch(tag):
            self._enter(_Phase.THOUGHT if tag == THINK else _Phase.PROSE)
            return rest
        return self._begin_call(tag, rest)

    def _read_after_call(self, text: str, last: bool) -> str | None:
        """Reads what follows a call. If another call begins, returns its text."""
        assert self._constraint is not None
        separator, tag, rest = self._tag_scanner.search(text, self._tags, last)
        self._separator += separator + (tag if _NOT_A_CALL.fullmatch(tag) else "")
        if not tag or self._is_done_calling():
            return None
        self._constraint.begin_again()
        return self._begin_call(tag, rest)

    def _read_choice(self, text: str) -> str | None:
        """Decides from the first text whether the reply is a call or a JSON answer, and then returns that text."""
        assert self._constraint is not None
        start_markers = self._format.start_markers(self._tools) if self._tools else []
        before, sign, rest = self._tag_scanner.feed(text, start_markers, last=False)
        if before.strip():
            self._phase = _Phase.JSON
            return before.lstrip() + sign + rest + self._tag_scanner.feed("", [], last=True).before
        if sign:
            self._phase = _Phase.CALL
            self._constraint.rule_out_answer()
            return sign + rest
        return None

    def _enter(self, phase: _Phase) -> None:
        self._phase, self._after_tag = phase, True

    def _begin_call(self, start: str, rest: str) -> str | None:
        """Enters a call whose opening the model wrote freely, and returns the call's text so far."""
        self._phase = _Phase.CALL
        if not self._tools:
            return None
        return self._begin_grammar(self._format.canonical_start(start, self._tools), rest)

    def _begin_grammar(self, opening: str, rest: str) -> str:
        """Moves the grammar past `opening`, and returns the text that it took.

        The token that ends a tag was drawn freely, so what else it holds is dropped unless it fits the grammar.
        """
        assert self._constraint is not None
        self._utf8.reset()
        self._constraint.advance_text(opening)
        return opening + rest if self._constraint.advance_text(rest) else opening


class ReplyParsers:
    """Makes a `ReplyParser` for each of one model's replies, and holds what they share."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._template = ChatTemplate(tokenizer)
        self._grammars: Grammars | None = None
        self._building = threading.Lock()

    def start(self, task: Chat) -> ReplyParser:
        """Compiles the task's grammar, if it has one. Raises `TaskError` for a schema that cannot be enforced."""
        constraint = None
        if callable_tools(task) or task.json_schema is not None:
            with self._building:
                self._grammars = self._grammars or Grammars(self._vocabulary, self._template.call_format)
            constraint = self._grammars.constrain(task)
        return ReplyParser(task, self._vocabulary, self._template, constraint)

    def token_bytes(self, token_id: int) -> bytes:
        return self._vocabulary.prose(token_id)
