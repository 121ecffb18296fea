"""What FSDP and sharded checkpoints need when there is only one rank, and the names of FSDP's own tensors."""

from __future__ import annotations

import os
from functools import partial
from typing import Any

from ..imports import after_import
from ..session import Session
from .patching import replaces

COMMUNICATION = "communication buffers"
_FSDP = "torch.distributed.fsdp"
_CHECKPOINT = "torch.distributed.checkpoint"


def install(session: Session) -> None:
    ledger = session.device.ledger
    after_import(f"{_FSDP}._flat_param", partial(_name_flat_parameters, ledger))
    after_import(f"{_FSDP}._fully_shard._fsdp_param", partial(_name_sharded_parameters, ledger))
    after_import(f"{_FSDP}._optim_utils", _gather_optimizer_states)
    # These need every rank's shards. They copy to and from tensors that exist, so they take no GPU memory.
    after_import(f"{_CHECKPOINT}.state_dict_saver", _skip_saving)
    after_import(
        f"{_CHECKPOINT}.state_dict_loader", lambda module: replaces(module, "_load_state_dict")(lambda *_, **__: None)
    )


def _skip_saving(module: Any) -> None:
    @replaces(module, "_save_state_dict")
    def _(_save: Any, state_dict: Any, storage_writer: Any, *_: Any, **__: Any) -> Any:
        os.makedirs(getattr(storage_writer, "path", "."), exist_ok=True)
        return module.Metadata({})


def _gather_optimizer_states(module: Any) -> None:
    """A parameter that lies wholly in other ranks' shards has no state here, and FSDP would learn of it from them."""

    @replaces(module, "_optim_state_dict")
    def _(gather: Any, *args: Any, **options: Any) -> Any:
        saved, optimizer = options.get("optim_state_dict"), options.get("optim")
        if saved and saved["state"] and optimizer and options.get("use_orig_params"):
            example, states = next(iter(saved["state"].values())), dict(saved["state"])
            for keys, group in zip(saved["param_groups"], optimizer.param_groups):  # noqa: B905
                for key, parameter in zip(keys["params"], group["params"]):  # noqa: B905
                    if parameter.requires_grad and not parameter.numel():
                        states.setdefault(key, {name: _emptied(value) for name, value in example.items()})
            options["optim_state_dict"] = {**saved, "state": states}
        return gather(*args, **options)


def _emptied(value: Any) -> Any:
    return value.new_empty(0) if getattr(value, "ndim", 0) else value


def _name_flat_parameters(ledger: Any, module: Any) -> None:
    @replaces(module.FlatParamHandle, "init_flat_param_attributes")
    def _(init: Any, handle: Any) -> None:
        init(handle)
        ledger.count_as(handle.flat_param._local_shard, "weights")

    @replaces(module.FlatParamHandle, "_alloc_padded_unsharded_flat_param")
    def _(allocate: Any, handle: Any) -> Any:
        ledger.count_as(gathered := allocate(handle), COMMUNICATION)
        return gathered


def _name_sharded_parameters(ledger: Any, module: Any) -> None:
    @replaces(module.FSDPParam, "alloc_all_gather_outputs")
    def _(allocate: Any, parameter: Any) -> None:
        allocate(parameter)
        ledger.count_as(parameter._sharded_param_data, "weights")
        for gathered in parameter.all_gather_outputs:
            ledger.count_as(gathered, COMMUNICATION)
