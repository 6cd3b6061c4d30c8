"""Everything that API processes and workers say to each other.

Processes of different releases share a broker during an upgrade, so fields are only ever added, with defaults.
"""

from typing import Any, Literal, get_args

from msgspec import Struct, field

PROTOCOL_VERSION = 1


class _Plain(Struct, omit_defaults=True):
    """A message whose default values are left off the wire."""


class _Tagged(_Plain):
    """A message that belongs to a union.

    Each subclass states its tag, which is on the wire and so must outlive any renaming.
    """


# What a model is asked to do.


class Sample(_Plain):
    """A custom voice's recording, as 24 kHz mono 16-bit PCM. `digest` is the SHA-256 of `pcm`."""

    digest: str
    pcm: bytes


class EarlierSpeech(_Plain):
    """What a model that designs voices has said, in the form in which it can go on from it in the same voice."""

    text: str
    codes: bytes


class Speak(_Tagged, tag="Speak"):
    """Say one piece of text. Answered by `Audio` events."""

    text: str
    voice: str
    speed: float = 1.0
    instructions: str | None = None
    language: str | None = None
    seed: int = 0
    cast: list[str | Sample] = []
    """Replaces `voice`. With several, each line of the text starts with `Speaker N: `, and N counts from 1."""
    guidance_scale: float | None = None
    steps: int | None = None
    phonemes: dict[str, str] = {}
    """The IPA to say for some words of the text."""
    after: EarlierSpeech | None = None


class Transcribe(_Tagged, tag="Transcribe"):
    """Write down at most 30 s of 16 kHz mono 16-bit PCM. Answered by `Partial`s if `stream`, then `Transcript`."""

    pcm: bytes
    language: str | None = None
    prompt: str = ""
    translate: bool = False
    temperature: float = 0.0
    timestamps: Literal["none", "segment", "word"] = "none"
    stream: bool = False
    speech: bytes = b""
    """The voice detector's probability for each of its frames, from 0 to 255. If empty, the worker runs it."""
    likely_language: str | None = None
    """That of the speech around this, for a clip that is too short to tell."""
    languages: list[str] = []
    """The codes of the only languages that may be detected. Empty allows all."""
    tentative: bool = False
    """Whether the speech is still going on, so that one quick pass will do."""
    voiceprints: bool = False
    """Whether each segment gets a `voiceprint`."""
    keywords: list[str] = []
    """For a model that takes no prompt. They are at the end of `prompt` too."""


class Media(_Plain):
    """A picture, video or recording as the client sent it, already checked against the limits.

    `digest` is the SHA-256 of `data`.
    """

    kind: Literal["image", "video", "audio"]
    digest: str
    data: bytes
    detail: Literal["auto", "low", "high"] = "auto"


class ToolCall(_Plain):
    id: str
    name: str
    arguments: str


class Message(_Plain):
    role: Literal["system", "user", "assistant", "tool"]
    parts: list[str | Media]
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None


class Tool(_Plain):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class Sampling(_Plain):
    """How a chat model chooses its tokens, and when it stops."""

    max_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None
    seed: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    stop: list[str] = []
    top_logprobs: int | None = None
    """None for no log-probabilities, 0 for those of the chosen tokens only."""
    unset: list[str] = []
    """The fields above that the request left out, which a checkpoint's own defaults may replace."""


class Chat(_Tagged, tag="Chat"):
    """Write the assistant's next turn. Answered by one `Token` event per token, and `Audio` events if `voice`."""

    messages: list[Message]
    sampling: Sampling = field(default_factory=Sampling)
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none", "required"] = "auto"
    only_tool: str | None = None
    """With `tool_choice` "required", the one tool that may be called."""
    parallel_tool_calls: bool = True
    json_schema: dict[str, Any] | None = None
    strict_schema: bool = False
    think: bool = False
    effort: str | None = None
    """The reasoning effort, as the client gave it."""
    drop_oldest: bool = False
    """Whether to drop the oldest turns, but no leading system message, rather than exceed the context."""
    prompt_only: bool = False
    """Whether the reply is not wanted, so that the job may end at its first token."""
    voice: str | None = None
    resume: list[int] = []
    """Tokens that an earlier attempt delivered. The reply goes on as if it had just made them."""


