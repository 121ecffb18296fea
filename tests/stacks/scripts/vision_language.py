import tiny
import torch
from transformers import Qwen2_5_VLConfig, Qwen2_5_VLForConditionalGeneration, Trainer, TrainingArguments

IMAGE, START, SIDE = 4, 5, 24
config = Qwen2_5_VLConfig(
    text_config={
        "vocab_size": tiny.VOCABULARY,
        "hidden_size": 256,
        "intermediate_size": 768,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]},
    },
    vision_config={
        "depth": 3,
        "hidden_size": 128,
        "intermediate_size": 512,
        "num_heads": 2,
        "out_hidden_size": 256,
        "fullatt_block_indexes": [2],
    },
    image_token_id=IMAGE,
    vision_start_token_id=START,
)


class Captions(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        ids = torch.tensor([START, *[IMAGE] * (SIDE * SIDE // 4), *range(10, 120)])
        return {
            "input_ids": ids,
            "labels": ids.masked_fill(ids < 10, -100),
            "mm_token_type_ids": (ids == IMAGE).int(),
            "pixel_values": torch.rand(SIDE * SIDE, 3 * 2 * 14 * 14),
            "image_grid_thw": torch.tensor([1, SIDE, SIDE]),
        }


arguments = TrainingArguments(per_device_train_batch_size=4, **tiny.TRAINING)
Trainer(Qwen2_5_VLForConditionalGeneration(config), arguments, train_dataset=Captions()).train()
