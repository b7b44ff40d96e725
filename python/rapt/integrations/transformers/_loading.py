"""Refuses a model that would not run on Rapt, when it is built or switched.

Transformers accepts any registered name for any model and offers no hook, so this wraps methods of
`PreTrainedModel`. The wrappers leave models alone that never ask for "rapt".
"""

import functools
import inspect
import json
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, logging

from rapt._private import forward_pre_hooks
from rapt.integrations.transformers import _inspection, _latent, _mask, _sparse
from rapt.integrations.transformers._attend import (
    AVERAGES_EMPTY_ROWS,
    IS_CAUSAL_UNUSED,
    LAYER_NAMES,
    weights_request,
)
from rapt.integrations.transformers._name import NAME
from rapt.integrations.transformers._parts import Part, divide

_OWN_ATTENTION = "it has attention code of its own, which never calls a registered function"
_NO_ATTENTION = "none of its layers would call Rapt"
_LOSES_PADDING = "it gives a registered function blocks of keys, but not the padding among them"
_LOSES_CAUSALITY = (
    'its layers are causal, but it masks the future only when given an attention_mask, so "eager" '
    'and "sdpa" disagree on its results'
)
_logger = logging.get_logger("transformers.rapt")


def _refusal(whole: Part, part: Part, reason: str) -> ValueError:
    subject = type(part.root).__name__
    choice: Any = part.default_implementation()
    if part is not whole:
        subject += f", a part of {type(whole.root).__name__},"
        keys = [x for x in whole.config.sub_configs if getattr(whole.config, x) is part.config]
        if keys and whole.reaches_rapt():
            choice = dict.fromkeys(("", *whole.config.sub_configs), NAME) | {keys[0]: choice}
    return ValueError(
        f'{subject} cannot run on attn_implementation="{NAME}": {reason}. '
        f"Use attn_implementation={json.dumps(choice)} instead. rapt.enable() speeds up any model "
        "that calls PyTorch's scaled_dot_product_attention."
    )


def _check(whole: Part, before: dict[int, str]) -> None:
    """Raises, unless every part that asks for Rapt reaches it or can well do without.

    An image or audio encoder with attention code of its own keeps the implementation that it had
    `before`, or else gets its default, so that the rest of the model can run on Rapt.
    """
    parts = list(filter(Part.asks_for_rapt, whole.walk()))
    # By class, so that LongT5's encoder, with its copy of the config, counts with the decoder.
    served = {type(part.config) for part in parts if part.layers()}
    own = [x for x in parts if x.has_only_own_attention() and type(x.config) not in served]
    for part in parts:
        if part.loses_causality():
            raise _refusal(whole, part, _LOSES_CAUSALITY)
        if part.loses_padding():
            raise _refusal(whole, part, _LOSES_PADDING)
    for part in own:
        asked_by_name = part.parent is None or not part.parent.asks_for_rapt()
        if part.reaches_rapt():
            # It makes masks for its parts itself. Grounding DINO's are boolean, and "eager" adds
            # them to the scores. Support for "sdpa" is the sign that both readings agree.
            if part.reads_text() and not getattr(part.root, "_supports_sdpa", False):
                raise _refusal(whole, part, _OWN_ATTENTION)
        elif asked_by_name or part.reads_text():
            raise _refusal(whole, part, _OWN_ATTENTION)
    if not served:
        raise _refusal(whole, whole, _OWN_ATTENTION if own else _NO_ATTENTION)

    for part in own:
        if part.asks_for_rapt() and not part.reaches_rapt():
            kept = before.get(id(part.config), NAME)
            kept = part.default_implementation() if kept == NAME else kept
            part.config._attn_implementation_internal = kept
            _logger.warning(
                f'{type(part.root).__name__} has attention code of its own, and runs on "{kept}".'
            )
    _record(whole)


def _before_forward(model: PreTrainedModel, args: Any, kwargs: dict[str, Any]) -> None:
    requested = kwargs.get("output_attentions")
    requested = model.config.output_attentions if requested is None else requested
    if requested and not weights_request.model:
        weights_request.model = id(model)


def _after_forward(model: PreTrainedModel, args: Any, output: Any) -> None:
    if weights_request.model and weights_request.model == id(model):
        weights_request.model = 0


def _add_hook(layer: nn.Module) -> None:
    """Gives a sparse layer the hook through which `attend` learns what the layer would not say."""
    if _inspection.appends_pool(type(layer)):
        hook, chooser = _sparse.pass_window, "compressor"
    elif _inspection.drops_mask_for_blocks(type(layer)):
        hook, chooser = _sparse.pass_counts, "indexer"
    else:
        return
    if getattr(layer, chooser, True) is not None and hook not in forward_pre_hooks(layer):
        layer.register_forward_pre_hook(hook, with_kwargs=True)


