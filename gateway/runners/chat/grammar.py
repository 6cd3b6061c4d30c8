"""Keeps tool calls and structured output valid, by working out with llguidance which tokens may come next."""

import json
import re

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from gateway.broker.messages import Chat, Tool
from gateway.errors import quoted
from gateway.runners.base import TaskError
from gateway.runners.chat.schemas import Schema, enforceable
from gateway.runners.chat.text_encoder import well_formed
from gateway.runners.chat.tools import CallFormat, callable_tools
from gateway.runners.chat.vocabulary import Vocabulary

_LIMITS = LLParserLimits(verbose_errors=False)
_GRAMMAR_REFERENCE = re.compile(r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\n *\d+ \| .*", re.DOTALL)


class Constraint:
    """Keeps one reply to its grammar, token by token.

    One reply's way through the grammar of a call, that of its JSON answer, or both, in that order.

    They cannot be one grammar: where both begin with a brace, llguidance's lexer would always take the call.
    """

    def __init__(self, matchers: list[LLMatcher], tokenizer: LLTokenizer) -> None:
        self._matchers = matchers
        self._tokenizer = tokenizer

    @property
    def complete(self) -> bool:
        """Whether nothing more can follow."""
        return all(matcher.is_stopped() for matcher in self._matchers)

    def allowed(self) -> NDArray[np.bool_]:
        """A mask of the tokens that may come next."""
        bits = np.bitwise_or.reduce([np.frombuffer(matcher.compute_bitmask(), np.uint8) for matcher in self._matchers])
        self._drop_failed()
        return np.unpackbits(bits, count=self._tokenizer.vocab_size, bitorder="little").view(np.bool_)

    def advance(self, token_id: int) -> None:
        for matcher in self._matchers:
            matcher.consume_token(token_id)
        self._drop_failed()

    def advance_text(self, text: str) -> bool:
        """Moves past all of the text and returns True, or past none of it if it does not fit the grammar."""
        ids = self._tokenizer.greedy_tokenize(text)
        fitting = [
            each for each in self._matchers if each.validate_tokens(ids) == len(ids) and each.consume_tokens(ids)
        ]
        self._matchers = fitting or self._matchers
        return bool(fitting)

    def rule_out_answer(self) -> None:
        """Drops the JSON answer's grammar, once the reply has begun a call."""
        del self._matchers[1:]

    def begin_again(self) -> None:
        """Resets the call's grammar, for another call."""
        self._matchers[0].reset()

    def _drop_failed(self) -> None:
        """Drops the grammars that the reply has left. Raises if none remains."""
        alive = [matcher for matcher in self._matchers if not matcher.is_error()]
        if not alive:
            raise TaskError(f"The reply could not be kept to its schema: {_cause(self._matchers[0])}", "invalid_schema")
        self._matchers = alive


class Grammars:
    """Compiles each task's tools and schema into a `Constraint`.

    One per model, since building it walks the vocabulary.
    """

    def __init__(self, vocabulary: Vocabulary, call_format: CallFormat) -> None:
        self._format = call_format
        self._tokenizer = LLTokenizer(TokenizerWrapper(_Tokens(vocabulary)), eos_token=sorted(vocabulary.eos_ids))

    def constrain(self, task: Chat) -> Constraint:
        """Compiles the task's tools and JSON schema. Raises a `TaskError` that names the one at fault."""
        matchers = []
        if tools := callable_tools(task):
            try:
                matchers.append(self._compile(self._call(tools), "The tools together", "tools"))
            except TaskError:
                for tool in tools:
                    self._compile(
                        _json(_arguments(tool), tool.strict), f"The parameters of tool {quoted(tool.name)}", "tools"
                    )
                raise
        if task.json_schema is not None and task.tool_choice != "required":
            matchers.append(
                self._compile(_json(task.json_schema, task.strict_schema), "The JSON schema", "response_format")
            )
        return Constraint(matchers, self._tokenizer)

    def _call(self, tools: list[Tool]) -> str:
        """The Lark rule for a call to any of the tools."""
        for tool in (tool for tool in tools if tool.strict):
            self._compile(_json(_arguments(tool), True), f"The parameters of tool {quoted(tool.name)}", "tools")
        return self._format.rule({tool.name: _arguments(tool) for tool in tools}, _json)

    def _compile(self, rule: str, subject: str, param: str) -> LLMatcher:
        """Compiles a Lark rule. If that fails, raises a `TaskError` that blames `subject`."""
        lark = well_formed(f"start: /[ \\n]{{1,2}}/? {rule}")
        matcher = LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=_LIMITS)
        if matcher.is_error():
            raise TaskError(f"{subject} cannot be used: {_cause(matcher)}", "invalid_schema", param)
        return matcher


class _Tokens:
    """The vocabulary as llguidance takes it, so that the grammar and the reply agree on every token's bytes.

    Its own reader makes <tool_call> a special token where a model has one, and each grammar would need two forms.
    """

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        pieces = [vocabulary.piece(token_id) for token_id in range(vocabulary.size)]
        self.eos_token_id = min(vocabulary.eos_ids)
        self.special_token_ids = [token_id for token_id, piece in enumerate(pieces) if not piece]
        self.tokens = [piece or b"<%d>" % token_id for token_id, piece in enumerate(pieces)]
        self._ids = {piece: token_id for token_id, piece in enumerate(pieces) if piece}
        self._longest = max(map(len, pieces))

    def __call__(self, text: bytes) -> list[int]:
        """Tokens for text that the grammar forces. They must spell it exactly."""
        ids = self._vocabulary.tokenize(text.decode(errors="replace"))
        if b"".join(map(self._vocabulary.piece, ids)) == text:
            return ids
        ids = []
        while text:
            size = next((size for size in range(min(len(text), self._longest), 0, -1) if text[:size] in self._ids), 0)
            if not size:
                break
            ids.append(self._ids[text[:size]])
            text = text[size:]
        return ids


def _arguments(tool: Tool) -> Schema:
    """The JSON schema of a tool's arguments."""
    schema = {"type": "object"} | (tool.parameters or {"properties": {}})
    if schema["type"] != "object":
        raise TaskError(f"The parameters of tool {quoted(tool.name)} must be an object.", "invalid_schema", "tools")
    return schema


def _json(schema: Schema, strict: bool = False) -> str:
    """The Lark rule for JSON that follows the schema."""
    return f"%json {json.dumps(enforceable(schema, strict=strict), ensure_ascii=False)}"


def _cause(matcher: LLMatcher) -> str:
    """llguidance's message, without its references to a grammar that the client never saw."""
    message = " ".join(_GRAMMAR_REFERENCE.sub("", matcher.get_error()).split())[:300]
    return "nothing fits it." if message.startswith("NoExtension") else message
