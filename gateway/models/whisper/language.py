"""Decides which language a clip is in, and where it changes to another."""

from itertools import pairwise

from gateway.runners.transcription.transcriber import Clip, Span

# In a clip shorter than this, another language must be so many times as probable as that of the speech around it.
_SHORT_CLIP_S, _PRIOR = 5, 20
# It takes about this much speech to tell a language.
_MIN_PASSAGE_S = 2
_SURE = 0.5
_UNLIKELY = 0.05


def likeliest_language(probabilities: dict[str, float], clip: Clip) -> str:
    """The likeliest language, with the caller's hint favoured in a short clip."""
    favoured = clip.task.likely_language if clip.duration_s < _SHORT_CLIP_S else None
    return max(probabilities, key=lambda code: probabilities[code] * (_PRIOR if code == favoured else 1))


def passages(speech: list[Span]) -> list[Span]:
    """The phrases, joined across their shortest pauses until each is long enough to have a language."""
    spans = list(speech)

    def is_short(index: int) -> bool:
        return spans[index][1] - spans[index][0] < _MIN_PASSAGE_S

    while joints := [index for index in range(1, len(spans)) if is_short(index - 1) or is_short(index)]:
        index = min(joints, key=lambda index: spans[index][0] - spans[index - 1][1])
        spans[index - 1 : index + 1] = [(spans[index - 1][0], spans[index][1])]
    return spans


def language_changes_s(heard: dict[Span, dict[str, float]]) -> list[float]:
    """The middle of each pause in which the language changes, from each passage's probability of each language."""
    likeliest = {span: max(each, key=each.__getitem__) for span, each in heard.items() if max(each.values()) >= _SURE}
    changes_s = []
    for (before, first), (after, second) in pairwise(likeliest.items()):
        if min(heard[before][second], heard[after][first]) < _UNLIKELY:
            # Doubtful passages may lie between the two. The longest pause among them is taken for the change.
            between = [span for span in heard if before <= span <= after]
            left, right = max(pairwise(between), key=lambda pair: pair[1][0] - pair[0][1])
            changes_s.append((left[1] + right[0]) / 2)
    return changes_s
