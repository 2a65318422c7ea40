"""The examples of docs/models.md, run in their order on a tiny model."""

import transformers

from tests.models.support import manuals_examples, quantised, tiny


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = "HuggingFaceTB/SmolLM2-135M-Instruct"  # a folder of that name is taken first
    tiny("llama", intermediate_size=96).save_pretrained(folder)
    letters = {letter: index for index, letter in enumerate("Ġaehilnost")}  # Ġ is a space
    transformers.GPT2Tokenizer(letters, []).save_pretrained(folder)
    names = {}
    for example in manuals_examples()[0]:
        exec(example, names)
    assert all(
        hasattr(layer, "input_rotation") for layer in quantised(names["calibrated"]).values()
    )
    assert len(quantised(names["model"])) == 14
    assert "lora" in repr(names["model"])
    assert not quantised(names["merged"])
    assert (tmp_path / "exported" / "model.safetensors").is_file()