def _record(whole: Part) -> None:
    """Leaves the mask and attention functions what they need to know of this model's code."""
    models = {type(x) for part in whole.walk() for x in part.models()}
    inputs = frozenset().union(*map(_inspection.declared_inputs, models))
    for part in filter(Part.asks_for_rapt, whole.walk()):
        for kind in set(map(type, part.layers())):
            earlier = LAYER_NAMES[kind][0] if kind in LAYER_NAMES else frozenset()
            LAYER_NAMES[kind] = (inputs | earlier, _inspection.names_in_code(kind))
            if part.supports_only_eager() and _inspection.eager_ignores_is_causal(kind):
                IS_CAUSAL_UNUSED.add(kind)
            if _inspection.chooses_blocks_among_padding(kind):
                AVERAGES_EMPTY_ROWS.add(kind)
            _sparse.make_builder_lazy(kind)
            _latent.make_expansion_lazy(kind)
        for layer in part.layers():
            _add_hook(layer)
        for model in part.models() if part.reaches_rapt() else ():
            if _before_forward not in forward_pre_hooks(model):
                model.register_forward_pre_hook(_before_forward, with_kwargs=True)
                model.register_forward_hook(_after_forward, always_call=True)
        # Any enclosing model may make the mask.
        config_classes = {type(x.config) for x in part.lineage()}
        if part.needs_booleans():
            _mask.NEEDS_BOOLEANS.add(type(part.config))
        if part.needs_tensors():
            _mask.NEEDS_TENSORS.update(config_classes)
        if part.has_causal_layers():
            _mask.HAS_CAUSAL_LAYERS.update(config_classes)


def _is_being_built_into_another(model: PreTrainedModel) -> bool:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "__init__":
            owner = frame.f_locals.get("self")
            if isinstance(owner, PreTrainedModel) and owner is not model:
                return True
        frame = frame.f_back
    return False


def _request_for(config: PreTrainedConfig, request: Any) -> Iterator[tuple[PreTrainedConfig, Any]]:
    """Each declared config with what `request` asks of it, which may be None."""
    yield config, request.get("") if isinstance(request, dict) else request
    for name in config.sub_configs:
        if isinstance(inner := getattr(config, name, None), PreTrainedConfig):
            inner_request = request.get(name) if isinstance(request, dict) else request
            yield from _request_for(inner, inner_request)


def _declared(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    return (x for x, _ in _request_for(config, None))


def _asks_for_rapt(model: PreTrainedModel) -> bool:
    return any(x._attn_implementation == NAME for x in _declared(model.config))


def _mentions_rapt(request: Any) -> bool:
    if isinstance(request, dict):
        return any(map(_mentions_rapt, request.values()))
    return request == NAME


def _impose(whole: Part, request: Any) -> None:
    """Carries a change to or from Rapt to the configs that transformers passes over.

    Those belong to models whose source it cannot read or does not trust, or are not declared, like
    the copies that T5 gives its stacks. The latter follow the config around them.
    """
    asked = {id(config): (config, name) for config, name in _request_for(whole.config, request)}
    for part in whole.walk():
        if part.parent is not None:
            asked.setdefault(id(part.config), (part.config, asked[id(part.parent.config)][1]))
    for config, name in asked.values():
        if name is not None and NAME in (name, config._attn_implementation):
            config._attn_implementation_internal = name


def _init(original: Callable[..., None], model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
    """Lets a model that picks its layers from a table be built, so that `_check` can judge it."""
    original(model, *args, **kwargs)
    if _asks_for_rapt(model):
        for table in _inspection.class_tables(type(model)):
            table.setdefault(NAME, table["eager"])


def _post_init(original: Callable[..., None], model: PreTrainedModel) -> None:
    if _asks_for_rapt(model):
        whole = divide(model)
        if _is_being_built_into_another(model):
            _record(whole)
        else:
            if not whole.reaches_rapt():  # RAG declares none of its parts' configs.
                _impose(whole, {"": model.config._attn_implementation})
            _check(whole, {})
    original(model)


def _setstate(original: Callable[..., None], model: PreTrainedModel, state: Any) -> None:
    original(model, state)
    if _asks_for_rapt(model):
        _record(divide(model))


def _switch(
    original: Callable[..., None],
    model: PreTrainedModel,
    attn_implementation: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    whole = divide(model)
    configs = [*_declared(model.config), *(part.config for part in whole.walk())]
    before = {id(config): config._attn_implementation for config in configs}
    if not _mentions_rapt(attn_implementation) and NAME not in before.values():
        original(model, attn_implementation, *args, **kwargs)
        return

    try:
        original(model, attn_implementation, *args, **kwargs)
        _impose(whole, attn_implementation)
        if _mentions_rapt(attn_implementation):
            _check(whole, before)
    except ValueError:
        for config in configs:
            config._attn_implementation_internal = before[id(config)]
        raise


def _wrap(name: str, wrapper: Callable[..., None]) -> None:
    original = getattr(PreTrainedModel, name)

    @functools.wraps(original)
    def method(self: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
        wrapper(original, self, *args, **kwargs)

    setattr(PreTrainedModel, name, method)


def install() -> None:
    _wrap("__init__", _init)
    _wrap("post_init", _post_init)
    _wrap("__setstate__", _setstate)
    _wrap("set_attn_implementation", _switch)
