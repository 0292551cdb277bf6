"""What the loop asks of an engine, and what comes back. Token ids cross this line, never text."""

from collections.abc import Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from torch import Tensor

from lora import Adapter
from prompts import Prompt


@dataclass(frozen=True)
class Sampling:
    n: int  # replies a prompt
    max_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    stop_ids: tuple[int, ...] = ()  # with none, every reply runs to full length


@dataclass
class Reply:
    ids: list[int]  # with the stop token, if there was one
    logprobs: list[float]  # of log_softmax(logits / temperature), before any top-p cut
    finished: bool  # it ended with a stop token
    text: str = ""
    rewards: dict[str, float] = field(default_factory=dict)
    reward: float = 0.0
    advantage: float = 0.0


@dataclass
class Group:
    prompt: Prompt
    replies: list[Reply]
    version: int = 0  # steps trained into the weights that sampled it

    @property
    def tied(self) -> bool:
        return len({reply.reward for reply in self.replies}) == 1


@dataclass(eq=False)
class Request:
    prompt: Prompt
    seed: int
    server: int | None = None  # which of this rank's servers must answer; any, by default
    replies: Future[list[Reply]] = field(default_factory=Future)


class Engine(Protocol):
    """Every rank holds one, and calls all methods but `submit` together with the others."""

    servers: int  # how many this rank sends requests to; 0 if another rank speaks for it
    external: bool  # it read the base model by itself, and takes unknown names in silence
    exact: bool  # it computes in fp32

    def submit(self, requests: Sequence[Request], sampling: Sampling) -> None:
        """Start on the requests, with the weights that are live now. Each future is set as its group ends."""

    def begin_update(self) -> None:
        """Wait for the replies in flight, so that none of them sees two versions."""

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        """Take some tensors, named as in the transformers model."""

    def load_from_disk(self, folder: Path) -> None:
        """Take the safetensors files that `write` left in a folder."""

    def write(self, weights: dict[str, Tensor], file: Path) -> None:
        """Save tensors under the names that `load_from_disk` wants. Only a machine's first rank calls this."""

    def end_update(self) -> None:
        """Forget whatever was computed with the earlier weights."""

    def load_adapter(self, adapter: Adapter, scale: float) -> None:
        """Serve later requests with this adapter. Those in flight keep theirs."""

    def discard(self, names: Collection[str]) -> None:
        """A hint: these weights will be loaded again before the next request."""

    def sleep(self) -> None:
        """Give all memory back, and lose the weights with it."""

    def wake(self, part: Literal["weights", "kv_cache"]) -> None: ...

    def close(self) -> None:
        """Stop what this engine started. It waits for no other rank, since one may have failed."""
