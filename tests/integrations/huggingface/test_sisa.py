"""One LoRA adapter a shard, and generating with the ensemble."""

import peft
import pytest
import torch
import transformers

from lightning_unlearn import SISACallback, UnlearnError, load, weights_hash
from lightning_unlearn.sisa import ShardEnsemble
from tests.integrations.huggingface.tiny import OTHERS, ROWS, bart, llama, module, trainer

PROMPTS = {
    "input_ids": torch.tensor([[0, 0, 5, 9], [7, 8, 9, 10]]),
    "attention_mask": torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1]]),
}
FIVE = {"max_new_tokens": 5, "eos_token_id": None}
RECURRENT = {
    "rwkv": {},
    "mamba": {},
    "jamba": {
        "intermediate_size": 16,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "num_experts": 1,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "use_mamba_kernels": False,
    },
}


def base():
    return llama(vocab_size=2000)


def fit(store, rows):
    tuned = module(2, base())
    fitted = trainer(SISACallback(store, shards=2, slices=2, ids="id", subjects="person"), epochs=2)
    fitted.fit(tuned, tuned.loader(rows, 4, shuffle=True))
    return fitted, tuned


def test_lora_sisa_equals_a_fresh_run_and_holds_its_base_once(tmp_path):
    fitted, tuned = fit("store", ROWS)
    result = fitted.unlearn(subjects="ada")
    assert result.weights_before != result.weights_after == weights_hash(fit("fresh", OTHERS)[1])
    assert len(result.shards) == 1
    assert "own training data is outside the guarantee" in result.receipt.read_text()

    ensemble, whole = load("store", module(2, base())), sum(p.nbytes for p in base().parameters())
    assert len(ensemble.members) == 2
    assert sum({p.data_ptr(): p.nbytes for p in ensemble.parameters()}.values()) < 1.1 * whole
    sizes = [file.stat().st_size for file in (tmp_path / "store").rglob("*.safetensors")]
    assert sum(size > whole / 2 for size in sizes) == 1

    assert torch.equal(tuned.generate(**PROMPTS, **FIVE), ensemble.generate(**PROMPTS, **FIVE))
    for folder, member in zip(tuned.save_pretrained("saved"), ensemble.members, strict=True):
        loaded = peft.PeftModel.from_pretrained(base(), folder)
        torch.testing.assert_close(loaded(**PROMPTS).logits, member(**PROMPTS))


@pytest.mark.parametrize("build", [llama, bart])
@pytest.mark.parametrize("aggregate", ["mean", "probs"])
@torch.no_grad()
def test_greedy_generation_follows_the_combined_logits(build, aggregate):
    members, prompt = [build(seed) for seed in range(3)], torch.tensor([[7, 8, 9, 10]])
    tokens = prompt if build is llama else torch.tensor([[1]])
    for _ in range(5):
        inputs = (tokens,) if build is llama else (prompt, None, tokens)
        logits = torch.stack([member(*inputs).logits[:, -1] for member in members])
        scores = (logits if aggregate == "mean" else logits.softmax(-1)).mean(0)
        tokens = torch.cat([tokens, scores.argmax(-1, keepdim=True)], 1)
    generated = ShardEnsemble(members, aggregate).generate(**PROMPTS, **FIVE)
    assert torch.equal(generated[1:], tokens)
    assert not torch.equal(members[0].generate(**PROMPTS, **FIVE), generated)


@pytest.mark.parametrize("build", [llama, bart])
@pytest.mark.parametrize(
    "options", [{"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2}], ids=str
)
def test_a_follower_alone_gives_what_it_would_by_itself(build, options):
    members = [build(0), build(1)]
    ensemble = ShardEnsemble(members, lambda stacked: stacked[1])
    outputs = []
    for model in (ensemble, members[1]):
        torch.manual_seed(0)
        outputs.append(model.generate(**PROMPTS, max_new_tokens=8, **options))
    assert torch.equal(*outputs)


@pytest.mark.parametrize("kind", ["rwkv", "mamba", "jamba"])
@torch.no_grad()
def test_recurrent_members_keep_their_own_states(kind):
    def build(seed):
        torch.manual_seed(seed)
        config = transformers.AutoConfig.for_model(
            kind, vocab_size=50, hidden_size=16, num_hidden_layers=2, **RECURRENT[kind]
        )
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        for weight in model.parameters():
            weight.add_(0.3 * torch.randn_like(weight))
        return model

    members, prompt = [build(0), build(1)], torch.tensor([[7, 8, 9, 10]])
    options = FIVE | {"output_logits": True, "return_dict_in_generate": True}
    generated = ShardEnsemble(members, "mean").generate(prompt, **options)
    whole = [member(generated.sequences, use_cache=False).logits[0, 3:-1] for member in members]
    expected = torch.stack(whole).mean(0)
    torch.testing.assert_close(torch.cat(generated.logits), expected, atol=1e-4, rtol=1e-4)


def test_an_ensemble_of_other_models_says_that_it_cannot_generate():
    with pytest.raises(UnlearnError, match="no transformers model"):
        ShardEnsemble([torch.nn.Linear(1, 1)]).generate()
