"""The variables that restrict a GPU. Each process reads them once, so each case forks its own."""

import pytest
from processes import python

EXPLAIN = """
import os, sys, torch
for setting in sys.argv[1:]:
    if os.fork() == 0:
        break
    assert os.wait()[1] == 0
    print("---", flush=True)
else:
    sys.exit()

name, value = setting.split("=")
os.environ[name] = value
import rapt
x = torch.zeros(1, 256, 1, 128, dtype=torch.bfloat16, device="cuda")
for head_size in (128, 64):
    try:
        print(rapt.explain(*[x[..., :head_size]] * 3))
    except (ValueError, NotImplementedError) as error:
        print(repr(error))
"""
MESSAGES = {
    "RAPT_CUDA_BACKEND=portable": "since RAPT_CUDA_BACKEND asks for them",
    "RAPT_CUDA_BACKEND=fast": "RAPT_CUDA_BACKEND is 'fast', but must be 'portable'",
    "RAPT_CUDA_SHARED_KB=99k": "RAPT_CUDA_SHARED_KB is '99k', but must be a number",
    "RAPT_CUDA_SHARED_KB=1": "shared memory for each block, and the GPU has 1024",
}


@pytest.mark.gpu
@pytest.mark.slow
def test_every_call_tells_of_a_restriction():
    *outputs, _ = python("-c", EXPLAIN, *MESSAGES).split("---\n")
    for message, output in zip(MESSAGES.values(), outputs, strict=True):
        assert output.count(message) == 2, output
