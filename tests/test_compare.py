"""What tools/compare counts as a difference."""

from pathlib import Path

import pytest
from compare.calls import compare_records
from compare.compiler import headers_of, instructions
from compare.sass import Listing, describe, unmatched
from compare.trees import mirror

RECORD = """problem\tseed 0 on sm_90
call\tattention forward: causal=1
result\tworkspace_bytes=256
launch\trapt_copy grid=2,1,1 configuration=2, parameters=q+0,7,workspace+80,
launch\trapt_main grid=9,1,1 configuration=5,6, parameters=workspace+80,out+0,
"""
COPY, MAIN = RECORD.splitlines(keepends=True)[3:]
LISTING = """
{name}:
        /*0000*/               @P0 BRA `(.L_x_{label}) ;
        /*0010*/                   CALL.REL.NOINC `(${name}$helper) ;
.L_x_{label}:
        /*0020*/                   {last} ;
${name}$helper:
        /*0030*/                   RET.REL.NODEC R4 `({name}) ;
"""


def differences(record, *ignored):
    return [x.split(", in ")[0] for x in compare_records(RECORD, record, ignored).differences]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("", "", []),
        ("grid=9", "grid=8", ["rapt_main: grid"]),
        ("rapt_main", "rapt_other", ["rapt_main: entry"]),
        ("bytes=256", "bytes=512", ["attention forward: workspace_bytes"]),
        ("q+0,7", "7,q+0", ["rapt_copy: parameters"]),
        ("q+0,7", "k+0,7", ["rapt_copy: addresses", "rapt_copy: parameters"]),
        (COPY, "", ["attention forward: -rapt_copy"]),
        (COPY + MAIN, MAIN + COPY, ["attention forward: order"]),
        (RECORD.split("\n", 1)[1], "error\trefused\n", ["attention forward became an error"]),
    ],
)
def test_each_change_to_a_record_is_named(old, new, expected):
    assert differences(RECORD.replace(old, new)) == expected


def test_an_ignored_field_hides_no_other():
    changed = RECORD.replace("q+0,7", "k+0,8")
    assert differences(changed, "parameters") == ["rapt_copy: addresses"]


def test_instructions_keep_no_name_but_keep_where_branches_lead():
    def text(name="old", label=0, last="EXIT"):
        return instructions(LISTING.format(name=name, label=label, last=last))

    assert text() == "@P0 BRA line 3\nCALL.REL.NOINC line 4\nEXIT\nRET.REL.NODEC R4 line 1\n"
    assert text("new", 7) == text() != text(last="NOP")


def test_kernels_match_by_instructions_then_by_name_then_in_order():
    def listings(*pairs):
        return [Listing(entry, Path(entry), text) for entry, text in pairs]

    old = listings(("a", "1"), ("b", "2"), ("c", "3"), ("d", "4"))
    new = listings(("x", "9"), ("c", "8"), ("renamed", "1"))
    pairs = [[x and x.entry for x in pair] for pair in unmatched(old, new)]
    assert pairs == [["c", "c"], ["b", "x"], ["d", None]]


def test_moved_parameters_are_told_from_other_changes():
    def change(text):
        return describe(Listing("k", Path(), "LDC R1, c[0x0][0x210]\n"), Listing("k", Path(), text))

    assert "only the offsets" in change("LDC R1, c[0x0][0x218]\n")
    assert "1 -> 1 instructions" in change("LDC R2, c[0x0][0x218]\n")


def test_a_kernel_depends_on_the_files_that_it_reaches():
    files = {"src/a.cu": b'#include "b.hpp"', "src/b.hpp": b'#include "a.cu"', "src/c.hpp": b""}
    assert [name for name, _ in headers_of(b'#include "a.cu"', files)] == ["a.cu", "b.hpp"]


def test_mirroring_leaves_unchanged_files_alone(tmp_path):
    mirror({"same": b"1", "in/changed": b"2", "gone": b"3"}, tmp_path)
    written = (tmp_path / "same").stat().st_mtime_ns
    mirror({"same": b"1", "in/changed": b"4"}, tmp_path)
    assert {x.name: x.read_bytes() for x in tmp_path.rglob("*") if x.is_file()} == {
        "same": b"1",
        "changed": b"4",
    }
    assert (tmp_path / "same").stat().st_mtime_ns == written
