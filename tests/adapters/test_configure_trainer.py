"""A configured Trainer against a stock one. CI runs this at the floor of transformers too."""

import json
import math
from pathlib import Path

import accelerate
import pytest
import torch
import transformers
from support import FORMATS, THREE_BYTES, torchrun
from torch import nn
from training_runs import (
    CUDA,
    DATA,
    ROWS,
    SETTINGS,
    assert_same,
    logits_seen,
    model_of,
    outcome,
    trainer_of,
)

import clopt.torch
from clopt.torch import configure_trainer, muon_groups

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
IS_OLD = transformers.__version__ < "5"


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_grad_norm": 0},
        {"max_grad_norm": 100, "gradient_accumulation_steps": 5},
        {"label_smoothing_factor": 0.2},
        {"logging_strategy": "epoch", "max_steps": 12},
    ],
    ids=str,
)
def test_it_trains_as_the_stock_one(tmp_path, settings):
    trainer = trainer_of(tmp_path, **settings)
    arguments, seen = trainer.args.to_dict(), logits_seen(trainer.model)
    assert configure_trainer(trainer) is trainer
    assert_same(outcome(trainer), outcome(trainer_of(tmp_path, **settings)))
    assert isinstance(trainer.optimizer.optimizer, clopt.torch.AdamW)
    assert set(seen) == {"label_smoothing_factor" in settings}
    assert trainer.args.to_dict() == arguments
    json.dumps(trainer.state.log_history, allow_nan=False)


def test_options_win(tmp_path):
    options = {"lr": 0.02, "weight_decay": 0.6, "max_grad_norm": 0.5, "betas": (0.7, 0.95)}
    same = {"learning_rate": 0.02, "weight_decay": 0.6, "max_grad_norm": 0.5}
    same |= {"adam_beta1": 0.7, "adam_beta2": 0.95}
    trainer = configure_trainer(configure_trainer(trainer_of(tmp_path), lr=5), **options)
    assert_same(outcome(trainer), outcome(trainer_of(tmp_path, **same)))
    unclipped = outcome(configure_trainer(trainer_of(tmp_path), max_grad_norm=None))
    assert_same(unclipped, outcome(trainer_of(tmp_path, max_grad_norm=1e9)))


