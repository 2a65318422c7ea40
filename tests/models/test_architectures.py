"""Tiny models of many architectures, through convert, run, save and load."""

import pytest

from tests.models import architectures

# Each has a parent that does something unusual with its layers, or names that transformers changes.
QUICK = (
    "albert bloom clip deepseek_v3 falcon falcon_mamba gpt_oss llama4_text mobilebert rwkv swinv2 "
    "switch_transformers wavlm xlm"
)
MORE = (
    "afmoe aria_text bamba bart beit bert big_bird biogpt bitnet canine codegen cohere cohere2 "
    "convbert cpmant ctrl data2vec-vision deberta deberta-v2 deit diffllama dinov2 distilbert "
    "doge electra ernie4_5_moe exaone4 flaubert fnet fsmt funnel gemma gemma2 gemma3 gemma3n_text "
    "git glm4 glm4_moe gpt2 gpt_bigcode gpt_neox gptj granite granitemoe hubert hunyuan_v1_moe "
    "idefics3 imagegpt jamba jetmoe layoutlm lfm2 llama llava longformer longt5 m2m_100 mamba "
    "marian minimax mistral mixtral modernbert mpnet mpt nemotron_h nomic_bert olmo2 olmoe opt "
    "paligemma pegasus persimmon phi phi3 phimoe qwen2 qwen2_moe qwen3 qwen3_moe qwen3_next "
    "recurrent_gemma roberta roformer siglip starcoder2 t5 vit whisper xlnet "
)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.* is deprecated")  # in DeBERTa's own code
@pytest.mark.filterwarnings("ignore:Initializing zero-element")  # and in MobileBERT's
@pytest.mark.parametrize(
    "model_type", [*QUICK.split(), *(pytest.param(x, marks=pytest.mark.slow) for x in MORE.split())]
)
def test_it_computes_with_the_rounded_weights_and_comes_back_from_its_folder(model_type):
    assert architectures.check(architectures.build(model_type))
