"""Models of transformers and PEFT: generating from them, and exports that `from_pretrained` loads."""

import os

import pytest
import torch
from torch.testing import assert_close

import ezpz_nb as ezpz
from ezpz_nb.backends import unsharding
from tests.library.ranks import refusal

pytest.importorskip("peft")
pytestmark = pytest.mark.frameworks
TOKENS = torch.arange(1, 16).view(5, 3)


def build(kind="Llama", **options):
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 33, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = getattr(transformers, f"{kind}Config")(**sizes, **heads, eos_token_id=None, **options)
    return getattr(transformers, f"{kind}ForCausalLM")(config)


def tune(kind):
    import peft

    configs = {
        "lora": peft.LoraConfig(
            r=2, target_modules=["q_proj"], modules_to_save=["norm"], task_type="CAUSAL_LM"
        ),
        "embedding": peft.LoraConfig(r=2, target_modules=["embed_tokens"], task_type="CAUSAL_LM"),
        "prompt": peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"),
    }
    return peft.get_peft_model(build(), configs[kind])


def tune_generate_and_export(kind, use_fsdp, folder):
    import peft

    model, plain = ezpz.wrap_model(tune(kind), use_fsdp=use_fsdp), tune(kind)
    optimizers = [torch.optim.SGD(each.parameters(), 1.0) for each in (model, plain)]
    options = {"input_ids": TOKENS, "max_new_tokens": 2 + 3 * ezpz.get_rank()}
    for share_of_memory in (0, 1):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(unsharding, "_SHARE_OF_FREE_MEMORY", share_of_memory)
            assert torch.equal(model.generate(**options), plain.generate(**options))
        for each, optimizer in zip((model, plain), optimizers):
            optimizer.zero_grad()
            each(input_ids=TOKENS, labels=TOKENS).loss.backward()
            optimizer.step()
    with ezpz.unsharded(model):
        if ezpz.get_rank() == 1:
            assert torch.equal(model.generate(**options), plain.generate(**options))
    predicted = ezpz.predict(model, {"input_ids": TOKENS, "labels": TOKENS}, 2, progress=False)
    assert list(predicted) == ["logits"]
    ezpz.export_model(model, folder)
    assert_close(peft.PeftModel.from_pretrained(build(), folder)(TOKENS).logits, predicted["logits"])
    assert_close(plain(TOKENS).logits, predicted["logits"])
    return refusal(ezpz.export_model, ezpz.wrap_model(build(), use_fsdp=True), folder)


@pytest.mark.parametrize(
    "kind, use_fsdp", [("lora", False), ("lora", True), ("embedding", True), ("prompt", True)]
)
def test_an_adapter_is_tuned_sampled_and_exported(two, kind, use_fsdp, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    assert "holds an adapter" in two.same(tune_generate_and_export, kind, use_fsdp, tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["README.md", "adapter_config.json", "adapter_model.safetensors"]
    assert (tmp_path / "README.md").read_text() == "mine"


def export_whole(kind, folder):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = build(kind, tie_word_embeddings=True).bfloat16()
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    ezpz.export_model(torch.compile(ezpz.wrap_model(model, use_fsdp=True)), folder, max_shard_size=2000)


@pytest.mark.parametrize("kind", ["Llama", "Mixtral"])
def test_an_export_in_parts_has_what_save_pretrained_writes(two, kind, tmp_path):
    from safetensors.torch import load_file

    from tests.library.test_exporting import read

    plain = build(kind, tie_word_embeddings=True).bfloat16()
    plain.save_pretrained(tmp_path / "expected")
    two.run(export_whole, kind, tmp_path / "export")
    assert len(list((tmp_path / "export").glob("model-*"))) > 2
    assert_close(
        read(tmp_path / "export"), load_file(tmp_path / "expected/model.safetensors"), rtol=0, atol=0
    )
    assert (tmp_path / "export/config.json").read_text() == (tmp_path / "expected/config.json").read_text()
    assert_close(type(plain).from_pretrained(tmp_path / "export").state_dict(), plain.state_dict())


def test_an_experiments_own_config_is_not_replaced(tmp_path):
    (tmp_path / "config.json").write_text('{"lr": 0.1}')
    assert "not a model's configuration" in refusal(ezpz.export_model, build(), tmp_path)
    assert os.listdir(tmp_path) == ["config.json"]
