"""Architectures of the transformers library at small random sizes, each with a batch that it takes."""

import torch
import transformers as T

TEXT = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
BERT = TEXT | {"intermediate_size": 24}
LLAMA = BERT | {"num_key_value_heads": 1, "head_dim": 8, "pad_token_id": 0}
VIT = BERT | {"image_size": 16, "patch_size": 4}
BART = {"vocab_size": 50, "d_model": 16} | {
    f"{side}_{name}": n
    for side in ("encoder", "decoder")
    for name, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 24))
}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}


def text():
    mask = torch.arange(7) < torch.tensor([[7], [4], [6]])
    return {"input_ids": torch.randint(3, 50, (3, 7)), "attention_mask": mask.long()}


def translation():
    return text() | {"decoder_input_ids": torch.randint(3, 50, (3, 5))}


def images(side=16):
    return {"pixel_values": torch.randn(3, 3, side, side)}


def sound():
    return {"input_values": torch.randn(3, 200)}


def speech():
    return {"input_features": torch.randn(3, 6, 20), "decoder_input_ids": torch.randint(3, 50, (3, 5))}


TOKENS = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)
WAVES = {"conv_dim": [8, 8], "conv_stride": [5, 2], "conv_kernel": [10, 3], "num_conv_pos_embeddings": 8}
ARCHITECTURES = {
    "BertForSequenceClassification": (BERT, text),
    "RobertaForMaskedLM": (BERT, text),
    "DistilBertForQuestionAnswering": (
        {"vocab_size": 50, "dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 24},
        text,
    ),
    "AlbertModel": (BERT | {"embedding_size": 8, "num_hidden_layers": 2}, text),
    "ElectraForTokenClassification": (BERT | {"embedding_size": 8}, text),
    "MPNetModel": (BERT, text),
    "DebertaV2Model": (
        BERT | {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "position_buckets": 4},
        text,
    ),
    "GPT2LMHeadModel": ({"vocab_size": 50, "n_embd": 16, "n_layer": 1, "n_head": 2} | TOKENS, text),
    "LlamaForCausalLM": (LLAMA, text),
    "Qwen2ForSequenceClassification": (LLAMA, text),
    "GemmaForCausalLM": (LLAMA, text),
    "GPTNeoXForCausalLM": (BERT, text),
    "OPTForCausalLM": (TEXT | {"ffn_dim": 24, "word_embed_proj_dim": 16}, text),
    "T5ForConditionalGeneration": (
        {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2},
        translation,
    ),
    "BartForConditionalGeneration": (BART, translation),
    "ViTForImageClassification": (VIT, images),
    "Dinov2Model": (VIT, images),
    "SwinForImageClassification": (
        {
            "image_size": 16,
            "patch_size": 2,
            "embed_dim": 8,
            "depths": [2, 1],
            "num_heads": [2, 2],
            "window_size": 4,
        },
        images,
    ),
    "ResNetForImageClassification": (STAGES | {"embedding_size": 8}, images),
    "ConvNextForImageClassification": (STAGES | {"num_stages": 2}, images),
    "MobileNetV2ForImageClassification": (
        {"image_size": 32, "depth_multiplier": 0.1, "finegrained_output": False},
        lambda: images(64),
    ),
    "Wav2Vec2ForCTC": (
        BERT | WAVES | {"num_conv_pos_embedding_groups": 2, "mask_time_prob": 0.0, "layerdrop": 0.0},
        sound,
    ),
    "WhisperForConditionalGeneration": (
        BART | TOKENS | {"num_mel_bins": 6, "max_source_positions": 10, "begin_suppress_tokens": None},
        speech,
    ),
}


def build(name, table=ARCHITECTURES):
    """Without dropout, since two libraries draw different masks."""
    torch.manual_seed(0)
    kind, (options, batch) = getattr(T, name), table[name]
    config = kind.config_class(**options)
    for key, value in config.to_dict().items():
        if isinstance(value, float) and ("drop" in key):
            setattr(config, key, 0.0)
    return kind(config), batch()
