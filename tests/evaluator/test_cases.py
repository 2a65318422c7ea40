import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import submission
from mxfp4_mm._evaluator.cases import (
    Case,
    CaseError,
    official_tests,
    parse_shape,
    ragged_tests,
    read_cases,
)
from tests.kernels.support import is_cpp

TWO_CASES = [Case(4, 2880, 512, 4565), Case(16, 64, 128, 7)]


@pytest.mark.parametrize(
    "text",
    [
        "m: 4; n: 2880; k: 512; seed: 4565\nm: 16; n: 64; k: 128; seed: 7\n",
        "\ufeffm: 4; n: 2880; k: 512; seed: 4565\r\nm: 16; n: 64; k: 128; seed: 7",
        "m: 4; n: 2880; k: 512; seed: 4565\rm: 16; n: 64; k: 128; seed: 7\r",
        "\n# m: 1\nm:4;n:2880;k:512;seed:4565 # a; b\n \n// c\nm: 16; n: 64; k: 128; seed: 7 // d",
        " M : 4 ;\tN: 2880; K:\xa0512; SEED: 4565;\n;;;\nSeed: 7; k: 128; n: 64; m: 16 ; ",
        "m=4, n=2880, k=512, seed=4565,\nm = +16; n=64, k: 128, seed=07",
    ],
    ids=["official", "bom-crlf", "cr", "comments", "case-spaces-order", "commas-equals"],
)
def test_files_as_people_write_them_give_the_same_cases(tmp_path, text):
    path = tmp_path / "cases.txt"
    path.write_bytes(text.encode())
    assert read_cases(path) == TWO_CASES


def test_a_missing_seed_is_zero(tmp_path):
    path = tmp_path / "cases.txt"
    path.write_text("m: 0; n: 16; k: 64")
    assert read_cases(path) == [Case(0, 16, 64, 0)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("m: 1,024; n: 64; k: 64", "'024' is not one 'key: value'"),
        ("m: 4 n: 64 k: 64", "is not one 'key: value'"),
        ("m: 4.0; n: 64; k: 64", "m is '4.0'; it must be a whole number"),
        ("m: ; n: 64; k: 64", "m is ''"),
        (f"m: {'9' * 5000}; n: 64; k: 64", "up to 20 digits"),
        ("m: 4; n: 64; k: 64; sed: 1", "unknown key 'sed'"),
        ("m: 4; n: 64; k: 64; M: 8", "m is given twice"),
        ("m: 4", "no value for n, k"),
        ("m: -1; n: 64; k: 64", "m is -1; it must be 0 or more"),
        ("m: 4; n: 24; k: 64", "is 24 x 64; it must have n a positive multiple of 16"),
        ("m: 4; n: 0; k: 64", "is 0 x 64"),
        ("m: 4; n: 64; k: 96", "is 64 x 96; it must have"),
        ("\x1b[2Jm: 4; n: 64; k: 64", r"unknown key '\x1b[2jm'"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_line_exits_113_with_its_file_line_and_cause(tmp_path, evaluate, line, cause):
    path = tmp_path / "cases.txt"
    path.write_text(f"m: 4; n: 64; k: 64\n\n{line}\n")
    run = evaluate("test", path, service=True)
    assert (run.status, run.out, run.protocol) == (113, "", "")
    assert run.err.startswith(f"error: {path}:3: ")
    assert cause in run.err


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"# nothing\n", "no cases"),
        ("m: 4; n: 64; k: 64".encode("utf-16"), "save it as UTF-8"),
        (b"\n" * 1_000_001, "longer than the limit"),
    ],
    ids=["missing", "empty", "utf-16", "huge"],
)
def test_a_bad_file_exits_113(tmp_path, evaluate, content, cause):
    path = tmp_path / "cases.txt"
    if content:
        path.write_bytes(content)
    run = evaluate("test", path)
    assert run.status == 113
    assert f"{path}: " in run.err
    assert cause in run.err


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*"mnk:=;,#\n -", "seed", "64"]) | st.text(max_size=2)))
def test_any_text_gives_cases_or_a_message(tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "any.txt"
    path.write_text("m: 1; n: 16; k: 64\n" + "".join(pieces))
    try:
        assert read_cases(path)[0] == Case(1, 16, 64)
    except CaseError as error:
        assert str(error).startswith(f"{path}:")
        assert str(error).isprintable()


def test_a_case_too_large_for_memory_is_refused_before_any_case_runs(
    evaluate, write_cases, write_entry
):
    cases = write_cases(4, 10**12)
    run = evaluate("test", cases, "--submission", write_entry("print('imported')"))
    assert (run.status, run.out) == (113, "")
    assert run.err.startswith(f"error: {cases}:2: checking m=1000000000000 n=64 k=128 takes about")


def test_a_shape_past_the_entrys_limit_is_refused_before_an_input_is_made(evaluate):
    run = evaluate("test", "--shape", f"1,16,{2**23}")
    assert (run.status, run.out) == (113, "")
    assert "the entry refuses it: A has k = 8388608" in run.err


@pytest.mark.parametrize(
    "text", ["4,64,128", " 4, 64, 128 ", "4x64x128", "4 64 128", "K=128,m=4,n=64"]
)
def test_a_shape_may_be_typed_in_several_ways(text):
    assert parse_shape(text) == Case(4, 64, 128)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("4,64", "three sizes"), ("4,64,1.5", "whole number"), ("4,60,128", "multiple of 16")],
)
def test_a_bad_shape_is_named(text, cause):
    with pytest.raises(CaseError, match=f"--shape {text}: .*{cause}"):
        parse_shape(text)


def test_the_ragged_cases_reach_every_kernel_of_ours():
    plans = set()
    for case in ragged_tests():
        assert all((case.m % 16, case.n % 32, case.k % 128))
        plans |= set(submission.candidates("gfx950", case.m, case.n, case.k))
    kernels = {
        (it.rows, it.k_tiles, it.b_policy, "Polled" if it.splits > 1 else "Unsplit")
        for it in filter(is_cpp, plans)
    }
    assert kernels == set(submission._HIP_KERNELS)

    def triton_tiles(plans):
        return {(it.gluon, it.rows, it.columns, it.depth) for it in plans if not is_cpp(it)}

    sizes = itertools.product([1, 16, 32, 256, 4096], [64, 8192], [512, 4096])
    offered = (plan for shape in sizes for plan in submission.candidates("gfx950", *shape))
    assert triton_tiles(plans) == triton_tiles(offered)


def test_the_default_tests_add_the_route_that_the_official_ones_miss():
    cases = official_tests()
    assert [case.m <= 32 and case.k == 512 for case in cases] == [False] * 4 + [True]
