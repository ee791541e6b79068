"""Where work is queued, and how tensors get there and back: streams, events and pinned memory."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

_NOTHING_TO_CHANGE = nullcontext()
_SMALL_UPLOAD = 2**16
"""In bytes. The driver copies up to so many from ordinary memory without waiting for the stream."""
_LARGEST_STAGED = 2**26
"""In bytes. Torch keeps pinned memory for reuse, so a huge weight should not pass through it."""


class Queue:
    """The host, on which work is done as soon as it is asked for."""

    asynchronous = False

    def __init__(self, device: torch.device) -> None:
        self.device = device
        with torch.inference_mode(False):
            self.no_words = torch.empty(0, dtype=torch.int64, device=device)

    def selected(self) -> AbstractContextManager[object]:
        """A context in which Torch's calls go to this queue and keep their dtypes, whatever the thread has chosen."""
        kind = self.device.type
        return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else _NOTHING_TO_CHANGE

    def upload(self, tensor: Tensor) -> Tensor:
        """A host tensor on the device."""
        return tensor

    def receive(self, tensor: Tensor) -> Tensor:
        """A tensor of the caller's, from any device, with the caller's work on it ordered before this queue's."""
        return tensor.cpu()

    def download(self, tensor: Tensor) -> Tensor:
        return tensor

    def fetch(self, tensor: Tensor) -> Tensor:
        """A host copy that is valid after `wait`. Call it while the queue is selected."""
        return tensor

    def wait(self) -> None:
        """Return once all that has been queued so far is done."""


class CudaQueue(Queue):
    """One GPU. All kernels go to its default stream, and large uploads to a stream of their own.

    With one stream for kernels, memory that one frees can be handed to the next at once, and concurrent runs need no
    events between them. With the default one, the usual caller's work is in order already, and nothing is switched.
    """

    asynchronous = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._kernels = torch.cuda.default_stream(device)
        self._uploads = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def _is_current(self) -> bool:
        # This is how Triton finds the stream. `torch.cuda.current_stream` builds an object, at many times the cost.
        index = self.device.index
        return torch.cuda.current_device() == index and (
            torch._C._cuda_getCurrentRawStream(index) == self._kernels.cuda_stream
        )

    def selected(self) -> AbstractContextManager[object]:
        return super().selected() if self._is_current() else self._switched(super().selected())

    @contextmanager
    def _switched(self, inner: AbstractContextManager[object]) -> Iterator[None]:
        with torch.cuda.device(self.device), torch.cuda.stream(self._kernels), inner:
            yield

    def upload(self, tensor: Tensor) -> Tensor:
        with self.selected():
            if not _SMALL_UPLOAD < tensor.nbytes <= _LARGEST_STAGED:
                return tensor.to(self.device, non_blocking=True, copy=True, memory_format=torch.contiguous_format)
            staged = _pinned_like(tensor).copy_(tensor)
            with torch.cuda.stream(self._uploads):
                result = staged.to(self.device, non_blocking=True, copy=True)
            self._kernels.wait_stream(self._uploads)
            # The memory belongs to the uploads' stream, which must not reuse it while a kernel has yet to read it.
            result.record_stream(self._kernels)
            return result

    def receive(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cuda:
            return self.upload(tensor.cpu())
        if tensor.device != self.device:
            tensor = tensor.to(self.device)
        if not self._is_current():
            self._kernels.wait_stream(torch.cuda.current_stream(self.device))
            tensor.record_stream(self._kernels)
        return tensor

    def download(self, tensor: Tensor) -> Tensor:
        # Not into pinned memory: the caller may keep any number of results.
        with self.selected():
            return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)

    def fetch(self, tensor: Tensor) -> Tensor:
        return _pinned_like(tensor).copy_(tensor, non_blocking=True)

    def wait(self) -> None:
        # An event, so as not to wait for what other runs queue meanwhile.
        self._kernels.record_event().synchronize()


def _pinned_like(tensor: Tensor) -> Tensor:
    """Torch's allocator of pinned memory reuses a block only when the copies that were queued on it are done."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
