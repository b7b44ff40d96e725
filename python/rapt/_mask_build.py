"""From a block mask, Rapt's or PyTorch's, to the form that the kernels read.

A mask with a function keeps its last build. The host cannot know that a tensor still has its
values, so each call asks the device for a new build, which is a copy of the last if their hashes
agree. No buffer is written twice, so a backward pass has the mask of its forward pass.
"""

import enum
import functools
import math
import operator
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rapt import _core, _private, _sparse_layout
from rapt._call import Flat, PackedMask, check_tensors
from rapt._operation import Operation, is_direct
from rapt._trace import MAX_TENSORS, Program, Trace, Value, why_not
from rapt._watch import ValueReads, Watch

LIST_NAMES = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")
NO_LISTS = (None,) * len(LIST_NAMES)
_NO_TENSORS = (None,) * MAX_TENSORS


def _limit(options: Flat) -> int:
    """The largest buffer that is taken in place of waiting for the device to tell what is needed.

    Lists alone bound the size well, and are built in every call.
    """
    return 2**30 if options[2] is None else 2**26


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class SizeCheck(enum.Enum):
    """When the host waits to learn whether a buffer of a guessed size was enough."""

    NOW = enum.auto()
    AT_NEXT_USE = enum.auto()
    IF_CHANGED = enum.auto()  # As far as the host can tell. Otherwise too small is an error.


def _size_to_hold(shape: Flat, heap_units: int, bits: Tensor, limit: int) -> int:
    """0 if `bits` hold it. Otherwise it has room for a write that the host does not see."""
    needed = _core.block_mask_bytes(shape, heap_units)
    return 0 if needed <= len(bits) else max(needed, min(2 * needed, limit))


def _build(
    tensors: Flat,
    options: Flat,
    check: SizeCheck = SizeCheck.NOW,
    last_bytes: int = 0,
    reusable: bool = False,
    previous: Tensor | None = None,
) -> tuple[Tensor, bool]:
    """The buffer, which may be `previous`, and whether its size has yet to be checked."""
    shape, limit, device = options[0], _limit(options), tensors[0].device
    # Room for 8 partial tiles in each row of entries.
    guess = max(math.prod(shape[:-1]) * 64, 2**24, last_bytes)
    if is_capturing(device):
        guess = max(2 * guess, limit)
        return _core.build_block_mask(tensors, options, limit, guess, False, False, None)[0], False
    # Waiting is free on the CPU, and better than a large copy for each backward pass.
    will_check = check is not SizeCheck.IF_CHANGED or guess > limit or device.type == "cpu"
    bits, is_a_guess = _core.build_block_mask(
        tensors, options, limit, guess, will_check, reusable, previous
    )
    if check is SizeCheck.AT_NEXT_USE or not will_check:
        return bits, is_a_guess and will_check
    if not is_a_guess and (previous is None or (bits.is_cuda and len(bits) <= limit)):
        return bits, False
    heap_units, is_copy = _sparse_layout.header(bits)
    if is_copy and previous is not None:
        return previous, False
    if size := _size_to_hold(shape, heap_units, bits, limit):
        del bits
        bits, _ = _core.build_block_mask(tensors, options, 0, size, False, reusable, None)
    return bits, False


def _build_outside_inference(*arguments: Any) -> tuple[Tensor, bool]:
    """A later call may save the buffer for backward."""
    with torch.inference_mode(False):
        return _build(*arguments)


class _Build(Operation):
    name = "build_block_mask"
    table = (
        "Tensor like",  # It gives the device.
        *(f"Tensor? {name}" for name in LIST_NAMES),
        *(f"Tensor? mask_tensor{i}" for i in range(MAX_TENSORS)),
        "SymInt[] shape",
        "int[] block_size",
        "str? mask_mod",
        "float[]? mask_numbers",
    )

    def run(self, tensors: Flat, options: Flat) -> Tensor:
        return _build(tensors, options)[0]

    def fake(self, tensors: Flat, options: Flat) -> Tensor:
        sizes = (*options[0], *(size for x in tensors if x is not None for size in x.shape))
        is_static = all(type(size) is int for size in sizes)
        size: Any = _core.most_block_mask_bytes(tensors, options) if is_static else math.inf
        if size > _limit(options):
            size = _private.new_dynamic_size(16)
        return tensors[0].new_empty(size, dtype=torch.uint8)


BUILD = _Build()


def noop_mask(batch: Any, head: Any, token_q: Any, token_kv: Any) -> Any:
    """The `mask_mod` of a mask that its lists alone decide."""
    return batch.new_ones((), dtype=torch.bool)


def is_noop(function: Any) -> bool:
    return function is noop_mask or (
        getattr(function, "__name__", None) == "noop_mask"
        and function.__module__ == "torch.nn.attention.flex_attention"
    )


