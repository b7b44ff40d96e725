"""Judges one architecture: under a switch, it must match "eager" and reach Rapt, or be refused."""

import contextlib
import functools
import sys
import traceback
from dataclasses import dataclass, field
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "pytorch"))  # For `support`.

import scenarios
import tiny_inputs
import tiny_models
import torch
from support import counting_calls
from transformers import PreTrainedConfig, PreTrainedModel

import rapt
from rapt._fuse.classes import own_class
from rapt.integrations.transformers._inspection import uses_interface

OUTCOMES = RIGHT, REFUSED, WRONG, UNBUILT, UNAVAILABLE = (
    "right",
    "refused",
    "wrong",
    "not built",
    "lacking a package",
)
TOLERANCE = 1e-3  # Of a result's largest value, in float32. A wrong pattern is off by about 0.1.


@dataclass
class Verdict:
    outcome: str
    detail: str = ""
    scenarios: list[str] = field(default_factory=list)


class Integration:
    """The switch `attn_implementation="rapt"`. Another needs the same members."""

    implementation = "rapt"

    def is_refusal(self, error):
        return isinstance(error, ValueError) and "Use attn_implementation=" in str(error)

    def turn_on(self, model):
        """Switches a model that was built for "eager"."""
        model.set_attn_implementation(self.implementation)

    @contextlib.contextmanager
    def turned_off(self, model, reference):
        configs = [vars(x).get("config") for x in model.modules()]
        configs = [x for x in configs if isinstance(x, PreTrainedConfig)]
        configs += [getattr(x, name, None) for x in configs for name in x.sub_configs]
        before = [(x, x._attn_implementation) for x in configs if x is not None]
        try:
            for config, _ in before:
                config._attn_implementation_internal = reference
            yield
        finally:
            for config, name in before:
                config._attn_implementation_internal = name


class Fusion(Integration):
    """`rapt.fuse`, which refuses nothing. A model counts as refused if nothing is swapped."""

    @contextlib.contextmanager
    def turned_off(self, model, reference):
        with contextlib.ExitStack() as undo:
            undo.enter_context(super().turned_off(model, reference))
            for module in model.modules():
                undo.callback(setattr, module, "__class__", type(module))
                module.__class__ = own_class(module)
                if hasattr(loss := vars(module).get("_loss_function"), "original"):
                    undo.callback(setattr, module, "loss_function", loss)
                    module.loss_function = loss.original
            yield


class WrongError(Exception):
    pass


def _describe(error):
    place = traceback.extract_tb(error.__traceback__)
    place = next((x for x in reversed(place) if "/models/" in x.filename), place[-1])
    text = " ".join(str(error).split())[:160]
    return f"{type(error).__name__}: {text} ({place.filename.rpartition('/')[2]}:{place.lineno})"


def _difference(actual, expected):
    if [x.shape for x in actual] != [x.shape for x in expected]:
        return f"{len(actual)} results, whose shapes are not those of the {len(expected)} expected"
    for index, (x, y) in enumerate(zip(actual, expected, strict=True)):
        known = y.abs() < 1e30
        if known.any():
            error, largest = (x - y)[known].abs().max(), y[known].abs().max()
            if not error <= TOLERANCE * largest + 1e-6:
                return f"result {index} is off by {error:.2g} in {largest:.2g}"
    return None


def _run(scenario, model, inputs):
    torch.manual_seed(0)  # Some models draw numbers in evaluation too.
    return scenario(model, {name: _copy(x) for name, x in inputs.items()})


def _copy(value):
    return value.clone() if isinstance(value, torch.Tensor) else value


def _accepted_inputs(model, device):
    errors = []
    for inputs in tiny_inputs.candidates(model):
        inputs = {name: x.to(device) if torch.is_tensor(x) else x for name, x in inputs.items()}
        try:
            results = _run(scenarios.outputs, model, inputs)
            if not results or any(x.isnan().any() for x in results):
                raise FloatingPointError("the results are missing or NaN")
            return inputs
        except Exception as error:
            errors.append(error)
    raise errors[0]


def _compare(turned_off, model, inputs):
    """The names of the scenarios in which `model` is right."""
    passed = []
    for scenario in scenarios.SCENARIOS:
        name = scenario.__name__
        with turned_off(), counting_calls() as calls:
            try:
                expected = _run(scenario, model, inputs)
            except Exception:
                continue
        assert not calls, "the reference ran on Rapt"
        try:
            difference = _difference(_run(scenario, model, inputs), expected)
        except Exception as error:
            argument = scenarios.REFUSABLE.get(scenario)
            if not (argument and isinstance(error, ValueError) and argument in str(error)):
                raise WrongError(f"{type(model).__name__}, {name}: {_describe(error)}") from error
            name, difference = f"{name} (refused)", None
        if difference:
            raise WrongError(f"{type(model).__name__}, {name}: {difference}")
        passed.append(name)
    return passed + ["images in text"] * ({"input_ids", "pixel_values"} <= inputs.keys())


