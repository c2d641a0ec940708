"""Blocks and parts of real architectures, found without knowing their classes."""

import pytest
import torch
import transformers
from torch import nn

from trainvitals.demo import Transformer
from trainvitals.layouts.survey import Declared, survey
from trainvitals.structure.blocks import find_blocks

SMALL = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4}


def found(model):
    blocks = find_blocks(survey(model, Declared()).tree)
    return {
        block.node.name: [part.name[len(block.node.name) + 1 :] for part in block.parts] for block in blocks
    }


def published(kind, **options):
    with torch.device("meta"):
        return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **options))


@pytest.mark.parametrize(
    ("kind", "stack", "parts"),
    [
        ("gpt2", "h", ["attn", "mlp"]),
        ("llama", "layers", ["self_attn", "mlp"]),
        ("mixtral", "layers", ["self_attn", "mlp"]),
        ("qwen2_moe", "layers", ["self_attn", "mlp"]),
        ("gpt_neox", "layers", ["attention", "mlp"]),
        ("opt", "decoder.layers", ["self_attn", "fc2"]),
        ("bert", "encoder.layer", ["attention", "output"]),
    ],
)
def test_published_transformers(kind, stack, parts):
    assert found(published(kind, **SMALL)) == {f"{stack}.{index}": parts for index in range(2)}


def test_encoder_and_decoder():
    blocks = found(published("t5", num_layers=1, num_decoder_layers=1))
    assert blocks == {
        "encoder.block.0": ["layer.0", "layer.1"],
        "decoder.block.0": ["layer.0", "layer.1", "layer.2"],
    }


@pytest.mark.parametrize(("kind", "count"), [("resnet", 4), ("swin", 4), ("convnext", 4)])
def test_stages_are_not_blocks(kind, count):
    sizes = {"num_heads": [3, 6]} if kind == "swin" else {"hidden_sizes": [16, 32], "num_stages": 2}
    blocks = found(published(kind, depths=[2, 2], **sizes))
    assert len(blocks) == count, blocks


def test_torchs_own_encoder():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)
    assert found(model) == {"layers.0": ["self_attn", "linear2"]}


def test_blocks_in_a_sequential_and_in_plain_attributes():
    model = Transformer()
    assert found(model) == {f"layers.{index}": ["attn", "mlp"] for index in range(4)}
    flat = nn.Sequential(model.embed, model.layers[0], model.norm, model.head)
    assert found(flat) == {"1": ["attn", "mlp"]}
