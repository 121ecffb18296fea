"""A vision model with only its config: the stand-in processor gives the model what it expects."""

import json

import pytest

pytestmark = pytest.mark.stacks

_LAYER = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
_TEXT = _LAYER | {"num_key_value_heads": 2, "head_dim": 32}
_QWEN_TEXT = _TEXT | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}}
_QWEN = {"depth": 1, "hidden_size": 64, "num_heads": 2, "out_hidden_size": 64, "deepstack_visual_indexes": []}
_TILES = {"num_global_layers": 1, "intermediate_layers_indices": [0], "vision_output_dim": 128, "attention_heads": 2}
# The tokens of a 448x448 image, by each family's patches and merging.
_FAMILIES = {
    "qwen2_5_vl": (_QWEN_TEXT, _QWEN, (448 // 14 // 2) ** 2),
    "qwen3_vl": (_QWEN_TEXT, _QWEN, (448 // 16 // 2) ** 2),
    "gemma3": (_TEXT | {"vocab_size": 262208}, _LAYER | {"image_size": 896, "patch_size": 14}, 256),
    "mllama": (_TEXT | {"cross_attention_layers": [0]}, _LAYER | _TILES | {"image_size": 112}, 1),
    "mistral3": (_TEXT, _LAYER | {"image_size": 1540, "patch_size": 14}, (448 // 14 // 2) ** 2),
    "llava": (_TEXT | {"vocab_size": 32064}, _LAYER | {"image_size": 336, "patch_size": 14}, (336 // 14) ** 2),
}


@pytest.mark.parametrize("family", _FAMILIES)
def test_an_image_reaches_the_model(measure, tmp_path, family):
    text, vision, tokens = _FAMILIES[family]
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": family, "text_config": text, "vision_config": vision})
    )
    (tmp_path / "axolotl.py").touch()  # Only the training tools get a stand-in.
    result = measure("""
        import axolotl
        from PIL import Image
        from transformers import AutoModelForImageTextToText, AutoProcessor
        processor, model = AutoProcessor.from_pretrained("."), AutoModelForImageTextToText.from_pretrained(".").cuda()
        turn = {"role": "user", "content": [{"type": "image", "image": Image.new("RGB", (448, 448))}]}
        batch = processor.apply_chat_template([turn], tokenize=True, return_dict=True, return_tensors="pt").to("cuda")
        model(**batch).logits.sum().backward()
        report("tokens", int((batch["input_ids"] == model.config.image_token_id).sum()))
        report("trained", any(each.grad is not None for name, each in model.named_parameters() if ".vis" in name))
    """)
    assert result.measured == {"tokens": tokens, "trained": True}
