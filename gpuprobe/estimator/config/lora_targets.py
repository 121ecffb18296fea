"""Which linear layers LoRA's targets name. Each layer has a role, under Llama's name for it."""

from __future__ import annotations

from gpuprobe.estimator.config.architecture import Architecture
from gpuprobe.estimator.core.plan import Plan
from gpuprobe.text import did_you_mean, fold

QKV = ("q", "k", "v")
# The linear layers outside the repeated ones, but for the head: poolers, projections and a vision tower.
OTHER = "other"
MLP = ("gate", "up", "down")

_NAMES: dict[tuple[str, ...], str] = {
    ("q",): "q_proj q query",
    ("k",): "k_proj k key",
    ("v",): "v_proj v value",
    ("o",): "o_proj o out_proj dense projection attn.c_proj attention.output.dense",
    ("gate",): "gate_proj w1 wi_0",
    ("up",): "up_proj w3 wi wi_1 fc1 c_fc dense_h_to_4h intermediate.dense",
    ("down",): "down_proj w2 wo fc2 dense_4h_to_h mlp.c_proj",
    ("o", "down"): "c_proj output.dense",
    ("gate", "up"): "gate_up_proj",
    ("head",): "lm_head",
    QKV: "qkv_proj c_attn query_key_value",
    MLP: "mlp",
    (*QKV, "o", "router", OTHER, *MLP): "all-linear all",
}
_ROLES = {fold(name): roles for roles, names in _NAMES.items() for name in names.split()}
_UNMODELLED = ("embedtokens", "wte", "wordembeddings", "gate", "router")


def roles_of(plan: Plan, a: Architecture) -> frozenset[str]:
    job, notes = plan.job, plan.notes
    roles: set[str] = set()
    others = []
    for target in plan.lora_targets:
        name = fold(target) if fold(target) in _ROLES else fold(target.rpartition(".")[2])
        if name in _UNMODELLED:
            others.append(f"LoRA on {target}")
            continue
        if name not in _ROLES:
            hint = did_you_mean(target, " ".join(_NAMES.values()).split()) or "; use Llama's names, mlp or all-linear"
            raise job.error("lora", f"{target[:60]!r} is not a linear layer{hint}")
        # Three of a BERT layer's linear layers are called dense, and so is its pooler.
        roles.update(("o", "up", "down", OTHER) if name == "dense" and a.body == "encoder" else _ROLES[name])
    if roles == {"gate"} and not a.gated:
        raise job.error("lora", "this model's MLP has no gate, so nothing would be trained")
    if roles <= {"head"}:
        # Something must be trained, so other adapters stand in, and the figure may be too high.
        notes.unmodelled += others or ["LoRA on lm_head alone"]
        return frozenset({*roles, *QKV})
    for what in others:
        notes.left_out(what)
    return frozenset(roles)
