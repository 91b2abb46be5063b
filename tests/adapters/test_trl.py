"""TRL's trainers, configured against stock. CI runs this with an older TRL too."""

import pytest
import tokenizers
import transformers
from training_runs import ROWS, SETTINGS, assert_same, model_of, outcome

import clopt.torch
from clopt.torch import configure_trainer, fuse_loss

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WORDS = ["<pad>", "<s>", "</s>", *(f"w{k}" for k in range(3, 37))]
TEXTS = [" ".join(WORDS[k] for k in row) for row in ROWS.tolist()]


def tokenizer():
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: k for k, w in enumerate(WORDS)}))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, chat_template=template, **special
    )


def trainer_of(name, folder, model):
    if not hasattr(trl, f"{name}Trainer"):
        pytest.skip("this TRL has no such trainer")
    settings, more = SETTINGS | {"max_steps": 3, "warmup_steps": 1, "bf16": False}, {}
    columns = {"text": TEXTS} if name == "SFT" else {"prompt": TEXTS}
    if name == "DPO":
        columns |= {"chosen": [" w3 w4"] * len(TEXTS), "rejected": [" w5 w6 w7"] * len(TEXTS)}
        more = {"ref_model": model_of(seed=1)}
    elif name == "GRPO":
        settings |= {"num_generations": 2, "max_completion_length": 4}
        more = {"reward_funcs": lambda completion_ids, **_: [float(sum(c)) for c in completion_ids]}
    elif name == "Distillation":
        settings |= {"max_completion_length": 4}
        more = {"teacher_model": model_of(seed=1)}
    return getattr(trl, f"{name}Trainer")(
        model,
        args=getattr(trl, f"{name}Config")(str(folder), **settings),
        train_dataset=datasets.Dataset.from_dict(columns),
        processing_class=tokenizer(),
        **more,
    )


@pytest.mark.parametrize("name", ["SFT", "DPO", "GRPO", "Distillation"])
def test_it_trains_as_the_stock_one(tmp_path, caplog, name):
    wanted = outcome(trainer_of(name, tmp_path, model_of()))
    trainer = configure_trainer(trainer_of(name, tmp_path, model_of()))
    assert_same(outcome(trainer), wanted, 1e-3)
    assert wanted["grad_norm"].min() > 0
    assert isinstance(trainer.optimizer.optimizer, clopt.torch.AdamW)
    (said,) = [record.getMessage() for record in caplog.records if record.name == "clopt"]
    assert "TRL takes the loss itself" in said


@pytest.mark.parametrize("first", [False, True])
def test_a_model_that_the_user_has_fused(tmp_path, first):
    wanted, model = outcome(trainer_of("SFT", tmp_path, model_of())), model_of()
    trainer = trainer_of("SFT", tmp_path, fuse_loss(model) if first else model)
    fuse_loss(model)
    assert_same(outcome(trainer), wanted, 0)
    assert (
        model(ROWS.to(model.device), labels=ROWS.to(model.device), skip_logits=True).logits is None
    )