FRAME_S = 0.08
FRAME_BYTES = 3840
"""What a duplex model hears and says at a time: `FRAME_S` of 24 kHz mono 16-bit PCM."""
MAX_BURST_FRAMES = 13
"""How far a call's input may run ahead of its clock. Beyond that, the oldest is dropped."""


class Converse(_Tagged, tag="Converse"):
    """Listen and speak at once. Each frame heard is answered by an `Audio` frame, after a `Token` if it has words.

    Without a `recording`, it is a call: its clock starts at the first `Feed`, and it lasts until it is cancelled.
    """

    role: str
    voice: str | Sample
    seed: int = 0
    temperature: float = 1.0
    """Multiplies the model's own temperatures."""
    recording: Media | None = None
    max_reply_frames: int | None = None
    """How long the model may go on after the recording has ended."""


Task = Speak | Transcribe | Chat | Converse


# What a job reports. A model's last event for a job is `Done` or `Failed`.


class Claimed(_Tagged, tag="Claimed"):
    """A worker has taken the job. Always its first event."""


class Audio(_Tagged, tag="Audio"):
    """More of a job's speech, as 24 kHz mono 16-bit PCM."""

    pcm: bytes
    word_ends_s: list[float] = []
    """When each whitespace-separated word of the text ends, from the start of the job's audio. Sent once, if known."""


class Logprob(_Plain):
    token: bytes
    logprob: float
    top: list[tuple[bytes, float]] = []


class CallDelta(_Plain):
    """More of the reply's tool call number `index`. Its first delta, and no other, has the name."""

    index: int
    name: str | None = None
    arguments: str = ""


class Token(_Tagged, tag="Token"):
    """One token and whatever it released, which is nothing while a stop string or a character is incomplete."""

    id: int
    text: str = ""
    reasoning: str = ""
    calls: list[CallDelta] = []
    logprob: Logprob | None = None
    refusal: str = ""


class Partial(_Tagged, tag="Partial"):
    """More of a transcript. Joined, they equal its text."""

    text: str


class Word(_Plain):
    text: str
    start_s: float
    end_s: float


class Segment(_Plain):
    """A stretch of a transcript, with its times and the model's confidence."""

    text: str
    start_s: float
    end_s: float
    tokens: list[int] = []
    temperature: float = 0.0
    avg_logprob: float = 0.0
    compression_ratio: float = 0.0
    no_speech_prob: float = 0.0
    words: list[Word] = []
    language: str = ""
    voiceprint: bytes = b""
    """A vector of length 1, in little-endian float32, that is near those of the same speaker."""
    side: int = 0
    """Which track or channel it was said on, where they carry different speech. Only the API sets it."""


class Transcript(_Tagged, tag="Transcript"):
    """The result of a `Transcribe`.

    Its text is the segments' texts joined with nothing between: they carry their own leading spaces.
    """

    language: str
    segments: list[Segment]
    logprobs: list[Logprob] = []


class Done(_Tagged, tag="Done"):
    """A job's last event if it succeeded, with why it ended and the tokens that it used."""

    reason: Literal["stop", "length", "tool_calls"] = "stop"
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    filtered: bool = False
    """Whether an upstream server's content filter cut the reply short."""
    speech: EarlierSpeech | None = None
    """What later jobs for this speaker should have as `Speak.after`, if that has changed."""


class Failed(_Tagged, tag="Failed"):
    """A job's last event if it failed, with whose fault that was."""

    message: str
    code: str
    blame: Literal["request", "step", "worker"]
    """Only a fault of the request is final. After a failed step, any job of its batch may have been the cause."""
    param: str | None = None
    status: int = 400
    """The HTTP status of a final failure. A request that an upstream server failed is final too."""
    retry_after_s: float | None = None


Event = Claimed | Audio | Token | Partial | Transcript | Done | Failed


# The envelopes.


class Job(_Plain):
    """One attempt at a task."""

    id: str
    """The request's id, the task's number within the API process, and the attempt's number."""
    api: str
    model: str
    task: Task
    credit: int
    """How many events the worker may send before it is given more credit."""
    tenant: str = ""
    owner: str = ""
    """The name of the API key whose turn the job takes. Empty on a server without keys."""
    live: bool = False
    lead_s: float = 0.0
    """How much audio the listener had yet to play when the job was submitted."""
    alone: bool = False
    """Whether to keep the job out of batches, because an earlier attempt was in a step that failed."""
    speed: float = 1.0
    """How much the API speeds up the job's audio before the listener gets it."""
    trace: dict[str, str] = {}
    """The W3C trace headers of the span that submitted it."""
    input_key: str = ""
    """Where a large chat task's messages, tools and schema are stored."""


