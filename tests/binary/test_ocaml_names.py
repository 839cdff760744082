"""OCaml's symbols, against perf's demangler."""

import pytest

from opstore.binary.demangle import demangle_name, demangle_printed_name
from tests.support.binaries import compile_source, read_spin_source
from tests.support.commands import count_by_symbol
from tests.support.programs import capture_output, record_with_perf


def test_names_equal_perfs(tmp_path):
    symbols = ["camlShop__Cart__total_271", "camlStdlib__$40$5e_92", "caml_call_gc"]
    flags = [f"-D{old}={new}" for old, new in zip(("hot", "warm", "cool"), symbols, strict=True)]
    recording = record_with_perf(compile_source(read_spin_source(), tmp_path / "shop", *flags))
    perf_names = capture_output("perf", "script", "-i", recording, "-F", "ip,sym").split()
    expected = {"Shop.Cart.total_271", "Stdlib.@^_92", "caml_call_gc"}
    assert expected <= set(perf_names)
    assert expected <= set(count_by_symbol(recording))


@pytest.mark.parametrize("name", ["caml", "caml_alloc__small", "camlidl__free", "camlInit"])
def test_c_symbols_keep_their_names(name):
    assert demangle_name(name) == demangle_printed_name(name) == name


def test_printed_names_of_ocaml_5_are_demangled():
    assert demangle_printed_name("camlStdlib__List.map_334@plt") == "Stdlib.List.map_334@plt"
