"""What loading a model has shown of its code, for the mask and attention functions to consult.

Those are given only a config or a layer, and `torch.compile` could not trace an inspection.
"""

# The config classes of the models that must be given the very tensor of "eager" as their mask.
NEEDS_TENSORS: set[type] = set()

# Those of the models that work only with the boolean tensor of "sdpa".
NEEDS_BOOLEANS: set[type] = set()

# Those of the models with a layer that would be causal if it were given no mask.
HAS_CAUSAL_LAYERS: set[type] = set()

# The layer classes whose `is_causal` is read by no implementation that their model supports. It
# may well be wrong, so only a mask makes them causal.
IS_CAUSAL_UNUSED: set[type] = set()

# For each layer class: the inputs that the models around it declare, and the names in its own
# code, which includes its eager function.
LAYER_NAMES: dict[type, tuple[frozenset[str], frozenset[str]]] = {}