def test_the_step_takes_the_only_norm_and_a_users_clipping_goes_through(tmp_path, monkeypatch):
    class Clipping(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            trainer.accelerator.clip_grad_norm_(model.parameters(), 0.01)

    def counted(accelerator, parameters, limit, *rest):
        limits.append(limit)
        return own(accelerator, parameters, limit, *rest)

    limits, own = [], accelerate.Accelerator.clip_grad_norm_
    monkeypatch.setattr(accelerate.Accelerator, "clip_grad_norm_", counted)
    trainer = configure_trainer(trainer_of(tmp_path, more={"callbacks": [Clipping()]}))
    assert outcome(trainer)["grad_norm"].tolist() == pytest.approx([0.01] * 6, rel=1e-3)
    assert limits == [0.01] * 6


def with_float16(trainer):
    """accelerate scales the loss only on a card. This first scale overflows."""
    device = trainer.args.device.type
    trainer.accelerator.scaler = torch.amp.GradScaler(device, init_scale=2.0**21)
    trainer.accelerator.native_amp = True
    trainer.accelerator.state._mixed_precision = "fp16"
    return trainer


def test_float16(tmp_path):
    try:
        got = outcome(configure_trainer(with_float16(trainer_of(tmp_path, max_steps=10))))
        # With torch's fused AdamW, accelerate misses a skipped step, and the schedule runs on.
        wanted = outcome(with_float16(trainer_of(tmp_path, max_steps=10, optim="adamw_torch")))
    finally:
        trainer_of(tmp_path).accelerator.state._mixed_precision = "no"
    overflowed = ~wanted["grad_norm"].isfinite()
    assert 0 < overflowed.sum() < 8 and got["grad_norm"].isinf().equal(overflowed)
    for each in got, wanted:
        each["grad_norm"][overflowed] = 0
    assert_same(got, wanted, 2e-2)


@pytest.fixture
def resumable(monkeypatch):
    if IS_OLD:  # Otherwise today's torch refuses the random state that it has saved.
        monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")


@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.usefixtures("resumable")
def test_it_resumes_to_the_bit(tmp_path, narrow):

    def run(**keywords):
        model = model_of().to(torch.bfloat16 if narrow else torch.float32)
        trainer = trainer_of(tmp_path, model, save_strategy="steps", save_steps=3)
        options = FORMATS["bfloat16-24"][1] if narrow else {}
        return outcome(configure_trainer(trainer, **options), **keywords)

    assert_same(run(), run(resume_from_checkpoint=str(tmp_path / "checkpoint-3")), 0)


@pytest.mark.usefixtures("resumable")
def test_it_resumes_a_stock_trainers_run(tmp_path):
    wanted = outcome(trainer_of(tmp_path, save_strategy="steps", save_steps=3))
    trainer = configure_trainer(trainer_of(tmp_path))
    assert_same(outcome(trainer, resume_from_checkpoint=str(tmp_path / "checkpoint-3")), wanted)


@pytest.mark.parametrize("targets", [["q_proj"], ["q_proj", "lm_head"]], ids=str)
def test_lora(tmp_path, targets):
    peft = pytest.importorskip("peft", exc_type=ImportError)

    def trainer():
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=targets)
        return trainer_of(tmp_path, peft.get_peft_model(model_of(), config))

    seen = logits_seen((ours := configure_trainer(trainer())).model)
    assert_same(outcome(ours), outcome(trainer()))
    assert set(seen) == {False}


def test_gradient_release_accumulates(tmp_path):
    trainer = configure_trainer(trainer_of(tmp_path, max_grad_norm=0), gradient_release=True)
    assert_same(outcome(trainer), outcome(trainer_of(tmp_path, max_grad_norm=0)))
    assert trainer.optimizer.optimizer.gradient_release


def test_three_bytes_and_an_option_that_lifts_the_limit(tmp_path):
    def run(release):
        trainer = trainer_of(tmp_path, model_of().bfloat16())
        options = THREE_BYTES | {"gradient_release": release, "max_grad_norm": None}
        return outcome(configure_trainer(trainer, **options))

    assert_same((got := run(True))["weights"], (wanted := run(False))["weights"], 0)
    assert_same(got, wanted, 1e-2)


def test_evaluation_has_logits_only_for_metrics(tmp_path):
    def metrics(prediction):
        return {"mean_logit": float(prediction.predictions.mean())}

    for more in {}, {"compute_metrics": metrics}:
        trainer, stock = (trainer_of(tmp_path, more=more) for _ in range(2))
        seen = logits_seen(configure_trainer(trainer).model)
        got, wanted = trainer.evaluate(), stock.evaluate()
        assert set(seen) == {bool(more)}
        for key in "eval_loss", *(["eval_mean_logit"] if more else []):
            assert got[key] == pytest.approx(wanted[key], rel=1e-5)
        assert (trainer.predict(DATA).predictions == stock.predict(DATA).predictions).all()


def test_a_model_that_is_made_for_each_run(tmp_path):
    def model_init():
        seen.append(logits_seen(model := model_of()))
        return model

    seen, more = [], {"model_init": model_init}
    trainer = configure_trainer(trainer_of(tmp_path, more=more))
    trainer.train()
    trainer.args.learning_rate = 0.02
    got = outcome(trainer)
    assert set(seen[-1]) == {False}
    assert_same(got, outcome(trainer_of(tmp_path, more=more, learning_rate=0.02)))


class ReadsLogits(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **_):
        output = model(**inputs)
        loss = output.loss + output.logits.square().mean()
        return (loss, output) if return_outputs else loss


