"""Writes tiny random checkpoints under the given folder."""

import json
import re
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

HIDDEN, VOCABULARY, HEADS = 128, 256, 2
LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": HIDDEN,
    "num_hidden_layers": 2,
    "num_attention_heads": HEADS,
    "num_key_value_heads": HEADS,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "hidden_act": "silu",
    "torch_dtype": "float32",
    "bos_token_id": 0,
    "eos_token_id": 1,
    "tie_word_embeddings": False,
}


def random(*shape):
    """Large enough that the next token depends on the context, and so varies."""
    return torch.randn(*shape) * 0.2


def layer(prefix):
    matrices = [f"self_attn.{name}_proj" for name in "qkvo"] + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
    weights = {f"{prefix}{name}.weight": random(HIDDEN, HIDDEN) for name in matrices}
    return weights | {f"{prefix}{name}_layernorm.weight": torch.ones(HIDDEN) for name in ("input", "post_attention")}


def write(folder, config, weights=None):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    if weights:
        save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
        (folder / "model.safetensors").chmod(0o644)  # one test serves it under another UID
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, unk_token="w2"))
    words.pre_tokenizer, words.decoder = pre_tokenizers.Whitespace(), decoders.WordPiece()
    words.save(str(folder / "tokenizer.json"))
    special = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "w0", "eos_token": "w1"}
    (folder / "tokenizer_config.json").write_text(json.dumps(special))


def main(root):
    torch.manual_seed(0)
    llama = {name: random(VOCABULARY, HIDDEN) for name in ("model.embed_tokens.weight", "lm_head.weight")}
    llama |= {"model.norm.weight": torch.ones(HIDDEN)} | layer("model.layers.0.") | layer("model.layers.1.")
    write(root / "llama", LLAMA, llama)

    experts = {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral", "torch_dtype": "bfloat16"}
    write(root / "moe", LLAMA | experts | {"num_local_experts": 4, "num_experts_per_tok": 2})

    eagle = layer("layers.0.") | {"fc.weight": random(HIDDEN, 2 * HIDDEN)}
    eagle["embed_tokens.weight"] = llama["model.embed_tokens.weight"]
    del eagle["layers.0.input_layernorm.weight"]
    write(root / "eagle", LLAMA | {"num_hidden_layers": 1}, eagle)

    # MiMo is the one family whose MTP head needs neither experts nor MLA.
    mimo = llama | layer("model.mtp_layers.0.") | {"model.mtp_layers.0.input_proj.weight": random(HIDDEN, 2 * HIDDEN)}
    mimo |= {f"model.mtp_layers.0.{name}_layernorm.weight": torch.ones(HIDDEN) for name in ("token", "hidden", "final")}
    mimo |= {name.replace("weight", "bias"): torch.zeros(HIDDEN) for name in mimo if re.search("[qkv]_proj", name)}
    kind = {"architectures": ["MiMoForCausalLM"], "model_type": "qwen2", "num_nextn_predict_layers": 1}
    write(root / "mimo", LLAMA | kind, mimo)

    medusa = {f"blocks.{head}.layers.0.weight": random(HIDDEN, HIDDEN) for head in range(2)}
    medusa |= {f"lm_heads.{head}.weight": random(VOCABULARY, HIDDEN) for head in range(2)}
    sizes = {"hidden_size": HIDDEN, "vocab_size": VOCABULARY, "num_heads": 2, "num_hidden_layers": 1}
    kind = {"architectures": ["MedusaModel"], "model_type": "medusa", "torch_dtype": "float32"}
    write(root / "medusa", kind | sizes, medusa)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
