"""A language model and a tokenizer that the benchmarks' commands can load from a folder."""

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

WORDS = ["pad", "end", *(f"w{number}" for number in range(2, 40))]


def save_model(folder, kind="llama", **settings):
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "pad"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    fast = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="end")
    fast.chat_template = "{% for message in messages %}{{ message.content }} end {% endfor %}"
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "initializer_range": 0.5}
    config = AutoConfig.for_model(kind, vocab_size=len(WORDS), **sizes, **heads, **settings)
    model = AutoModelForCausalLM.from_config(config)
    for part in (fast, model):
        part.save_pretrained(folder)
    return model


def words(generator, count):
    return " ".join(generator.choices(WORDS[9:], k=count))
