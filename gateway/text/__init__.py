"""Turn text, whole or streamed, into pieces that a speech model says one at a time."""

from gateway.text.reader import Reader
from gateway.text.script import ScriptLine, read_script
from gateway.text.split import Piece, Splitter

__all__ = ["Piece", "Reader", "ScriptLine", "Splitter", "read_script"]
