"""fuse_loss on tiny random models, against the same models unfused and in float64."""

import copy
import inspect
import io
from functools import partial

import accelerate
import pytest
import torch
import transformers
from test_trainers import CUDA, gpt2, trained
from transformers.loss import loss_utils

import clopt.torch
from clopt.torch import fuse_loss

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

DEVICE = "cuda" if CUDA else "cpu"
TOKENS = torch.randint(37, (3, 9), generator=torch.Generator().manual_seed(0)).to(DEVICE)
LABELS = TOKENS.masked_fill(TOKENS % 4 == 0, -100)
FAMILIES = {
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "llama": {},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    "gemma2": {"final_logit_softcapping": 0.7},
    "granite": {"logits_scaling": 3.0},
    "cohere": {"logit_scale": 0.25},
    "phi": {},  # Its output layer has a bias.
    "mixtral": {"output_router_logits": True, "router_aux_loss_coef": 0.5},
}


def tiny(family="llama"):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
    tokens = {"vocab_size": 37, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(family, **sizes, **tokens, **FAMILIES[family])
    return transformers.AutoModelForCausalLM.from_config(config).to(DEVICE).train()


def assert_trains_alike(fused, own, **keywords):
    got, wanted = (model(TOKENS, labels=LABELS, **keywords) for model in (fused, own))
    assert got.logits is None
    torch.testing.assert_close(got.loss, wanted.loss)
    grads = [
        torch.autograd.grad(output.loss, [p for p in model.parameters() if p.requires_grad])
        for output, model in [(got, fused), (wanted, own)]
    ]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-5, check_dtype=False)


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients(family):
    # Experts' products have no float64.
    own = tiny(family) if family == "mixtral" else tiny(family).double()
    assert_trains_alike(fuse_loss(tiny(family)), own)


@pytest.mark.parametrize(
    "keywords",
    [
        {"num_items_in_batch": 50},
        {"num_items_in_batch": torch.tensor(50)},
        {"shift_labels": LABELS.flip(1)},
        {"ignore_index": -100, "output_hidden_states": True},
    ],
    ids=str,
)
def test_keywords_of_the_loss(keywords):
    assert_trains_alike(fuse_loss(tiny()), tiny(), **keywords)


def test_all_else_is_untouched(tmp_path):
    model, own = tiny("gpt2"), tiny("gpt2")
    state = torch.get_rng_state()
    assert fuse_loss(fuse_loss(model)) is model
    assert torch.get_rng_state().equal(state) and all(each.training for each in model.modules())
    assert inspect.signature(model.forward) == inspect.signature(own.forward)
    loss, logits, *_ = model(TOKENS, labels=LABELS, return_dict=False)
    assert loss.requires_grad and logits is model(TOKENS, labels=LABELS)[1] is None
    assert model(TOKENS).logits.equal(own(TOKENS).logits)
    got, wanted = (each.eval()(TOKENS, labels=LABELS) for each in (model, own))
    assert got.loss == wanted.loss and got.logits.equal(wanted.logits)
    assert model.generate(TOKENS, max_length=12).equal(own.generate(TOKENS, max_length=12))

    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    torch.save(model, file := io.BytesIO())
    assert b"clopt" not in file.getvalue()
    for each in (model, loaded, torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        torch.testing.assert_close(each.state_dict(), own.state_dict(), rtol=0, atol=0)
        assert each(TOKENS, labels=LABELS).loss == wanted.loss


def test_fusing_does_not_run_the_body():
    """In evaluation, this one halves some of its weights."""
    config = transformers.RwkvConfig(vocab_size=37, hidden_size=8, num_hidden_layers=8)
    model = transformers.RwkvForCausalLM(config)
    torch.nn.init.ones_(model.rwkv.blocks[7].attention.output.weight)
    own = copy.deepcopy(model)
    torch.testing.assert_close(fuse_loss(model).state_dict(), own.state_dict(), rtol=0, atol=0)


def test_an_output_layer_outside_autocast():
    def wide(model):
        plain = torch.autocast(DEVICE, enabled=False)
        model.lm_head.register_forward_pre_hook(lambda *_: plain.__enter__() and None)
        model.lm_head.register_forward_hook(lambda *_: plain.__exit__(None, None, None) or None)
        return model

    with torch.autocast(DEVICE, torch.bfloat16):
        got, wanted = (m(TOKENS, labels=LABELS) for m in (fuse_loss(wide(tiny())), wide(tiny())))
    torch.testing.assert_close(got.loss, wanted.loss)


@pytest.mark.parametrize("first", [False, True])
def test_accelerate_unwraps_it(first):
    accelerate.state.AcceleratorState._reset_state(True)
    accelerator = accelerate.Accelerator(mixed_precision="bf16")
    prepare = accelerator.prepare
    model = prepare(fuse_loss(tiny())) if first else fuse_loss(prepare(tiny()))
    assert model(TOKENS, labels=LABELS).logits is None
    model = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    accelerate.state.AcceleratorState._reset_state(True)
    torch.testing.assert_close(*(m(TOKENS, labels=LABELS).loss for m in (model, tiny())))


def test_a_copy_has_its_own_weights():
    twin = copy.deepcopy(model := fuse_loss(tiny()))
    model.lm_head.weight.data.zero_()
    assert_trains_alike(twin, tiny())


def test_labels_by_position():
    model = fuse_loss(tiny())
    gap = [None] * (list(inspect.signature(model.forward).parameters).index("labels") - 1)
    assert model(TOKENS, *gap, LABELS).logits is None


def test_accelerate_wraps_it_before_or_after():
    mapped = partial(accelerate.dispatch_model, device_map={"": DEVICE}, force_hooks=True)
    assert_trains_alike(fuse_loss(mapped(tiny())), tiny())
    assert_trains_alike(fuse_loss(mapped(fuse_loss(tiny()))), tiny())


def test_a_model_that_is_filled_in_later():
    model = tiny("gpt2")
    empty = fuse_loss(copy.deepcopy(model).to("meta"))
    empty.load_state_dict(tiny("gpt2").state_dict(), assign=True)
    empty.tie_weights()
    assert_trains_alike(empty, model)


def test_torch_compile():
    torch.compiler.reset()
    whole = torch.__version__ >= "2.13"  # Earlier ones break the graph around the output layer.
    model = torch.compile(fuse_loss(tiny("gemma2")), fullgraph=whole, backend="aot_eager")
    own = tiny("gemma2")
    for stance in ("default", "default", "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            assert_trains_alike(model.train(), own, use_cache=False)
            logits = model.eval()(TOKENS, labels=LABELS, use_cache=False).logits
        torch.testing.assert_close(logits, own(TOKENS).logits)


def test_trainer(tmp_path):
    def run(model):
        return trained(model, tmp_path, clopt.torch.AdamW)

    torch.testing.assert_close(run(fuse_loss(gpt2())), run(gpt2()))


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("saved", [None, ["lm_head"]])
def test_peft(first, saved):
    peft = pytest.importorskip("peft")

    def lora(model, targets=("q_proj",)):
        torch.manual_seed(0)
        options = {"target_modules": targets, "modules_to_save": saved, "init_lora_weights": False}
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))

    def fused(*targets):
        return lora(fuse_loss(tiny()), *targets) if first else fuse_loss(lora(tiny(), *targets))

    assert_trains_alike(fused(), lora(tiny()))
    if not saved:
        with pytest.raises(ValueError, match="cannot match"):
            fused(["lm_head"])(TOKENS, labels=LABELS)