def trace(
    function: Callable[..., Any], device: torch.device, tracer: Callable[..., Trace] = Trace
) -> Trace:
    if not callable(function):
        raise TypeError(f"mask_mod must be a function, but is of type {type(function).__name__}")

    def as_score_mod(score: Value, *positions: Value) -> Value:
        result = function(*positions)
        if isinstance(result, (Value, Tensor, bool)):
            result = score.trace.lift(result)
        if not isinstance(result, Value) or result.dtype != torch.bool:
            found = result.dtype if isinstance(result, Value) else type(result).__name__
            raise TypeError(f"mask_mod must return a bool, with True to attend, but gave {found}")
        return result

    try:
        return tracer(as_score_mod, device)
    except NotImplementedError as error:
        error.args = (str(error).replace("score_mod", "mask_mod"),)
        raise


@functools.lru_cache(256)
def _instructions_read(code: str) -> set[str]:
    instructions = [x.split() for x in code.split(";")]
    return {instructions[int(i)][0] for x in instructions for i in x[2 if x[0] == "load" else 1 :]}


@_private.constant_while_compiling
def _reads(code: str, position: str) -> bool:
    return position in _instructions_read(code)


class Request(NamedTuple):
    """A mask's settings, and what a call asks of it."""

    function: Any
    shape: tuple[int, ...]
    block_size: tuple[int, int]
    device: torch.device
    batch: tuple[int, ...]
    heads: int

    def is_of_lists(self, lists: Flat) -> bool:
        return lists[0] is not None and is_noop(self.function)


def _arguments(request: Request, lists: Flat, traced: Program | Trace | None) -> tuple[Flat, Flat]:
    """The mask has a matrix for each sequence, or head, only if its lists or function need it."""
    *declared, queries, keys = (1, 1, *request.shape)[-4:]
    wanted = (math.prod(request.batch), request.heads)
    if len(request.shape) > 4 or any(x != 1 and x != y for x, y in zip(declared, wanted)):  # noqa: B905
        raise ValueError(
            f"mask is a block mask of shape {request.shape}, but its B and H must each be 1 or "
            f"those of the call, {wanted}"
        )
    check_tensors(lists, LIST_NAMES, 0)
    lists = tuple(
        x if x is None or x.dim() >= rank else x[(None,) * (rank - x.dim())]
        for x, rank in zip(lists, (3, 4, 3, 4), strict=True)
    )
    by_batch, by_head = (
        traced is not None and _reads(traced.code, x) for x in ("sequence", "head")
    )
    for x in lists:
        if x is not None:
            by_batch, by_head = by_batch or x.shape[0] != 1, by_head or x.shape[1] != 1
    batch = request.batch if by_batch else (1,) * len(request.batch)
    shape = (*batch, request.heads if by_head else 1, queries, keys)
    like = torch.empty(0, device=request.device)
    if traced is None:
        return (like, *lists, *_NO_TENSORS), (shape, request.block_size, None, None)
    tensors = (*traced.tensors, *_NO_TENSORS)[:MAX_TENSORS]
    return (like, *lists, *tensors), (shape, request.block_size, traced.code, traced.numbers)


class _Recipe(NamedTuple):
    """The arguments of a build, and all that the host knows of them."""

    tensors: Flat
    options: Flat
    contents: Flat | None  # None if a tensor has no version.
    aliases: Flat  # They keep the addresses in `contents` from being used again.
    watch: Watch
    is_lasting: bool  # While the watch is unchanged, so are the tensors and options.


class _Built(NamedTuple):
    """The last build of a mask with a function, which the mask itself keeps."""

    packed: PackedMask
    recipe: _Recipe
    key: Flat
    epoch: tuple[int, int]
    is_unchecked: bool  # Its buffer may have been too small.

    def __reduce__(self) -> Any:
        return type(None), ()


def _contents(tensors: Flat, options: Flat) -> Flat | None:
    given = [x for x in tensors[1:] if x is not None]
    if any(x.is_inference() for x in given):
        return None
    states = [(x.data_ptr(), _private.version(x), x.shape, x.stride(), x.dtype) for x in given]
    # As text, 0.0 differs from -0.0.
    return tensors[0].device, repr(options), [x is None for x in tensors], states


