"""Tiny runs of Hugging Face's Trainer, for tests that compare a configured one with a stock one."""

import torch
import transformers

CUDA = torch.cuda.is_available()
ROWS = torch.randint(3, 37, (48, 8), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row.masked_fill(row % 3 == 0, -100)} for row in ROWS]
# None is at its default. Where a gradient is only rounding noise, a small eps would make a step.
SETTINGS = {
    "learning_rate": 0.01,
    "adam_beta1": 0.8,
    "adam_beta2": 0.9,
    "adam_epsilon": 1e-4,
    "weight_decay": 0.3,
    "max_grad_norm": 0.3,
    "gradient_accumulation_steps": 2,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 2,
    "max_steps": 6,
    "logging_steps": 1,
    "save_strategy": "no",
    "per_device_train_batch_size": 4,
    "use_cpu": not CUDA,
    "report_to": [],
    "disable_tqdm": True,
}


def model_of(family="llama", seed=0, kind=transformers.AutoModelForCausalLM, **more):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "vocab_size": 37}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
    sizes |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return kind.from_config(transformers.AutoConfig.for_model(family, **sizes | more))


def trainer_of(folder, model=None, kind=transformers.Trainer, more=None, **settings):
    arguments = transformers.TrainingArguments(str(folder), **SETTINGS | settings)
    more = {"train_dataset": DATA, "eval_dataset": DATA[:8]} | (more or {})
    model = model_of() if model is None and "model_init" not in more else model
    return kind(model=model, args=arguments, **more)


def outcome(trainer, **keywords):
    """Train, and return the weights and what was logged."""
    trainer.train(**keywords)
    logs = [log for log in trainer.state.log_history if "loss" in log]
    logged = {key: torch.tensor([log[key] for log in logs]) for key in logs[0].keys() & LOGGED}
    return logged | {"weights": [whole(p) for p in trainer.model.parameters() if p.requires_grad]}


LOGGED = {"loss", "grad_norm", "learning_rate"}


def whole(param):
    return (param.full_tensor() if hasattr(param, "full_tensor") else param).detach().clone()


def assert_same(got, wanted, tolerance=2e-4):
    """Old versions of Trainer round the logged loss to four places."""
    torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance / 10)


def logits_seen(model):
    """A list that gets, for each call of the model, whether it returned logits."""
    seen = []
    model.register_forward_hook(lambda _, __, output: seen.append(output.logits is not None))
    return seen
