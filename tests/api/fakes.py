"""Two more fakes, chosen by their task.

- For chat: decodes its media as real models do, and names the colours in their four corners. After "[think]" it
  reasons first, and after "[falter]" it fails once it has begun to answer.
- For speech: every piece of text reaches its length bound.
"""

from gateway.broker import messages as m
from gateway.media.images import decode_image
from gateway.media.video import sample_frames
from gateway.runners.base import TaskError
from tests import fakes
from tests.media import samples

COLOURS = {samples.RED: "red", samples.GREEN: "green", samples.BLUE: "blue", samples.YELLOW: "yellow"}
UPRIGHT = "red-green-blue-yellow"


class Eyes(fakes.Fake):
    def prepare(self, task, tenant):
        parts = task.messages[-1].parts
        script = " ".join(part for part in parts if isinstance(part, str))
        seen = [_corners(image) for part in parts if isinstance(part, m.Media) for image in _images(part)]
        return fakes.Slot(script, _steps(script, " ".join(seen) or "nothing"))


class Rambler(fakes.Fake):
    def prepare(self, task, tenant):
        return fakes.Slot("", iter([[m.Audio(bytes(4800)), m.Done("length")]]))


def _images(media):
    if media.kind == "image":
        return [decode_image(media.data)]
    return [frame.image for frame in sample_frames(media.data, fps=1, max_frames=8)]


def _corners(image):
    names = COLOURS | {(255, 255, 255): "white"}
    return "-".join(names.get(colour, "dark") for colour in samples.corner_colours(image))


def _steps(script, answer):
    if "[think]" in script:
        yield [m.Token(1, reasoning="Let me"), m.Token(2, reasoning=" look.")]
    yield [m.Token(3, answer)]
    if "[falter]" in script:
        raise TaskError("The fake model falters.", "faltered")
    yield [m.Done()]


download = fakes.download


def load(spec):
    options = spec.read_options(fakes.Options)
    return Eyes(options) if options.task == "chat" else Rambler(options)
