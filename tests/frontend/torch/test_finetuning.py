"""The recipes of docs/finetuning.md, on a small Llama."""

import contextlib

import generating
import peft
import pytest
import torch
import transformers
from harness import assert_same

import rushlight.lazy
from rushlight.frontend.torch.dynamo.backend import backend


@pytest.fixture(autouse=True)
def side_effects_in_checkpoints():
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        yield


def lora():
    torch.manual_seed(0)
    model = generating.model("llama", num_hidden_layers=2, use_cache=False)
    config = peft.LoraConfig(r=4, target_modules="all-linear")
    return peft.get_peft_model(model, config).train()


def compile_layers(model):
    """Returns the list to which each call of a compiled graph adds an item."""
    calls = []

    def counting(module, inputs):
        run = backend(module, inputs, options={"fallback": "error"})
        return lambda *args: calls.append(module) or run(*args)

    torch.compiler.reset()
    for layer in model.get_decoder().layers:
        layer.compile(backend=counting, fullgraph=True)
    return calls


def losses(model, device="cpu", context=contextlib.nullcontext):
    torch.manual_seed(1)
    optimiser, found = (
        torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 1e-2),
        [],
    )
    for length in (12, 17, 23):
        ids = torch.randint(50, (2, length)).to(device)
        with context():
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        rushlight.lazy.mark_step()
        found.append(loss.detach().cpu())
    return found


def test_lora_with_checkpointing_follows_eager():
    ours, theirs = lora(), lora()
    for model in (ours, theirs):
        model.gradient_checkpointing_enable()
    calls = compile_layers(ours)
    assert_same(losses(ours), losses(theirs))
    assert len(calls) == 3 * 2  # Each step runs each layer.
    assert len(set(calls)) == 2  # The layers share a graph, and a second one has dynamic sizes.


@pytest.mark.slow
def test_the_trainer_follows_eager(tmp_path):
    def trained(compiles):
        model = lora()
        calls = compile_layers(model) if compiles else [None]
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=3,
            logging_steps=1,
            learning_rate=1e-2,
            per_device_train_batch_size=2,
            gradient_checkpointing=True,
            use_cpu=True,
            report_to=[],
        )
        rows = [{"input_ids": x, "labels": x} for x in torch.randint(50, (6, 12))]
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train()
        assert calls and (tmp_path / "checkpoint-3" / "adapter_model.safetensors").exists()
        return torch.tensor([x["loss"] for x in trainer.state.log_history[:3]])

    assert_same(trained(True), trained(False))


@pytest.mark.parametrize("is_mixed", [pytest.param(False, marks=pytest.mark.slow), True])
def test_lora_on_the_lazy_device_follows_eager_and_saves(is_mixed, tmp_path):
    def trained(device):
        model = lora().to(device)
        model.gradient_checkpointing_enable()
        return model, losses(
            model, device, lambda: torch.autocast(device, torch.bfloat16, is_mixed)
        )

    rushlight.lazy.configure(fallback="error")
    try:
        (model, ours), (_, theirs) = trained("lazy"), trained("cpu")
    finally:
        rushlight.lazy.configure(fallback="warn")
    assert_same(ours, theirs, **({"rtol": 0.02, "atol": 0} if is_mixed else {}))
    model.save_pretrained(tmp_path)
    wanted = {name: x.cpu() for name, x in peft.get_peft_model_state_dict(model).items()}
    assert_same(
        dict(sorted(peft.load_peft_weights(tmp_path).items())), dict(sorted(wanted.items()))
    )


def test_a_lazy_model_with_tied_weights_saves(tmp_path):
    model = generating.model("gpt2").to("lazy")
    with torch.no_grad():
        model.lm_head.weight.mul_(2)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert_same(loaded.state_dict(), model.cpu().state_dict())