def clamping():
    (model := model_of()).lm_head.register_forward_hook(lambda _, __, y: y.clamp(-1, 1))
    return {"model": model}


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = model_of()

    def forward(self, input_ids, labels):
        output = self.inner(input_ids, labels=labels)
        return {"loss": output.loss + (0 if output.logits is None else output.logits.mean())}


def classifying():
    model = model_of(kind=transformers.AutoModelForSequenceClassification)
    rows = [{"input_ids": row, "labels": row[0] % 2} for row in ROWS]
    return {"model": model, "more": {"train_dataset": rows, "eval_dataset": rows}}


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: {"kind": ReadsLogits}, "own compute_loss"),
        (clamping, "(clamp)"),
        (lambda: {"model": Wrapper()}, "the module around the language model"),
        (classifying, "no output layer"),
    ],
)
def test_a_loss_that_needs_logits_is_left_alone_and_it_says_so_once(tmp_path, caplog, make, reason):
    trainer, stock = (
        configure_trainer(trainer_of(tmp_path, **make())),
        trainer_of(tmp_path, **make()),
    )
    assert_same(outcome(trainer), outcome(stock))
    assert trainer.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], 1e-4)
    (said,) = [record.getMessage() for record in caplog.records if record.name == "clopt"]
    assert reason in said


def test_only_the_trainers_own_calls_lose_their_logits(tmp_path):
    class OwnStep(transformers.Trainer):
        def training_step(self, model, inputs, *rest):
            assert model.train()(**self._prepare_inputs(inputs)).logits is not None
            return super().training_step(model, inputs, *rest)

    trainer = trainer_of(tmp_path, kind=OwnStep, max_steps=1)
    seen = logits_seen(trainer.model)
    configure_trainer(trainer).train()
    assert seen == [True, False] * 2
    twin = model_of()
    twin.load_state_dict(trainer.model.state_dict())
    later = (outcome(trainer_of(tmp_path, model, ReadsLogits)) for model in (trainer.model, twin))
    assert_same(*later, 0)


def test_a_limit_that_is_edited_between_runs(tmp_path):
    def twice(trainer):
        trainer.train()
        trainer.args.max_grad_norm = 1.5
        return outcome(trainer)

    assert_same(twice(configure_trainer(trainer_of(tmp_path))), twice(trainer_of(tmp_path)), 1e-3)


def test_an_optim_that_is_edited_after_configuring_is_refused_too(tmp_path):
    trainer = configure_trainer(trainer_of(tmp_path))
    trainer.args.optim = "sgd"
    with pytest.raises(ValueError, match="optim='sgd'"):
        trainer.train()


def test_an_optim_of_eight_bits_gets_them(tmp_path):
    trainer = configure_trainer(trainer_of(tmp_path, optim="paged_adamw_8bit", max_steps=1))
    trainer.train()
    assert trainer.optimizer.state[trainer.model.lm_head.weight]["exp_avg"].dtype == torch.int8


@pytest.mark.parametrize("saves", ["no", "steps"])
def test_a_schedule_free_run_ends_with_the_weights_to_ship(tmp_path, saves):
    trainer = trainer_of(tmp_path, save_strategy=saves)
    ended = outcome(configure_trainer(trainer, clopt.torch.ScheduleFreeAdamW))["weights"]
    trainer.optimizer.train()
    assert not ended[0].equal(next(trainer.model.parameters()))
    if saves == "steps":
        saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-6")
        assert ended[0].cpu().equal(next(saved.parameters()))


