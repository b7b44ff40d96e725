from collections.abc import Callable
from typing import Any, Literal

from torch import Tensor

__version__: str

# A replacement allocates every result and workspace. It is given (like, shape, strides, dtype=).
new_empty_strided: Callable[..., Tensor]

def direct_route(tensors: tuple[Any, ...], /) -> bool | None:
    """Whether autograd must record a call on these tensors; None if the dispatcher must see it."""

def are_plain(tensors: tuple[Any, ...], /) -> bool:
    """Whether each is None or an ordinary tensor, of no subclass, whose memory holds its values."""

def regular_order(query: Any, key: Any, value: Any, grouped: bool, /) -> bool | None:
    """Whether query's heads lie inside its rows in memory.

    None unless all three are plain (B, H, S, D) tensors with elements, and need no broadcasting.
    """

def forward(
    tensors: tuple[Any, ...],
    options: tuple[Any, ...],
    needs: tuple[bool, ...],
    lse_terms: int,
    least_saved_bytes: int,
    float32_out: bool,
    /,
) -> tuple[Tensor, Any, Any]:
    """The output, the LSE or None, and the saved buffer, which is None if `needs` is empty.

    `lse_terms` is 0 for no LSE, 1 for a plain one, and 3 for its terms on a last axis.
    """

def try_forward(
    tensors: tuple[Any, ...], options: tuple[Any, ...], lse_terms: int, /
) -> tuple[Tensor, Any, None] | Literal[True] | None:
    """What `direct_route` returns, but in place of False, the results of `forward`."""

def backward(
    tensors: tuple[Any, ...],
    options: tuple[Any, ...],
    needs: tuple[bool, ...],
    out: Tensor,
    lse: Tensor | None,
    saved: Tensor | None,
    dout: Tensor,
    dlse: Tensor | None,
    /,
) -> tuple[Tensor | None, ...]:
    """The gradients of the differentiable tensors. Those after dv are None unless needed."""

def saved_bytes(
    tensors: tuple[Any, ...], options: tuple[Any, ...], needs: tuple[bool, ...], /
) -> int:
    """The size of the saved buffer that `forward` returns if it is given no least size."""

def explain(
    tensors: tuple[Any, ...], options: tuple[Any, ...], needs: tuple[bool, ...], /
) -> str: ...
def pack_mask(mask: Tensor, /) -> Tensor: ...
def append_kv(
    tensors: tuple[Any, ...], rotary_interleaved: bool, queries_advance: bool, /
) -> tuple[Tensor, Any]:
    """The new lengths, and the rotated queries or None."""

def softmax_forward(x: Tensor, mask: Tensor | None, scale: float, causal: bool, /) -> Tensor: ...
def softmax_backward(y: Tensor, dy: Tensor, scale: float, causal: bool, /) -> Tensor: ...
def norm_forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    centred: bool,
    eps: float,
    training: bool,
    /,
) -> tuple[Tensor, Any]:
    """The output, and the bytes of each row's statistics, which are None unless training."""

def norm_backward(
    values: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    statistics: Tensor,
    dy: Tensor,
    centred: bool,
    from_output: bool,
    weight_gradient: bool,
    bias_gradient: bool,
    /,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`values` is the input, or with `from_output` the output."""

class BadLengthsError(ValueError): ...

def check_errors() -> None: ...
def describe_system() -> bytes: ...
def gpu_names() -> list[str]: ...
def kernel_counts() -> tuple[int, int]: ...
def start_warming(gpu: str, /) -> None: ...
def stop_warming(gpu: str, /) -> None: ...
