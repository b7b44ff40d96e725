from collections.abc import Callable
from typing import Any

from torch import Tensor

_Flat = tuple[Any, ...]
_Needs = tuple[bool, ...]

__version__: str
OPERANDS: list[tuple[str, bool, bool, bool, bool]]  # As `rapt._call.Operand`.
OPTIONS: list[str]  # As a schema declares them.

# A replacement allocates every result and workspace. It is given (like, shape, strides, dtype=).
new_empty_strided: Callable[..., Tensor]

def direct_route(tensors: _Flat, /) -> bool | None:
    """Whether autograd must record a call on these tensors; None if the dispatcher must see it."""

def are_plain(tensors: _Flat, /) -> bool:
    """Whether each is None or an ordinary tensor, of no subclass, whose memory holds its values."""

def kind_of_call(arguments: _Flat, enable_gqa: Any, /) -> bytes | None:
    """All that decides how `rapt.enable` routes a call of PyTorch's attention.

    None unless the call is direct, and no TorchFunctionMode is on.
    """

def kind_of_norm(
    centred: bool, x: Any, shape: Any, weight: Any, bias: Any, least: int, staying: set[int], /
) -> int | None:
    """The same for PyTorch's norms. Of x's size, it says only whether that reaches `least`.

    False for a kind that is in `staying`, even if the call is not direct.
    """

def regular_order(query: Any, key: Any, value: Any, grouped: bool, /) -> bool | None:
    """Whether query's heads lie inside its rows in memory.

    None unless all three are plain (B, H, S, D) tensors with elements, and need no broadcasting.
    """

def forward(
    tensors: _Flat, options: _Flat, needs: _Needs, terms: int, traced: bool, float32_out: bool, /
) -> tuple[Tensor, Any, Any, Any, Any]:
    """The output, and if wanted the LSE, the saved buffer, the residual and the maxima.

    `terms` is 0 for no LSE, 1 for a plain one, and 3 for its terms on a last axis. If the call is
    `traced`, the buffer has the size that `result_shapes` gives.
    """

def forward_with_tangents(
    tensors: _Flat, options: _Flat, needs: _Needs, terms: int, traced: bool, /
) -> _Flat:
    """What `forward` returns, and then the tangents of the output and of any LSE.

    `tensors` ends with a tangent or None for each differentiable one.
    """

def try_forward(tensors: _Flat, options: _Flat, terms: int, /) -> _Flat | int | None:
    """What `direct_route` returns, but in place of False, the results of `forward`.

    In place of True, if only q, k and v require gradients: the number of tensors up to the last
    that is given.
    """

def forward_into(tensors: _Flat, options: _Flat, terms: int, out: Tensor, /) -> _Flat:
    """The results of `forward` in inference, of which the first is `out`."""

def backward(tensors: _Flat, options: _Flat, needs: _Needs, results: _Flat, /) -> _Flat:
    """The gradients. `results` are (out, lse, saved, dout, dlse, residual)."""

def result_shapes(
    q: Tensor, v: Tensor, heads_first: bool, is_float32: bool, /
) -> tuple[list[int], list[int], int]:
    """The shapes of output and LSE, and a bound on the saved bytes. Sizes may be symbolic."""

def saved_bytes(tensors: _Flat, options: _Flat, needs: _Needs, /) -> int: ...
def explain(tensors: _Flat, options: _Flat, needs: _Needs, /) -> str: ...
def warm_serving(tensors: _Flat, options: _Flat, /) -> None: ...
def residual_bytes(out: Tensor, /) -> int: ...
def packed_mask_bytes(mask: Tensor, /) -> int: ...
def build_block_mask(
    tensors: _Flat,
    options: _Flat,
    limit: int,
    guess: int,
    will_check: bool,
    reusable: bool,
    previous: Tensor | None,
    /,
) -> tuple[Tensor, bool]:
    """The buffer, and whether its size is a guess, as it is if the worst case is over `limit`."""

def bad_lengths_raised() -> int: ...
def most_block_mask_bytes(tensors: _Flat, options: _Flat, /) -> int: ...
def block_mask_bytes(shape: _Flat, first_word: int, /) -> int: ...
def weights(tensors: _Flat, options: _Flat, shape: _Flat, float32: bool) -> Tensor: ...

# The `run` of the operations of these names.
def pack_mask(tensors: _Flat, options: _Flat) -> Tensor: ...
def append_kv(tensors: _Flat, options: _Flat) -> _Flat: ...
def rotary_forward(tensors: _Flat, options: _Flat) -> Tensor: ...
def rotary_backward(tensors: _Flat, options: _Flat) -> _Flat: ...
def cross_entropy_forward(tensors: _Flat, options: _Flat, training: bool) -> _Flat: ...
def cross_entropy_backward(tensors: _Flat, options: _Flat) -> Tensor: ...
def merge_forward(
    tensors: _Flat, heads_first: bool, has_residuals: bool, float32_out: bool
) -> _Flat: ...
def merge_into_first(tensors: _Flat) -> None: ...
def merge_backward(tensors: _Flat, heads_first: bool, has_residuals: bool) -> list[Tensor]: ...
def softmax_forward(tensors: _Flat, options: _Flat) -> Tensor: ...
def softmax_backward(tensors: _Flat, options: _Flat) -> Tensor: ...
def norm_forward(tensors: _Flat, options: _Flat, training: bool) -> _Flat: ...
def norm_backward(tensors: _Flat, options: _Flat) -> _Flat: ...

class BadLengthsError(ValueError): ...

def check_errors() -> None: ...
def describe_system() -> bytes: ...
def gpu_names() -> list[str]: ...
def kernel_counts() -> tuple[int, int]: ...
def compile_seconds() -> float: ...
def call_counts() -> dict[tuple[str, str], int]: ...
def start_warming(gpu: str, /) -> None: ...
def stop_warming(gpu: str, /) -> None: ...
