"""Divides a model into the parts that each have an attention implementation of their own."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from rapt.integrations.transformers import _inspection
from rapt.integrations.transformers._name import NAME


@dataclass
class Part:
    """The modules that share one config, and so one attention implementation."""

    root: nn.Module
    config: PreTrainedConfig
    parent: "Part | None"
    modules: list[nn.Module] = field(default_factory=list)
    children: "list[Part]" = field(default_factory=list)

    def walk(self) -> "Iterator[Part]":
        yield self
        for child in self.children:
            yield from child.walk()

    def lineage(self) -> "list[Part]":
        return [self, *(self.parent.lineage() if self.parent else ())]

    def layers(self) -> list[nn.Module]:
        """The modules that call the attention function which the config names."""
        return list(filter(_inspection.uses_interface, self.modules))

    def models(self) -> list[PreTrainedModel]:
        return [x for x in self.modules if isinstance(x, PreTrainedModel)]

    def asks_for_rapt(self) -> bool:
        return self.config._attn_implementation == NAME

    def reaches_rapt(self) -> bool:
        return any(part.asks_for_rapt() and part.layers() for part in self.walk())

    def has_only_own_attention(self) -> bool:
        named = (x for x in self.modules if "Attention" in type(x).__name__)
        own = (not any(map(_inspection.uses_interface, x.modules())) for x in named)
        return not self.layers() and any(own)

    def reads_text(self) -> bool:
        return "input_ids" in inspect.signature(self.root.forward).parameters

    def has_causal_layers(self) -> bool:
        return any(getattr(layer, "is_causal", False) for layer in self.layers())

    def supports_only_eager(self) -> bool:
        """Whether no model here, nor any that defines a layer here, supports a fused function."""
        models = [type(x) for part in self.lineage() for x in part.models()]
        models += [
            x
            for kind in set(map(type, self.layers()))
            for x in _inspection.models_in_files_of(kind)
        ]
        return not any(x._supports_sdpa or x._supports_flash_attn for x in models)

    def needs_booleans(self) -> bool:
        """A negation that is right for the mask of "sdpa" turns that of "eager" inside out."""
        negates = any(_inspection.negates_mask(type(x)) for x in self.layers())
        return negates and not self.supports_only_eager()

    def needs_tensors(self) -> bool:
        """Pooling reads the rows of padding. Only an additive mask gives them eager's values."""
        kinds = {x for x in set(map(type, self.modules)) if not _inspection.appends_pool(x)}
        return any(_inspection.tests_for_tensor(x) or _inspection.pools_tokens(x) for x in kinds)

    def loses_padding(self) -> bool:
        """Whether a layer drops its mask, unless that is the counts which a hook can pass on."""
        if not any(_inspection.drops_mask_for_blocks(type(x)) for x in self.layers()):
            return False
        names = (_inspection.names_in_code(type(x)) for x in self.models())
        return not any("create_compression_mask" in x for x in names)

    def loses_causality(self) -> bool:
        return self.has_causal_layers() and any(
            _inspection.masks_only_with_padding(type(x)) for x in self.modules
        )

    def default_implementation(self) -> str:
        """What transformers would choose, unless the layers would run eager code under any name."""
        own = {type(x) for x in self.modules if not _inspection.uses_interface(x)}
        always_eager = any(map(_inspection.has_eager_function, own))
        if always_eager or _inspection.class_tables(type(self.root)):
            return "eager"
        return "sdpa" if getattr(self.root, "_supports_sdpa", False) else "eager"


def divide(model: PreTrainedModel) -> Part:
    def visit(module: nn.Module, part: Part) -> None:
        config = vars(module).get("config")
        if isinstance(config, PreTrainedConfig) and config is not part.config:
            part.children.append(Part(module, config, part))
            part = part.children[-1]
        part.modules.append(module)
        for child in module.children():
            visit(child, part)

    whole = Part(model, model.config, None)
    visit(model, whole)
    return whole
