import json
import sys

import deepspeed
import torch

settings = {
    "train_micro_batch_size_per_gpu": 8,
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {}},
    "zero_optimization": {"reduce_bucket_size": 2**24, "allgather_bucket_size": 2**24} | json.loads(sys.argv[1]),
}
with deepspeed.zero.Init(config_dict_or_path=settings, enabled=settings["zero_optimization"]["stage"] == 3):
    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, bias=False) for _ in range(32)))
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=settings)
for _ in range(100):
    engine.backward(engine(torch.randn(8, 4096, dtype=torch.bfloat16, device=engine.device)).mean())
    engine.step()
