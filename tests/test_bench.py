"""`rapt bench`: that it checks results and reports them. No test here depends on a speed."""

import json

import pytest
import torch

import rapt
from rapt.bench import Entry, load_suite, measure, runner
from rapt.bench.shape import AttentionShape
from rapt.bench.workload import check_fields, parse_shape
from rapt.cli import main

CPU = torch.device("cpu")


def entry(shape):
    return Entry("custom", shape, shape)


@pytest.mark.parametrize(
    "options",
    [
        "hk=1 sk=350 causal",
        "shortest=9 causal",
        "window=40 bias",
        "mask=padding dropout=0.1",
        "mask=keys bias bias_dtype=float32",
        "mask=documents inference",
    ],
)
def test_rapt_and_pytorch_pass_the_check(options):
    result = measure(entry(f"b=3 h=2 s=300 d=16 dtype=float32 {options}"), CPU, ["sdpa"])
    assert (result.failed, result.unsupported) == ({}, {})
    assert set(result.measured_us["forward"]) == {"rapt", "sdpa"}
    assert ("training" in result.measured_us) == ("inference" not in options)


@pytest.mark.parametrize(
    "options",
    [
        "s=1 sk=300 least_keys=9 page=16 first_key=9",
        "s=300 least_keys=9 causal qscale=8",
        "s=300 sk=333 page=7 window=40 dropout=0.1",
        "s=2 sk=300 cache_dtype=float8_e4m3fn first_key=9",
        "s=300 shortest=9 dtype=float8_e4m3fn first_key=9",
    ],
)
def test_caches_and_fp8_pass_the_check(options):
    result = measure(entry(f"b=3 h=4 hk=2 d=16 {options}"), CPU, ["sdpa"])
    assert (result.failed, list(result.unsupported)) == ({}, ["sdpa"])
    assert set(result.measured_us["forward"]) == {"rapt"}


@pytest.mark.parametrize(
    "shape", ["op=rotary b=2 s=9 h=3 d=16 norm", "op=cross_entropy rows=9 classes=77"]
)
def test_the_rotation_and_the_loss_pass_the_check(shape):
    result = measure(entry(shape), CPU, ["eager"])
    assert (result.failed, result.unsupported) == ({}, {})


def test_a_fused_norm_passes_the_check():
    shape = "op=fused_norm b=2 s=9 width=16 residual=float32 modulated"
    result = measure(entry(shape), CPU, ["eager"])
    assert (result.failed, result.unsupported) == ({}, {})
    assert set(result.measured_us["training"]) == {"rapt", "eager"}


def test_the_first_key_stands_out_by_the_stated_score():
    arguments = AttentionShape(b=2, s=3, sk=40, d=16, page=8, first_key=30).arguments(CPU)
    lse = rapt.attention(**arguments, return_lse=True)[1]
    assert 26 < lse.min() <= lse.max() < 34


def test_a_wrong_result_is_reported_and_earns_no_ratio(monkeypatch):
    attention = rapt.attention
    monkeypatch.setattr(rapt, "attention", lambda **arguments: attention(**arguments, scale=0.3))
    result = measure(entry("s=64 d=16"), CPU, ["sdpa"])
    assert result.failed["rapt"].startswith("out: ")
    assert result.ratio("forward") is None


def test_the_run_goes_on_past_a_bad_shape(tmp_path, capsys):
    path = tmp_path / "results.json"
    shapes = ["--shape", "s=8 d=2000", "--shape", "s=8 d=8 causal=yes", "--shape", "s=8 d=8"]
    assert main(["bench", "--device=cpu", "--peers=sdpa,cudnn", f"--json={path}", *shapes]) == 1
    printed = capsys.readouterr().out
    assert "rapt FAILED: q has head size 2000" in printed
    assert "rapt FAILED: causal is 'yes'" in printed
    assert "cudnn unsupported" in printed
    results = json.loads(path.read_text())
    times = results["shapes"][2]["measured_us"]["forward"]
    assert results["families"]["custom"]["forward"]["mean"] == pytest.approx(
        times["sdpa"] / times["rapt"]
    )


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ("s=8", "d is missing"),
        ("s=8 d=8 causual", "causual is not a field of this shape, which has s, d, b"),
        ("s=8 d=8 page=-1", "page is -1, but must be at least 0"),
        ("s=8 d=8 h=0", "h is 0, but must be at least 1"),
        ("op=norm rows=0 width=4", "rows is 0, but must be at least 1"),
        ("op=norm rows=4 width=x", "width is 'x', but must be of type int"),
        ("op=softmax s=4 sk=0", "sk is 0, but must be at least 1"),
    ],
)
def test_a_slip_in_a_shape_is_named(shape, message):
    assert measure(entry(shape), CPU).failed["rapt"].startswith(message)


def test_numbers_are_written_as_in_python():
    assert parse_shape("dropout=1e-3 first_key=-3") == {"dropout": 0.001, "first_key": -3}


@pytest.mark.parametrize("options", [["nothing"], ["--peers=nobody"], ["--json=no/such/folder"]])
def test_bad_options_stop_before_any_work(options, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--device=cpu", *options])
    assert options[0].rpartition("=")[2] in capsys.readouterr().err


def test_the_faster_of_a_recorded_and_a_measured_peer_counts():
    recorded = {"forward": runner.Recorded("fa3", 100, None, 50)}
    result = runner.Result(Entry("dense", "x", "", recorded), {"forward": {"rapt": 80, "fa2": 160}})
    assert (result.rival("forward"), result.ratio("forward")) == (("fa3*", 100), 1.25)
    result.measured_us["forward"]["fa2"] = 40
    assert (result.rival("forward"), result.ratio("forward")) == (("fa2", 40), 0.5)


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_the_suites_hold_valid_shapes_above_their_floors(kind, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    suite = load_suite(torch.device(kind))
    assert len({x.name for x in suite}) == len(suite) > 0
    for x in suite:
        fields = parse_shape(x.shape)
        if operation := fields.pop("op", None):
            check_fields(fields, runner.OPERATIONS[operation])
            continue
        check_fields(fields, AttentionShape)
        shape = AttentionShape(**fields)
        if x.recorded and not shape.mask:
            flops_per_us = 1600e6 if shape.dtype == "float8_e4m3fn" else 800e6
            least_us = 2 * shape.h * shape.band_area() * (shape.d + shape.dv) / flops_per_us
            assert least_us < x.recorded["forward"].floor_us + 1, x.name


def test_the_tangent_passes_its_check():
    result = measure(entry("op=jvp b=3 h=2 s=300 d=16 causal"), CPU, ["sdpa"])
    assert not result.failed
    assert set(result.measured_us["forward"]) == {"rapt"}
