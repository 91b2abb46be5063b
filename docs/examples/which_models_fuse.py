"""Build each of transformers' language models tiny, and compare its fused loss with its own."""

import argparse
import contextlib
import copy
import warnings
from collections import defaultdict

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

import clopt.torch

KINDS = {
    "causal": auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "sequence to sequence": auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "masked": auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "image and text": auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
# Each size, with the names that configurations have for it.
SIZES = {
    96: "vocab_size encoder_vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size",
    32: "hidden_size d_model n_embd dim emb_dim embedding_size word_embed_proj_dim embed_dim "
    "intermediate_size moe_intermediate_size shared_expert_intermediate_size d_ff ffn_dim "
    "encoder_ffn_dim decoder_ffn_dim hidden_dim",
    16: "head_dim d_kv rotary_dim",
    4: "num_experts num_local_experts n_routed_experts",
    2: "num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_hidden_layers n_layer n_layers num_layers num_decoder_layers "
    "encoder_layers decoder_layers depth num_experts_per_tok",
    1: "pad_token_id bos_token_id eos_token_id decoder_start_token_id n_group topk_group",
}
TOKENS = torch.randint(2, 96, (2, 12), generator=torch.Generator().manual_seed(0))
LABELS = TOKENS.masked_fill(TOKENS % 4 == 0, -100)


def shrunk(config):
    """A configuration of the same class, and as small as these names can make it."""
    options = {"decoder_start_token_id": 1} if getattr(config, "is_encoder_decoder", 0) else {}
    for size, names in SIZES.items():
        options |= {name: size for name in names.split() if name in vars(config)}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            options[name] = shrunk(value)
    return type(config)(**options)


def tiny(kind):
    config = shrunk(kind.config_class())
    with torch.device("meta"):
        if kind(config).num_parameters() > 2e7:
            raise MemoryError
    return kind(config).train()


def loss_and_gradient(model):
    torch.manual_seed(0)  # for dropout
    output = model(input_ids=TOKENS, labels=LABELS.clone())
    output.loss.backward()
    gradients = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    return output, torch.cat(gradients)


def verdict(name):
    wanted = None
    with contextlib.suppress(Exception):
        own = tiny(getattr(transformers, name))
        twin = copy.deepcopy(own)
        wanted, wanted_gradient = loss_and_gradient(own)
    if wanted is None or not wanted_gradient.isfinite().all():
        return "not built"
    try:
        got, gradient = loss_and_gradient(clopt.torch.fuse_loss(twin))
    except (ValueError, TypeError) as error:
        return f"refused, as {getattr(error, 'reason', 'it names no output layer')}"
    agrees = (gradient - wanted_gradient).norm() <= 1e-4 * wanted_gradient.norm()
    if not (agrees and torch.isclose(got.loss, wanted.loss, 1e-5)):
        return "WRONG"
    return "fused" if getattr(got, "logits", None) is None else "left as it was"


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("families", nargs="*", help="such as llama or t5; default: all")
families = parser.parse_args().families

warnings.simplefilter("ignore")
transformers.logging.set_verbosity(transformers.logging.CRITICAL)
for title, classes in KINDS.items():
    found = defaultdict(list)
    for family, name in classes.items():
        if family in families or not families:
            found[verdict(name)].append(family)
    for outcome, names in sorted(found.items()):
        print(f"{title}: {outcome}: {len(names)}\n    {' '.join(names)}", flush=True)