def _with_function(mask: Any, request: Request, lists: Flat, check: SizeCheck) -> PackedMask:
    device = request.device
    last: _Built | None = getattr(mask, "_rapt_built", None)
    last_bytes = last.packed.bits.numel() if last else 0
    # Nothing orders another stream after the last build, and an error may have been about it.
    stream = _private.current_stream(device.index) if device.type == "cuda" else 0
    epoch, key = (stream, _core.bad_lengths_raised()), (request, *map(id, lists))
    may_keep = not is_capturing(device)
    if last and not (may_keep and last.epoch == epoch and last.recipe.tensors[0].device == device):
        last = None
    if last and last.is_unchecked:
        bits, options = last.packed.bits, last.recipe.options
        if size := _size_to_hold(options[0], _sparse_layout.header(bits)[0], bits, _limit(options)):
            last, last_bytes = None, size

    seems_same = last is not None and last.key == key and last.recipe.watch.is_unchanged()
    if last and seems_same and last.recipe.is_lasting and is_direct(last.recipe.tensors[:1]):
        recipe = last.recipe
    else:
        with ValueReads() as reads:
            traced = trace(request.function, device)
        tensors, options = _arguments(request, lists, traced)
        if not is_direct(tensors):
            return PackedMask(BUILD.dispatch(tensors, options), options[0], (0, 0))
        recipe = _Recipe(
            tensors,
            options,
            _contents(tensors, options),
            tuple(x.detach() for x in tensors if x is not None),
            Watch((request.function, lists)),
            not reads.happened and all(map(operator.is_, traced.tensors, traced.captured)),
        )
        seems_same = last is not None and (
            (seems_same and options == last.recipe.options)
            or (recipe.contents is not None and recipe.contents == last.recipe.contents)
        )

    has_tensors = len(recipe.aliases) > 1
    previous = last.packed.bits if last and has_tensors else None
    if last and not has_tensors and recipe.contents == last.recipe.contents:
        packed, is_unchecked = last.packed, False
    else:
        check = SizeCheck.NOW if check is SizeCheck.IF_CHANGED and not seems_same else check
        arguments = (recipe.tensors, recipe.options, check, last_bytes, has_tensors, previous)
        build = _build_outside_inference if torch.is_inference_mode_enabled() else _build
        bits, is_unchecked = build(*arguments)
        packed = PackedMask(bits, recipe.options[0], (0, 0))
    if may_keep:
        mask._rapt_built = _Built(packed, recipe, key, epoch, is_unchecked)
    return packed


def _check(tensors: Flat, options: Flat) -> None:
    if any(x is not None and x.device != tensors[0].device for x in tensors):
        raise ValueError("a tensor of the block mask is on another device than the call")
    _core.most_block_mask_bytes(tensors, options)


def _in_graph(request: Request, lists: Flat) -> PackedMask | str:
    """Compiled code cannot tell that nothing has changed, so it builds the mask in every run."""
    from rapt import _probe, _trace_compiled

    program = None
    if not request.is_of_lists(lists):
        program = _trace_compiled.try_trace(request.function, request.device, True)
    if isinstance(program, str):
        return program
    tensors, options = _arguments(request, lists, program)
    if reason := _probe.traced_refusal(_check, (tensors, options)):
        return reason
    sparse = request.block_size if program is None else (0, 0)
    return PackedMask(BUILD.call(tensors, options), options[0], sparse)


def _eagerly(
    mask: Any, request: Request, lists: Flat, check: SizeCheck = SizeCheck.IF_CHANGED
) -> PackedMask:
    if not request.is_of_lists(lists):
        return _with_function(mask, request, lists, check)
    tensors, options = _arguments(request, lists, None)
    return PackedMask(BUILD.call(tensors, options), options[0], request.block_size)


def request_of(mask: Any, device: torch.device, batch: tuple[int, ...], heads: int) -> Request:
    return Request(mask.mask_mod, tuple(mask.shape), mask.BLOCK_SIZE, device, batch, heads)


def prepare(
    mask: Any,
    lists: Flat,
    device: torch.device,
    batch: tuple[int, ...],
    heads: int,
    check: SizeCheck = SizeCheck.IF_CHANGED,
) -> PackedMask:
    """The mask as it now is, for a call with these batch axes and query heads."""
    request = request_of(mask, device, batch, heads)
    if not is_dynamo_compiling():
        return _eagerly(mask, request, lists, check)
    from rapt._trace_compiled import outside_graph

    packed = _in_graph(request, lists)
    return (
        outside_graph(packed, _eagerly, mask, request, lists, check)
        if isinstance(packed, str)
        else packed
    )


def try_prepare(request: Request, lists: Flat = NO_LISTS, mask: Any = None) -> PackedMask | str:
    """`prepare`, or the reason why not, for a caller that has another way. It breaks no graph."""
    if is_dynamo_compiling():
        return _in_graph(request, lists)
    try:
        return _eagerly(SimpleNamespace() if mask is None else mask, request, lists)
    except (_core.BadLengthsError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # The function may raise anything when it meets stand-ins.
        return why_not(error)
