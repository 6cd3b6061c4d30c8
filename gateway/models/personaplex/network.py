"""The device's work: reading prompts, and a tick in four stages that each replay as a graph."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from gateway.engine.decoder import PagedDecoder
from gateway.engine.devices import download, upload, wait_for
from gateway.engine.graphs import CUDAGraphRunner
from gateway.engine.pages import BlockTable, KVPool
from gateway.models.personaplex import mimi
from gateway.models.personaplex.call import Call
from gateway.models.personaplex.capacity import Capacity
from gateway.models.personaplex.checkpoint import Checkpoint
from gateway.models.personaplex.language import Depformer, Temporal
from gateway.models.personaplex.prompt import VoicePrompt
from gateway.models.personaplex.sizes import CODEBOOKS, FRAME_SAMPLES


class Network:
    def __init__(self, checkpoint: Checkpoint, capacity: Capacity) -> None:
        self._sizes, self._capacity = checkpoint.sizes, capacity
        self.mimi = mimi.Mimi(checkpoint.mimi)
        self.temporal = Temporal(checkpoint.language, self._sizes)
        self._device = self.mimi.device
        self._draw: Callable[..., Tensor] = Depformer(checkpoint.language, self._sizes)
        # Frees the weights that were copied or are never used, before the pool takes what memory is left.
        for weights in (checkpoint.language, checkpoint.mimi):
            for name, _ in list(weights.named_children()):
                delattr(weights, name)
        self.pool = KVPool(capacity.kv, capacity.kv_bytes, self._device)
        self._think = PagedDecoder(self.temporal, self.pool)
        self._encode: Callable[..., Tensor] = mimi.Encoder(self.mimi, capacity.calls)
        self._decode: Callable[..., Tensor] = mimi.Decoder(self.mimi, capacity.calls)
        self._silence = upload(self._sizes.silence, self._device)

    @torch.inference_mode()
    def capture(self) -> None:
        """From now on, each stage of a tick is replayed: as a graph on CUDA, elsewhere only padded."""

        def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(self._capacity.calls, *shape, dtype=dtype, device=self._device)

        hidden = zeros(self._sizes.temporal.width, dtype=self.pool.dtype)
        self._think.capture(hidden.clone(), zeros(), self._capacity.window_frames)
        self._draw = CUDAGraphRunner(self._draw, [hidden, zeros(), zeros(), zeros(2, dtype=torch.float32)])
        self._decode = CUDAGraphRunner(self._decode, [zeros(1, CODEBOOKS), zeros(), zeros()])
        self._encode = CUDAGraphRunner(self._encode, [zeros(FRAME_SAMPLES, dtype=torch.float32), zeros(), zeros()])

    def read_prompts(self, counts: Mapping[Call, int]) -> None:
        """Every id of a prompt is given, so it needs no depformer, and many columns can be read at once."""
        inputs: list[Tensor] = []
        positions: list[int] = []
        for call, count in counts.items():
            voice, start, end = call.voice, call.row.length, call.row.length + count
            assert isinstance(voice, VoicePrompt)
            if voice.embeddings is not None:
                inputs.append(voice.embeddings[start:end])
            wanted = slice(max(0, start - voice.embedded), max(0, end - voice.embedded))
            inputs.append(self.temporal.embed(upload(voice.with_role(call.role, self._sizes)[wanted], self._device)))
            positions += range(start, end)
        rows: dict[BlockTable, int] = {call.row: count for call, count in counts.items()}
        self._think.run(torch.cat(inputs), upload(positions, self._device), rows)
        # Otherwise the work would seem to take no time, and would delay the next tick instead.
        wait_for(self._device)

    def tick(self, calls: Sequence[Call]) -> list[np.ndarray]:
        """For each call: the text id and codes that it drew, the codes of what it heard, and the samples it says."""
        device = self._device
        numbers = [(call.seat, call.frames, call.seed, call.row.length + call.forgotten_frames) for call in calls]
        seats, frames, seeds, positions = upload(numbers, device).unbind(1)
        columns = upload([call.column for call in calls], device)
        temperatures = upload([call.temperatures for call in calls], device, np.float32)

        hidden = self._think.run(self.temporal.embed(columns), positions, {call.row: 1 for call in calls})
        drawn = self._draw(hidden, seeds, frames, temperatures)
        # The delayed codes complete the frame before, which at first is the prompt's last.
        drawn[:, 2:] = torch.where(frames[:, None] == 0, self._silence[1:], drawn[:, 2:])
        said = self._decode(torch.cat([columns[:, 1:2], drawn[:, 2:]], 1)[:, None], seats, frames)
        # Only the next tick reads what is heard now, so the host gathers it while the device is busy.
        samples = upload([call.next_samples() for call in calls], device, np.float32)
        heard = self._encode(samples, seats, frames)[:, 0]
        return download([drawn, heard, said])
