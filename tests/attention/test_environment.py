"""The variables that restrict a GPU. Each process reads them once, so each case starts its own."""

import pytest
from processes import python

EXPLAIN = """
import torch, rapt
x = torch.zeros(1, 256, 1, 128, dtype=torch.bfloat16, device="cuda")
for head_size in (128, 64):
    try:
        print(rapt.explain(*[x[..., :head_size]] * 3))
    except (ValueError, NotImplementedError) as error:
        print(repr(error))
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("RAPT_CUDA_BACKEND", "portable", "since RAPT_CUDA_BACKEND asks for them"),
        ("RAPT_CUDA_BACKEND", "fast", "RAPT_CUDA_BACKEND is 'fast', but must be 'portable'"),
        ("RAPT_CUDA_SHARED_KB", "99k", "RAPT_CUDA_SHARED_KB is '99k', but must be a number"),
        ("RAPT_CUDA_SHARED_KB", "1", "shared memory for each block, and the GPU has 1024"),
    ],
    ids=["portable", "unknown back end", "not a number", "too small"],
)
def test_every_call_tells_of_a_restriction(name, value, message):
    output = python("-c", EXPLAIN, env={name: value})
    assert output.count(message) == 2, output
