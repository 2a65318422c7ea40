"""The two benchmarks of whole models, at a tiny size."""

import math
import re

import pytest
import torch
import transformers

from bench import decode, perplexity
from tests.models.support import CHECKPOINTS, INPUT_IDS, QUARK, tiny


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny("gpt2").save_pretrained(folder)
    vocabulary = {"Ċ": 0, "Ġ": 1, "a": 2, "b": 3, "<|endoftext|>": 4}  # Ċ is \n, and Ġ a space
    transformers.GPT2Tokenizer(vocabulary, []).save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    for module in (decode, perplexity):
        monkeypatch.setattr(module, "DEVICE", torch.device("cpu"))
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def test_perplexity_agrees_with_transformers_own_loss():
    model, windows = tiny("llama"), torch.cat([INPUT_IDS, INPUT_IDS.flip(1)])
    expected = math.exp(model(windows, labels=windows).loss.item())
    assert perplexity.perplexity(model, windows) == pytest.approx(expected, rel=1e-3)


def test_a_text_saved_on_windows_gives_the_same_three_figures(folder, tmp_path, capsys):
    outputs, file = set(), tmp_path / "text.txt"
    for encoding, newline in (("utf-8", "\n"), ("utf-8-sig", "\r\n")):
        file.write_text("ab ba\n" * 6, encoding=encoding, newline=newline)
        perplexity.main([str(file), f"--model={folder}", "--length=16"])
        outputs.add(capsys.readouterr().out)
    (output,) = outputs
    assert "on 2 x 16 tokens" in output
    figures = dict(re.findall(r"^(\w+) +([\d.]+)$", output, re.MULTILINE))
    assert list(figures) == ["bf16", "W4A4", "W4A16"]
    assert len(set(figures.values())) == 3


def test_a_calibration_text_adds_two_figures(folder, tmp_path, capsys):
    (file := tmp_path / "text.txt").write_text("ab ba\n" * 12)
    perplexity.main([str(file), f"--model={folder}", "--length=16", f"--calibration={file}"])
    found = re.findall(r"(\w+) +[\d.]+  calibrated on 64 tokens", capsys.readouterr().out)
    assert found == ["W4A4", "W4A16"]


@pytest.mark.parametrize(
    ("content", "option", "message"),
    [
        (b"ab", "--length=16", "has 2 tokens, fewer than --length"),
        ("ab".encode("utf-16"), "--length=2", "as UTF-8 text"),
        (b"ab", "--length=65", "takes only 64 tokens"),
        (b"ab", "--windows=0", "at least 1"),
        (b"ab", f"--model={CHECKPOINTS / QUARK}", "is quantised already"),
    ],
)
def test_bad_input_to_perplexity_is_named(folder, tmp_path, capsys, content, option, message):
    (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(SystemExit, match="2"):
        perplexity.main([str(tmp_path / "text.txt"), f"--model={folder}", option])
    assert message in capsys.readouterr().err


@torch.no_grad()
def test_the_timed_step_is_the_models_last_step_every_time():
    model = tiny("llama", torch.float32)
    torch.manual_seed(1)
    expected = model(torch.randint(96, (2, 9))).logits[:, -1:]
    torch.manual_seed(1)
    step = decode.decode_step(model, batch=2, context=9)
    for _ in range(2):
        torch.testing.assert_close(step(), expected)


def test_decode_times_each_recipe_at_each_batch(monkeypatch, capsys):
    small = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 96}
    monkeypatch.setitem(decode.SHAPES, "Llama-3.2-1B", decode.LlamaConfig(**small))
    decode.main(["--batch", "1", "2", "--context=4"])
    rows = re.findall(r"batch (\d) +(\w+) +[\d.]+ ms", capsys.readouterr().out)
    assert rows == [(batch, name) for batch in "12" for name in ("bf16", "W4A4", "W4A16")]
