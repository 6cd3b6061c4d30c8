"""Keeps what an encoder made of a file, so that a second question about it skips both decoding and encoding."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Generator, Hashable
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from torch import Tensor

Layout = TypeVar("Layout")
Encode = Callable[[], Generator[None, None, Tensor]]
"""Runs an encoder over a decoded file, yielding after each short chunk of work."""


class Features(Generic[Layout]):
    """One file's encoding, shared by every job that shows the file. Any of them may advance it."""

    layout: Layout
    """What decoding found out, which a prompt needs before the encoder has run."""

    def __init__(self, key: Hashable) -> None:
        self.key = key
        self.value: Tensor | None = None
        self._decoding = threading.Lock()
        self._encode: Encode | None = None
        self._work: Generator[None, None, Tensor] | None = None


class FeatureCache(Generic[Layout]):
    """An LRU cache of encoded files, by tenant and content.

    Belongs to one model. Unfinished and evicted encodings last only as long as a job refers to them.
    """

    def __init__(self, max_bytes: int) -> None:
        self.hits = 0
        self.misses = 0
        self.used_bytes = 0
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._known: WeakValueDictionary[Hashable, Features[Layout]] = WeakValueDictionary()
        self._kept: OrderedDict[Features[Layout], int] = OrderedDict()

    def get(
        self, tenant: str, digest: str, settings: Hashable, decode: Callable[[], tuple[Layout, Encode]]
    ) -> Features[Layout]:
        """A file's entry, decoded if it is new.

        Of several threads that miss at once, one calls `decode` and the rest wait.
        """
        key = tenant, digest, settings
        with self._lock:
            features = self._known.setdefault(key, Features(key))
            if features in self._kept:
                self._kept.move_to_end(features)
        with features._decoding:
            hit = hasattr(features, "layout")
            if not hit:
                features.layout, features._encode = decode()
        with self._lock:
            self.hits += hit
            self.misses += not hit
        return features

    def advance(self, features: Features[Layout]) -> None:
        """Does one chunk of an encoding whose `value` is still None. Only the step thread calls it."""
        assert features._encode is not None
        # If the encoder raises, the next job to need the file starts it afresh.
        work, features._work = features._work or features._encode(), None
        try:
            next(work)
            features._work = work
        except StopIteration as end:
            features.value, features._encode = end.value, None
            self._keep(features, end.value.nbytes)

    def _keep(self, features: Features[Layout], size_bytes: int) -> None:
        """Adds a finished encoding to the cache, and evicts the least recently used to make room."""
        if size_bytes > self._max_bytes:
            return
        with self._lock:
            self._kept[features] = size_bytes
            self.used_bytes += size_bytes
            while self.used_bytes > self._max_bytes:
                self.used_bytes -= self._kept.popitem(last=False)[1]
