"""A small model, tokenizer and settings for scripts that run on a GPU if there is one, and otherwise on the CPU."""

import random
import sys

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast

# On a GPU, TRL's losses would take Triton kernels that the CPU cannot run. Without Triton both run the same code.
sys.modules["triton"] = None
# torchao is used wherever it is installed, and needs Triton once it sees a GPU.
sys.modules["torchao"] = None

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCABULARY = 4096
# The fused optimizer takes no temporaries on either device.
TRAINING = {
    "output_dir": "out",
    "max_steps": 2,
    "bf16": False,
    "optim": "adamw_torch_fused",
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "use_cpu": DEVICE == "cpu",
}
_words = random.Random(0)


def text(words):
    return "".join(f" w{_words.randrange(8, VOCABULARY)}" for _ in range(words))


def tokenizer():
    names = ["<pad>", "<s>", "</s>", "<unk>", *(f"w{number}" for number in range(4, VOCABULARY))]
    words = Tokenizer(models.WordLevel({name: number for number, name in enumerate(names)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", bos_token="<s>", eos_token="</s>")


def llama(**changes):
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 3, "num_attention_heads": 4}
    return LlamaConfig(vocab_size=VOCABULARY, pad_token_id=0, **sizes | changes)
