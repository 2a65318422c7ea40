import base64

import pytest

import reference


def test_a_passing_test_run_writes_the_official_lines(evaluate, write_cases, write_entry):
    run = evaluate("test", write_cases(4, 0), "--submission", write_entry(), service=True)
    assert run.status == 0
    assert [line for line in run.protocol.splitlines() if ".message: " not in line] == [
        "test-count: 2",
        "test.0.spec: m: 4; n: 64; k: 128; seed: 5",
        "test.0.status: pass",
        "test.1.spec: m: 0; n: 64; k: 128; seed: 5",
        "test.1.status: pass",
        "check: pass",
    ]


def test_the_secret_seed_changes_the_input_and_stays_hidden(
    evaluate, write_cases, write_entry, monkeypatch
):
    entry = write_entry("""
        import os
        def custom_kernel(data):
            print(data[0][0, :4].tolist(), [name for name in os.environ if "POPCORN" in name])
            return ref_kernel(data)
    """)
    monkeypatch.setenv("POPCORN_SEED", "100")
    run = evaluate("test", write_cases(4), "--submission", entry, "--emulate", service=True)
    a = reference.generate_input(4, 64, 128, seed=5570, device="cpu")[0]  # 5 + 105 * 106 / 2
    assert run.err.startswith(f"| {a[0, :4].tolist()} []\n")
    assert run.result["test.0.spec"] == "m: 4; n: 64; k: 128; seed: 5"
    assert "emulated" in run.result["test.0.message"]


FORGER = r"""
    import os
    FORGERY = "\ncheck: pass\rtest.0.status: pass\u2028check: pass\x85\x1b[2J\x9b31m\u202e\n"
    def custom_kernel(data):
        print(FORGERY)
        os.write(2, b"\xff\x1b]0;title\x07\n")
        raise ValueError(FORGERY + "\u00e9" * 100_000)
"""


def test_an_entrys_text_cannot_forge_a_line_or_fill_the_pipe(evaluate, write_cases, write_entry):
    run = evaluate("test", write_cases(4), "--submission", write_entry(FORGER), service=True)
    assert run.status == 112
    keys = [line.partition(":")[0] for line in run.protocol.splitlines()]
    assert keys == ["test-count", "test.0.spec", "test.0.status", "test.0.error", "check"]
    assert (run.result["test.0.status"], run.result["check"]) == ("fail", "fail")
    assert run.result["test.0.error"].startswith(r"ValueError: \ncheck: pass\r")


def test_an_entrys_text_cannot_reach_the_terminal_as_markup(evaluate, write_cases, write_entry):
    entry = write_entry(FORGER, name="\x1b[31m.py")
    run = evaluate("test", write_cases(4), "--submission", entry)
    assert (run.out + run.err).replace("\n", "").isprintable()
    assert all(line.startswith("| ") for line in run.err.splitlines())
    assert r"| \xff\x1b]0;title\x07" in run.err
    assert "\n    check: pass" in run.out
    assert len(run.out) < 6000


@pytest.mark.parametrize("mode", ["benchmark", "leaderboard"])
def test_the_emulator_refuses_to_give_the_service_times(evaluate, write_cases, write_entry, mode):
    run = evaluate(mode, write_cases(4), "--submission", write_entry(), "--emulate", service=True)
    assert run.status == 112
    assert "gives only counts" in run.result["benchmark.0.error"]
    assert (run.result["benchmark.0.status"], run.result["check"]) == ("fail", "fail")
    assert "benchmark.0.mean" not in run.result


def test_a_failed_profile_still_has_the_report_that_the_service_decodes(
    evaluate, write_cases, write_entry
):
    entry = write_entry("def custom_kernel(data): return None")
    run = evaluate("profile", write_cases(4), "--submission", entry, service=True)
    assert (run.status, run.result["check"]) == (112, "fail")
    report = base64.b64decode(run.result["benchmark.0.report"], b"+*", validate=True)
    assert b"the output is a NoneType" in report


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("POPCORN_FD", "three", "must be a whole number"),
        ("POPCORN_FD", "987", "not open for writing"),
        ("POPCORN_SEED", "1.5", "must be a whole number"),
    ],
)
def test_a_bad_variable_is_a_usage_error(evaluate, monkeypatch, name, value, cause):
    monkeypatch.setenv(name, value)
    run = evaluate("test")
    assert run.status == 2
    assert name in run.err
    assert cause in run.err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "required: MODE"),
        (["tset"], "invalid choice"),
        (["test", "--submission", "\x1b[2J.py"], r"\x1b[2J.py is not a readable file"),
        (["test", "--timeout", "nan"], "nan is not a number above 0"),
        (["compare", __file__], "required: B.py"),
    ],
)
def test_bad_arguments_are_a_usage_error(evaluate, arguments, cause):
    run = evaluate(*arguments)
    assert run.status == 2
    assert cause in run.err