@pytest.mark.parametrize(
    "change",
    [
        lambda logits: logits + 1e-9,
        lambda logits: logits.clamp(max=1e4),
        lambda logits: logits[..., :],
        lambda logits: torch.ones(37, device=DEVICE) * logits,
        lambda logits: logits / torch.ones(37, device=DEVICE),
        lambda logits: logits.tanh().tanh(),
        lambda logits: torch.log_softmax(logits, -1),
    ],
)
def test_other_changes_to_the_logits_are_refused_whenever_they_come(change):
    for model in (tiny(), fuse_loss(tiny())):
        hook = model.lm_head.register_forward_hook(lambda _, __, logits: change(logits))
        with hook, pytest.raises(ValueError, match="more with its logits"):
            model(TOKENS, labels=LABELS) if "forward" in vars(model) else fuse_loss(model)
        assert model(TOKENS).logits.equal(tiny()(TOKENS).logits)


def test_other_losses_and_layers_are_refused(monkeypatch):
    class Doubling(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    (model := tiny()).lm_head = Doubling(16, 37, device=DEVICE)
    with pytest.raises(ValueError, match=r"plain torch\.nn\.Linear"):
        fuse_loss(model)
    (model := tiny()).loss_function = loss_utils.ForMaskedLMLoss
    with pytest.raises(ValueError, match="its loss_function is not"):
        fuse_loss(model)
    (model := fuse_loss(tiny())).lm_head.register_full_backward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="backward hook"):
        model(TOKENS, labels=LABELS)
    with pytest.raises(TypeError, match="model is a Linear"):
        fuse_loss(torch.nn.Linear(2, 2))
    smoothed = partial(torch.nn.functional.cross_entropy, label_smoothing=0.5)
    monkeypatch.setattr(loss_utils, "fixed_cross_entropy", lambda x, y, *_, **__: smoothed(x, y))
    with pytest.raises(ValueError, match="on eight tokens it is"):
        fuse_loss(model := tiny())
    assert "forward" not in vars(model)


@pytest.mark.parametrize("count", [0, torch.tensor(0)])
def test_a_batch_with_no_labels_has_gradients_of_zero(count):
    model, labels = fuse_loss(tiny("phi")), torch.full_like(LABELS, -100)
    model(TOKENS, labels=labels, num_items_in_batch=count).loss.backward()
    assert not any(param.grad.any() for param in model.parameters())
