"""What a family that sees or hears tells the chat runner about a file."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gateway.broker.messages import Media
from gateway.engine.features import Encode, FeatureCache

FEATURE = -1
"""In a layout, a position that takes the next row of the file's features instead of a token's embedding."""


class MediaSize(NamedTuple):
    """One size at which a file can be shown."""

    max_tokens: int
    setting: int
    """The family's own measure of it, such as a number of frames."""


def halvings(most: int, least: int = 1) -> list[int]:
    """The settings of a file's scales: `most`, and each half of it that is not below `least`."""
    return [most >> times for times in range((most // least).bit_length())]


@dataclass
class MediaLayout:
    """What stands for a file in the prompt. A family whose positions depend on the file's shape adds that."""

    tokens: list[int]


class MultiModalProcessor(ABC):
    """Turns a family's pictures, video or sound into prompt tokens and features. The methods run on side threads."""

    kinds: tuple[Literal["image", "video", "audio"], ...]

    def __init__(self, cache_bytes: int) -> None:
        self.cache: FeatureCache[MediaLayout] = FeatureCache(cache_bytes)

    @abstractmethod
    def scales(self, media: Media) -> list[MediaSize]:
        """The sizes at which the file can be shown, largest first, found without decoding.

        They are few, so that a file stays cached as its conversation grows.
        """

    def label(self, media: Media, number: int) -> list[int]:
        """Tokens that go before the file, which follows `number` others of its kind in the prompt."""
        return []

    @abstractmethod
    def decode(self, media: Media, setting: int) -> tuple[MediaLayout, Encode]:
        """Decodes the file into its prompt tokens and the work of encoding it.

        The result may depend only on its kind, its content and the setting.
        """
