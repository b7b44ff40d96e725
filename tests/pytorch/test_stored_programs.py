"""What earlier versions saved still loads, and means what it meant."""

import pytest
import torch
from stored_programs import PROGRAMS, STORED
from support import assert_near, with_gradients

from rapt.compat.apex.layer_norm import FastLayerNorm


def stored(pattern):
    paths = sorted(STORED.glob(f"*/{pattern}"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda x: f"{x.parent.name}-{x.stem}")


@stored("*.pt2")
@pytest.mark.filterwarnings("ignore:v_cache is a slice")
def test_a_stored_program_gives_the_results_of_its_function(path):
    function, make_inputs = PROGRAMS[path.stem]
    program = torch.export.load(path)
    found = []
    for run in (function, program.module(), program.run_decompositions().module()):
        torch.manual_seed(0)
        inputs = make_inputs()
        found.append([x.float() for x in (*run(*inputs), *inputs)])  # Some inputs are caches.
        assert_near(found[-1], found[0])


@stored("every_option.pt2")
@pytest.mark.parametrize("learned_slopes", [False, True])
def test_a_stored_program_has_gradients(path, learned_slopes):
    function, make_inputs = PROGRAMS[path.stem]
    inputs = make_inputs()
    inputs[6].requires_grad_(learned_slopes)
    module = torch.export.load(path).module()
    expected = with_gradients(lambda *x: function(*x)[0], *inputs)
    assert_near(with_gradients(lambda *x: module(*x)[0], *inputs), expected)


@stored("fast_layer_norm.pt")
def test_a_stored_state_dict_loads(path):
    module, x = FastLayerNorm(6), torch.randn(3, 6)
    module.load_state_dict(torch.load(path))
    expected = torch.nn.functional.layer_norm(x, (6,)) * torch.arange(1, 7) - torch.arange(6)
    assert_near(module(x), expected)
