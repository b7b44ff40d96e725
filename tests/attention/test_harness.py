"""The suite's own checks catch the small faults that they exist for."""

import pytest
import torch
from cases import Case, attention, check, for_reference, random_dout
from processes import output_of

from rapt import _core, accuracy, reference

CPU = torch.device("cpu")


def loses_the_last_key(k, v, **arguments):
    return attention(k=k[:, :-1], v=v[:, :-1], **arguments)


def loses_one_row_of_dk(k, **arguments):
    return attention(k=torch.cat([k[:, :200], k[:, 200:201].detach(), k[:, 201:]], 1), **arguments)


def drops_other_entries(dropout_key, **arguments):
    return attention(dropout_key=dropout_key + 1, **arguments)


@pytest.mark.parametrize(
    ("case", "fault", "message"),
    [
        (Case(sq=531), loses_the_last_key, "out: .* wrong"),
        (Case(), loses_one_row_of_dk, r"dk: .* at \[0 \| 200 \| 0-1 \|.*\nright: out, lse, dq, dv"),
        (Case(dropout_p=0.01), drops_other_entries, "out: .* wrong"),
    ],
)
def test_a_small_fault_is_found_and_located(case, fault, message):
    with pytest.raises(pytest.fail.Exception, match=message):
        check(case.arguments(CPU), function=fault)


def test_only_a_small_gradient_is_allowed_the_error_of_eight_draws():
    arguments = Case(sq=20, d=16, sinks=True).arguments(CPU)
    expected = accuracy.expect(for_reference(arguments), random_dout(arguments))
    assert [name for name, x in expected.items() if x.over_all_draws] == ["dsinks"]
    dsinks = expected["dsinks"]
    full = dsinks.over_all_draws()
    assert (dsinks.tolerance < 0.9 * full).all()
    assert (full < 0.1 * dsinks.value.abs().max()).all()
    assert dsinks.mismatch(dsinks.value + 0.9 * full) is None
    assert "2 of [2] wrong" in dsinks.mismatch(dsinks.value + 1.1 * full)


def test_results_are_allocated_through_the_poisoning_hook(monkeypatch):
    poisoning, seen = _core.new_empty_strided, []

    def watching(*arguments, **options):
        tensor = poisoning(*arguments, **options)
        seen.append(bool((tensor.isnan() | (tensor == 0xFF)).all()))
        return tensor

    monkeypatch.setattr(_core, "new_empty_strided", watching)
    results = check(Case(sq=9).arguments(CPU))
    assert len(seen) > len(results)
    assert all(seen)


@pytest.mark.parametrize(
    ("ending", "timeout", "fault"),
    [("exit 3", 60, "ended with status 3"), ("exec sleep 60", 1, "still ran after 1 s")],
)
def test_a_process_that_fails_shows_its_output(ending, timeout, fault):
    with pytest.raises(pytest.fail.Exception, match=f"(?s){fault}.*said.*complained"):
        output_of("sh", "-c", f"echo said; echo complained >&2; {ending}", timeout=timeout)


def test_the_reference_agrees_with_pytorch():
    case = Case(dtype=torch.float64, h=4, hk=2, sq=9, sk=12, bias="hqk", layout="bhsd")
    q, k, v, bias = map(case.arguments(CPU).get, ["q", "k", "v", "bias"])
    hidden = torch.ones(9, 12, dtype=torch.bool).triu(4)
    out, _ = reference.attention(q, k, v, layout="bhsd", bias=bias, causal=True)
    theirs = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, bias.masked_fill(hidden, -torch.inf), enable_gqa=True
    )
    torch.testing.assert_close(out, theirs, rtol=0, atol=1e-13)