class Chunk(Struct, array_like=True):
    """One event of a job, numbered so that a loss or a repeat shows."""

    job: str
    sequence: int
    event: Event


class Results(_Plain):
    """All that one step produced for one API process."""

    worker: str
    chunks: list[Chunk]


class Cancel(_Tagged, tag="Cancel"):
    job: str


class Credit(_Tagged, tag="Credit"):
    """Raises the job's credit to `total` events."""

    job: str
    total: int


class Feed(_Tagged, tag="Feed"):
    """Whole frames of input for a job that is under way."""

    job: str
    pcm: bytes


class Retire(_Tagged, tag="Retire"):
    """Finish this model's jobs, and unload it. `serve` sends it only to its own workers."""

    model: str


class Wake(_Tagged, tag="Wake"):
    """Load this on-demand model, or keep it loaded, since a job is likely to come."""

    model: str


Control = Cancel | Credit | Feed | Retire | Wake


# What a worker announces in its lease.


class Voice(_Plain):
    name: str
    language: str | None = None
    """ISO 639-1, or None for a voice that speaks many languages."""
    gender: Literal["female", "male"] | None = None
    region: str | None = None
    """ISO 3166-1, such as "GB"."""


class ModelInfo(_Plain):
    """What a loaded model can do, as its worker announces it."""

    task: Literal["speech", "transcription", "chat", "duplex"]
    max_jobs: int
    media: list[Literal["image", "video", "audio"]] = []
    """What a chat model takes besides text."""
    voices: list[Voice] = []
    voice_aliases: dict[str, str] = {}
    languages: dict[str, str] = {}
    """A transcriber's languages: English names by code."""
    translates: bool = True
    prompts: bool = True
    """Whether a transcriber takes a prompt or keywords."""
    logprobs: bool = True
    """Whether a transcriber gives its tokens' log-probabilities."""
    voiceprints: bool = False
    """Whether a transcriber heeds `Transcribe.voiceprints`."""
    random_weights: bool = False
    path: Literal["tuned", "general", "upstream"] = "tuned"
    """What runs it: code that is written for its family, transformers' own, or another server."""
    native_speed: bool = False
    """Whether the model heeds `Speak.speed`. Other models' audio is stretched afterwards."""
    speeds: tuple[float, float] = (0.25, 4.0)
    """The range in which it does so."""
    phonemic: bool = False
    """Whether the model reads phonemes, and so heeds `Speak.phonemes` and has one language for each voice."""
    blends: bool = False
    """Whether a task's voice may be a blend, such as `a(2)+b(1)`."""
    whole_sentences: bool = False
    """Whether a sentence's intonation suffers if it is cut short to start sooner."""
    is_slow: bool = False
    """Whether it is barely faster than real time, so a reply's first sentence is split despite `whole_sentences`."""
    piece_chars: int | None = None
    """How much text a job should get, if the model streams from its first frame and gains nothing from short pieces."""
    max_speakers: int = 1
    clones: bool = False
    """Whether a task's voice may be a `Sample`."""
    metered: bool = False
    """Whether each job may cost money, so that none is started speculatively."""
    designs: bool = False
    """Whether the model invents a voice from `Speak.instructions`, anew for each job that has no `Speak.after`."""


ModelState = Literal["awake", "loading", "asleep"]
MODEL_STATES: tuple[ModelState, ...] = get_args(ModelState)


class Hosted(_Plain):
    """One model on one worker, with its load and its state."""

    info: ModelInfo
    jobs: int
    problem: str = ""
    """Why it is not ready, if its upstream server does not answer or it did not load."""
    on_demand: bool = False
    state: ModelState = "awake"


class Lease(_Plain):
    """What a live process announces to the others. An API process hosts no models."""

    models: dict[str, Hosted] = {}
    device: str = ""
    metrics: bytes = b""
    tag: str = ""
    """By which `serve` knows a worker that it started."""
