"""`install()`: the stand-ins answer to the originals' names, and leave real packages alone."""

import importlib
import importlib.metadata
import importlib.util
import sys

import pytest
from installing import temporary_installs

import rapt.compat.flash_attn
import rapt.compat.flash_mla
import rapt.compat.xformers
from rapt.compat.flash_attn import install

MODULES = [
    "flash_attn",
    "flash_attn.bert_padding",
    "flash_attn.cute",
    "flash_attn.cute.interface",
    "flash_attn.flash_attn_interface",
    "flash_attn.layers.rotary",
    "flash_attn.losses.cross_entropy",
    "flash_attn.ops.rms_norm",
    "flash_attn.ops.triton.layer_norm",
    "flash_attn_interface",
    "flash_mla",
    "flash_mla.flash_mla_interface",
    "xformers.ops.fmha.attn_bias",
]


@pytest.fixture(autouse=True)
def _temporary():
    with temporary_installs():
        yield


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Writes files into a folder of packages."""
    monkeypatch.syspath_prepend(tmp_path)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        importlib.invalidate_caches()

    return write


REAL = {
    "flash_attn/__init__.py": "IS_REAL = True",
    "flash_attn/bert_padding.py": "IS_REAL = True",
    "flash_attn-2.7.0.dist-info/METADATA": "Name: flash_attn\nVersion: 2.7.0\n",
}


def test_importing_a_stand_in_installs_nothing():
    assert importlib.util.find_spec("flash_attn") is None
    assert importlib.util.find_spec("flash_mla") is None
    assert importlib.util.find_spec("xformers") is None


def test_each_name_gives_rapts_own_module():
    assert install() == install() == ["flash_attn", "flash_attn_interface", "flash_attn_3"]
    assert rapt.compat.xformers.install() == ["xformers"]
    assert rapt.compat.flash_mla.install() == ["flash_mla"]
    for name in MODULES:
        assert importlib.util.find_spec(name) is not None
        assert importlib.import_module(name) is sys.modules[f"rapt.compat.{name}"]
        assert sys.modules[name].__spec__.name == f"rapt.compat.{name}"
    version_3 = importlib.import_module("flash_attn_3.flash_attn_interface")
    assert version_3 is sys.modules["flash_attn_interface"]
    assert importlib.util.find_spec("flash_attn_3._C") is None
    with pytest.raises(ModuleNotFoundError, match=r"flash_attn\.models"):
        importlib.import_module("flash_attn.models")


def test_the_metadata_is_that_of_the_originals(tmp_path):
    install()
    assert importlib.metadata.version("flash_attn") == rapt.compat.flash_attn.__version__
    assert importlib.metadata.version("Flash-Attn-3") == "3.0.0"
    owners = importlib.metadata.packages_distributions()
    assert owners["flash_attn"] == ["flash-attn", "flash-attn-4"]
    assert owners["flash_attn_interface"] == ["flash-attn-3"]
    assert importlib.metadata.entry_points(group="console_scripts")
    assert not [*importlib.metadata.distributions(path=[str(tmp_path)])]


def test_a_real_installation_stays_unless_it_is_to_be_replaced(site):
    site(REAL)
    assert install() == ["flash_attn_interface", "flash_attn_3"]
    assert importlib.import_module("flash_attn.bert_padding").IS_REAL
    assert importlib.metadata.version("flash-attn") == "2.7.0"

    assert "flash_attn" in install(replace=True)
    assert importlib.import_module("flash_attn.bert_padding") is rapt.compat.flash_attn.bert_padding
    assert importlib.metadata.version("flash-attn") == "2.8.3"


def test_so_does_one_that_the_program_brings_later(site):
    install()
    site(REAL)
    assert importlib.import_module("flash_attn.bert_padding").IS_REAL
    assert importlib.metadata.version("flash-attn") == "2.7.0"


def test_a_library_that_needs_the_compiled_extension_sees_no_stand_in(site):
    probe = """
from importlib import metadata, util
FOUND = util.find_spec("flash_attn"), [*metadata.distributions(name="flash-attn")]
"""
    site({"xformers/__init__.py": "", "xformers/ops/fmha/flash.py": probe})
    install()
    stand_in = importlib.import_module("flash_attn")
    assert importlib.import_module("xformers.ops.fmha.flash").FOUND == (None, [])
    assert sys.modules["flash_attn"] is stand_in
    assert importlib.metadata.version("flash-attn")
    assert rapt.compat.xformers.install() == []


def test_bert_padding_passes_on_einops(site):
    site({"einops.py": "rearrange = 'from einops'"})
    known = sys.modules.pop("einops", None)
    try:
        assert rapt.compat.flash_attn.bert_padding.rearrange == "from einops"
    finally:
        sys.modules.pop("einops")
        sys.modules.update({"einops": known} if known else {})