def test_a_sequence_to_sequence_trainer_with_batches_that_have_no_labels(tmp_path):
    data = [row | {"labels": row["labels"].clamp(max=-100)} for row in DATA[:36]] + DATA[36:]

    def trainer():
        sizes = {"d_kv": 8, "d_ff": 16, "num_decoder_layers": 1, "decoder_start_token_id": 0}
        model = model_of("t5", kind=transformers.AutoModelForSeq2SeqLM, **sizes)
        settings = transformers.Seq2SeqTrainingArguments(str(tmp_path), **SETTINGS)
        return transformers.Seq2SeqTrainer(model, settings, train_dataset=data, eval_dataset=data)

    seen = logits_seen((ours := configure_trainer(trainer())).model)
    assert_same(outcome(ours), outcome(stock := trainer()))
    # Old versions of Trainer average the empty batches in, and so report NaN.
    wanted = pytest.approx(stock.evaluate()["eval_loss"], 1e-4, nan_ok=True)
    assert ours.evaluate()["eval_loss"] == wanted
    assert set(seen) == {False}


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("Lion", {"betas": (0.8, 0.9)}),
        ("AdEMAMix", {"betas": (0.8, 0.9, 0.9999), "eps": 1e-4}),
        ("Adagrad", {"eps": 1e-10, "weight_decay": 0.3}),
        ("Muon", {"adamw_betas": (0.8, 0.9), "adamw_eps": 1e-4, "eps": 1e-7}),
        ("Rprop", {}),
    ],
)
def test_other_optimizers_take_the_arguments_that_are_theirs(tmp_path, name, wanted):
    trainer = trainer_of(tmp_path, weight_decay=0 if name == "Rprop" else 0.3, max_steps=2)
    configure_trainer(trainer, getattr(clopt.torch, name)).train()
    group = trainer.optimizer.param_groups[0]
    assert {key: group[key] for key in ["initial_lr", *wanted]} == {"initial_lr": 0.01} | wanted


def test_muon_gets_its_groups_and_trainers_decay(tmp_path):
    trainer = trainer_of(tmp_path, model_of("mixtral", num_local_experts=2), max_steps=2)
    configure_trainer(trainer, clopt.torch.Muon).train()
    groups = {p: group for group in trainer.optimizer.param_groups for p in group["params"]}
    for name, param in trainer.model.named_parameters():
        is_at_an_end = name in ("lm_head.weight", "model.embed_tokens.weight")
        assert groups[param]["use_muon"] == (param.ndim > 1 and not is_at_an_end), name
        assert bool(groups[param].get("stacked")) == (param.ndim == 3), name
        assert "norm" in name or groups[param]["weight_decay"] == 0.3, name
    assert IS_OLD or groups[trainer.model.model.norm.weight]["weight_decay"] == 0


def names_by_treatment(model, groups):
    names = {param: name for name, param in model.named_parameters()}
    kinds = {None: "AdamW", False: "flattened", True: "stacked"}
    return {kinds[g.get("stacked")]: {names[p] for p in g["params"]} for g in groups}


def test_muon_groups_of_any_model():
    model = nn.ModuleDict({"table": nn.Embedding(5, 4), "conv": nn.Conv1d(4, 4, 3)})
    model.update({"inner": nn.Linear(4, 4, bias=False), "head": nn.Linear(4, 5, bias=False)})
    shapes = {
        "experts": (2, 4, 4),
        "expert_bias": (2, 4),
        "token": (1, 1, 4),
        "pos_embed": (1, 3, 4),
    }
    for name, shape in shapes.items():
        model.register_parameter(name, nn.Parameter(torch.zeros(shape)))
    model.frozen = nn.Parameter(torch.zeros(4, 4), requires_grad=False)
    groups = muon_groups(model, model.head)
    assert names_by_treatment(model, groups) == {
        "flattened": {"conv.weight", "inner.weight"},
        "stacked": {"experts"},
        "AdamW": {"table.weight", "conv.bias", "head.weight", "expert_bias", "token", "pos_embed"},
    }
    assert [group["use_muon"] for group in clopt.torch.Muon(groups).param_groups] == [1, 1, 0]
    with pytest.raises(ValueError, match="output_layer is not a module of this model"):
        muon_groups(model, nn.Linear(4, 5))
    with pytest.raises(TypeError, match="model is a generator"):
        muon_groups(model.parameters())


