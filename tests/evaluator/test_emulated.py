import re

# A right answer from torch, which a Triton kernel then copies `launches` times.
COPYING_ENTRY = """
    import torch, triton, triton.language as tl

    @triton.jit
    def copy(source, target):
        tl.store(target + tl.arange(0, 256), tl.load(source + tl.arange(0, 256)))

    def custom_kernel(data: input_t) -> output_t:
        right = ref_kernel(data)
        c = torch.empty_like(right)
        for _ in range({launches}):
            copy[(1,)](right, {target})
        return c
"""


def copying(launches=1, target="c"):
    return COPYING_ENTRY.format(launches=launches, target=target)


def test_our_entry_gets_a_line_of_counts_with_its_plan_and_no_time(evaluate, write_cases):
    run = evaluate("benchmark", write_cases(4, k=512), "--emulate")
    assert (run.status, run.err) == (0, "")
    chip, _, line, geomean, verdict = run.out.splitlines()
    assert "emulated on the CPU" in chip
    instructions = re.search(r"([\d,]+) instr/CU +launches 1 .* C\+\+ split-K", line)[1]
    assert geomean.startswith(f"geomean: {instructions} instructions on the busiest CU")
    assert verdict == "passed: 1 of 1 cases, emulated"
    assert not re.search(r"\bus\b|GB/s", run.out)


def test_profile_gives_the_detail_of_one_call(evaluate, write_cases, write_entry):
    run = evaluate("profile", write_cases(4), "--submission", write_entry(copying()), "--emulate")
    assert run.status == 0
    assert run.out.count("\n    copy\n") == 1
    assert "512 bytes; 0 read, 512 written" in run.out


def test_a_kernel_that_writes_an_input_fails(evaluate, write_cases, write_entry):
    entry = write_entry(copying(target="data[0]"))
    run = evaluate("test", write_cases(4), "--submission", entry, "--emulate")
    assert run.status == 112
    assert "KernelFault: write to an input" in run.out
    assert re.search(r"\bA\b", run.out)


def test_leaderboard_checks_a_new_input(evaluate, write_cases, write_entry):
    entry = write_entry("""
        saved = []
        def custom_kernel(data):
            saved.append(ref_kernel(data))
            return saved[0]
    """)
    run = evaluate("leaderboard", write_cases(4), "--submission", entry, "--emulate")
    assert run.status == 112
    assert "outputs are wrong" in run.out


def test_compare_gives_the_ratio_of_counts_and_names_the_entry_that_fails(
    evaluate, write_cases, write_entry
):
    a = write_entry(copying(), name="a.py")
    b = write_entry(copying("3 if len(c) == 4 else 0"), name="b.py")
    run = evaluate("compare", a, b, write_cases(4), "--emulate")
    assert run.status == 0
    assert "\ngeomean: B/A 3.000\n" in run.out
    a.write_text(a.read_text() + "custom_kernel = ref_kernel\n")
    run = evaluate("compare", a, b, write_cases(1, 4), "--emulate")
    assert run.status == 112
    assert re.search(rf"m=1 .* FAIL  {b}\n +64 of 64 outputs are wrong", run.out)
    assert re.search(r"m=4 .* A +0 .* B/A undefined", run.out)
