"""A chat model that is another OpenAI-compatible server, such as vLLM, SGLang, llama.cpp or Ollama."""

from gateway.models.upstream.model import Upstream
from gateway.models.upstream.options import Options
from gateway.runners.base import ModelSpec


def download(spec: ModelSpec) -> None:
    spec.read_options(Options)


def load(spec: ModelSpec) -> Upstream:
    """Does not contact the server, which may start later, or restart at any time."""
    return Upstream(spec.name, spec.read_options(Options))