def _judge_model(switch, model, device, reference, attends=True):
    """Runs the model, and then each part that its inputs did not reach, such as a vision tower."""
    turned_off = functools.partial(switch.turned_off, model, reference)
    ran, passed, failure = set(), [], None
    parts = [x for x in model.modules() if isinstance(x, PreTrainedModel)]
    layers = [x for x in model.modules() if uses_interface(x)]
    hooks = [x.register_forward_hook(lambda module, *_: ran.add(module)) for x in parts + layers]
    with counting_calls() as calls:
        for part in parts:
            if part in ran:
                continue
            earlier = set(ran)
            try:
                with turned_off():
                    inputs = _accepted_inputs(part, device)
            except Exception as error:
                failure = failure or f"{type(part).__name__}: {_describe(error)}"
                ran.intersection_update(earlier)
                continue
            passed += _compare(turned_off, part, inputs)
    for hook in hooks:
        hook.remove()
    missed = {type(x) for x in layers} - {type(x) for x in ran}
    if model not in ran and (missed or not (calls if attends else passed)):
        return Verdict(UNBUILT, failure, passed)
    if attends and not calls:
        return Verdict(WRONG, f"it is accepted, but never reaches Rapt. {failure or ''}")
    detail = f"not run: {', '.join(sorted(x.__name__ for x in missed))}" if missed else ""
    detail = detail if model in ran else f"through its parts alone. {failure}"
    return Verdict(RIGHT, detail, list(dict.fromkeys(passed)))


def _is_refused(switch, action, *arguments):
    try:
        action(*arguments)
    except Exception as error:
        return switch.is_refusal(error)
    return False


def _judge_class(switch, name, kind, device):
    try:
        config = tiny_models.tiny_config(name, kind)
        switched = tiny_models.build(kind, config, "eager")
    except Exception as error:
        default = (name, kind, switch.implementation)
        if _is_refused(switch, tiny_models.build_without_storage, *default):
            return Verdict(REFUSED)
        return Verdict(UNAVAILABLE if isinstance(error, ImportError) else UNBUILT, _describe(error))

    if isinstance(switch, Fusion):
        return _judge_fused(switch, switched.to(device), device)
    switch_is_refused = _is_refused(switch, switch.turn_on, switched)
    try:
        model = tiny_models.build(kind, config, switch.implementation).to(device)
    except Exception as error:
        if not switch.is_refusal(error):
            return Verdict(WRONG, f"it fails to load: {_describe(error)}")
        return Verdict(REFUSED) if switch_is_refused else Verdict(WRONG, "it can be switched on")
    if _implementations(switched) != _implementations(model):
        return Verdict(WRONG, "switching it on is not the same as loading it")
    return _judge_built(switch, model, device)


def _judge_fused(switch, model, device):
    try:
        pieces = {piece for piece, _ in rapt.fuse(model).swapped}
    except Exception as error:
        return Verdict(WRONG, f"it cannot be fused: {_describe(error)}")
    if not pieces:
        return Verdict(REFUSED)
    before = rapt.report()
    verdict = _judge_built(switch, model, device, "attention" in pieces)
    ran = {name for name, _ in (rapt.report() - before).calls if name.endswith("_forward")}
    verdict.scenarios += [f"with {name.removesuffix('_forward')}" for name in sorted(ran)]
    return verdict


def _judge_built(switch, model, device, attends=True):
    try:
        verdict = _judge_model(switch, model, device, "eager", attends)
        if verdict.outcome == UNBUILT and not verdict.scenarios and model._supports_sdpa:
            second = _judge_model(switch, model, device, "sdpa", attends)
            if second.outcome != UNBUILT:
                second.detail = f'compared with "sdpa", as "eager" fails. {second.detail}'
                return second
        return verdict
    except WrongError as error:
        return Verdict(WRONG, str(error))


def _implementations(model):
    layers = [x for x in model.modules() if uses_interface(x) and hasattr(x, "config")]
    return [x.config._attn_implementation for x in layers]


def judge(name, device="cpu", switch=None):
    """The worst verdict among the architecture's classes, or None if it is only a config."""
    try:
        kinds = tiny_models.model_classes(name)
    except ImportError as error:
        return Verdict(UNAVAILABLE, _describe(error))
    with torch.backends.cudnn.flags(enabled=False):  # It would convolve in TF32.
        found = [_judge_class(switch or Integration(), name, kind, device) for kind in kinds]
    order = (WRONG, UNBUILT, UNAVAILABLE, RIGHT, REFUSED)
    return min(found, key=lambda verdict: order.index(verdict.outcome), default=None)
