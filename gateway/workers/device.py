"""The device that a worker drives. torch is imported only where there is an NVIDIA driver."""

import logging
import re
from concurrent.futures import ThreadPoolExecutor

from gateway.errors import SetupError
from gateway.threads import FairThreadPool
from gateway.workers.gpus import GpuSurvey, survey_gpus, survey_gpus_in_subprocess

logger = logging.getLogger(__name__)


def gpu_index(wanted: str) -> int:
    """The N of "cuda:N", or 0. Raises for a name that is no device's."""
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,3})?", wanted):
        raise SetupError(f"The device {wanted!r} is not one of auto, cpu, cuda and cuda:N.")
    return int(wanted.partition(":")[2] or 0)


def resolve_device(wanted: str, survey: GpuSurvey) -> str:
    """The device that `wanted` means on this machine: "cpu" or "cuda:N", so that each has one name."""
    index = gpu_index(wanted)
    if wanted.startswith("cuda") and index >= len(survey.gpus):
        message = f"The device {wanted!r} was asked for, but torch sees {len(survey.gpus)} GPUs. {survey.problem or ''}"
        raise SetupError(message.strip())
    return f"cuda:{index}" if survey.gpus and wanted != "cpu" else "cpu"


def warn_if_unusable(survey: GpuSurvey) -> None:
    if survey.problem:
        logger.warning("The GPU cannot be used, so models run on the CPU. %s", survey.problem)


class Device:
    """The CPU or GPU that a worker's models run on."""

    def __init__(self, wanted: str, *, used_here: bool = True) -> None:
        """`wanted` is "auto", "cpu", "cuda" or "cuda:N". Unless it is `used_here`, this process holds none of it."""
        survey = GpuSurvey()
        if wanted != "cpu":
            survey = survey_gpus(gpu_index(wanted)) if used_here else survey_gpus_in_subprocess()
        self.name = resolve_device(wanted, survey)
        self.uses_gpu = used_here and self.name != "cpu"
        warn_if_unusable(survey)
        self._select()

    def threads(self, count: int, purpose: str) -> ThreadPoolExecutor:
        """A pool of threads that launch their kernels on this device."""
        return ThreadPoolExecutor(count, purpose, initializer=self._select)

    def fair_threads(self, per_owner: int, purpose: str) -> FairThreadPool:
        """A pool of threads on this device, in which API keys take turns."""
        return FairThreadPool(per_owner, purpose, self._select)

    def check(self) -> None:
        """Raises if an error has left the GPU unusable for this process, which must then end. Frees cached memory."""
        if self.uses_gpu:
            import torch

            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    def gpu_memory_bytes(self) -> tuple[int, int] | None:
        """The used and the total memory of the whole card, which other workers may share. None on a CPU."""
        if not self.uses_gpu:
            return None
        import torch

        free, total = torch.cuda.mem_get_info(self.name)
        return total - free, total

    def _select(self) -> None:
        """Makes this the calling thread's current GPU, on which Triton launches kernels."""
        if self.uses_gpu:
            import torch

            torch.cuda.set_device(self.name)
