"""Runs other programs for a test, which shows all their output if they fail."""

import os
import subprocess
import sys

import pytest


def output_of(*command, env=None, stdin="", status=0, timeout=900):
    """What the command prints, once it has ended with `status`.

    That is its standard output, or its error output if `status` is not 0. `env` adds to the
    environment.
    """
    # With the fault handler, a Python that dies of a signal says where it was.
    env = os.environ | {"PYTHONFAULTHANDLER": "1"} | (env or {})
    try:
        ran = subprocess.run(
            command, env=env, input=stdin.encode(), capture_output=True, timeout=timeout
        )
        fault = ran.returncode != status and f"ended with status {ran.returncode}, not {status}"
    except subprocess.TimeoutExpired as expired:
        ran, fault = expired, f"still ran after {timeout} s"
    out, error = ((x or b"").decode(errors="replace") for x in (ran.stdout, ran.stderr))
    if fault:
        pytest.fail(f"{command[0]} {fault}\n-- stdout\n{out}\n-- stderr\n{error}")
    return error if status else out


def python(*arguments, **options):
    """`output_of` this interpreter."""
    return output_of(sys.executable, *arguments, **options)