def test_muon_groups_find_a_classifier_and_adapters_at_the_ends():
    model = model_of(kind=transformers.AutoModelForSequenceClassification)
    assert "score.weight" in names_by_treatment(model, muon_groups(model))["AdamW"]
    peft = pytest.importorskip("peft", exc_type=ImportError)
    config = peft.LoraConfig(target_modules=["embed_tokens", "q_proj", "lm_head"])
    found = names_by_treatment(model := peft.get_peft_model(model_of(), config), muon_groups(model))
    assert ["q_proj" in name for name in found["flattened"]] == [True] * 2
    assert len(found["AdamW"]) == 4


class OwnOptimizer(transformers.Trainer):
    def create_optimizer(self, *_):
        self.optimizer = torch.optim.SGD(self.model.parameters())
        return self.optimizer


def with_deepspeed(trainer):
    trainer.is_deepspeed_enabled = True
    return trainer


@pytest.mark.parametrize(
    ("make", "options", "error", "message"),
    [
        (trainer_of, {"gradient_release": True}, ValueError, "set max_grad_norm=0"),
        (trainer_of, {"scaler": clopt.LossScaler()}, ValueError, "use the arguments fp16"),
        (trainer_of, {"lr": math.exp}, ValueError, "lr_scheduler_type"),
        (
            lambda folder: trainer_of(folder, max_grad_norm=0, auto_find_batch_size=True),
            {"gradient_release": True},
            ValueError,
            "leave out auto_find_batch_size",
        ),
        (
            lambda folder: trainer_of(folder, learning_rate=5e-5),
            {"optimizer": clopt.torch.Prodigy},
            ValueError,
            "set learning_rate=1",
        ),
        (trainer_of, {"learning_rate": 1}, TypeError, "learning_rate"),
        (trainer_of, {"state_dtype": "int5"}, (TypeError, ValueError), "state_dtype"),
        (trainer_of, {"optimizer": torch.optim.AdamW}, TypeError, r"such as clopt\.torch\.AdamW"),
        (trainer_of, {"optimizer": clopt.torch.Rprop}, TypeError, "weight_decay"),
        (lambda folder: trainer_of(folder, optim="sgd"), {}, ValueError, "optim='sgd'"),
        (lambda folder: with_deepspeed(trainer_of(folder)), {}, ValueError, "use FSDP2"),
        (
            lambda folder: trainer_of(folder, more={"optimizer_cls_and_kwargs": (object, {})}),
            {},
            ValueError,
            "pass them to this call",
        ),
    ],
)
def test_refusals_change_nothing(tmp_path, make, options, error, message):
    trainer = make(tmp_path)
    before = dict(vars(trainer))
    with pytest.raises(error, match=message):
        configure_trainer(trainer, **options)
    assert vars(trainer) == before and "forward" not in vars(trainer.model)


def test_another_optimizer_is_refused_before_a_weight_moves(tmp_path):
    trainer = configure_trainer(trainer_of(tmp_path, kind=OwnOptimizer))
    with pytest.raises(ValueError, match="OwnOptimizer makes an optimizer of its own"):
        trainer.train()
    assert_same(trainer.model.cpu().state_dict(), model_of().state_dict(), 0)
    with pytest.raises(ValueError, match="configure it before train"):
        configure_trainer(trainer)


@pytest.mark.skipif(CUDA, reason="its ranks are CPUs, and accelerate would move FSDP to the card")
@pytest.mark.slow
@pytest.mark.parametrize("how", ["ddp", "fsdp2"])
def test_two_processes(tmp_path, how):
    output = torchrun(Path(__file__).with_name("ranks_trainer.py"), how, tmp_path).stdout
    assert output.count("agrees") == 2 * 3
