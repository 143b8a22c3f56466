"""A row's features repeat bit for bit whatever its neighbours, on real encoders."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, StackDataset

from lightning_unlearn import Store, UnlearnError, UnlearnWarning, weights_hash
from lightning_unlearn.probes import PooledLayers
from lightning_unlearn.probes.feature_table import FeatureTable, joined
from tests.models import Rows, loader
from tests.probes.set_ups import GONE, fitted, ridge, trained, twin, wide

IDS = range(45)
KEPT = [number for number in IDS if number not in GONE]


def bert():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "intermediate_size": 37, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=50, num_hidden_layers=2, max_position_embeddings=30, **sizes
    )
    return transformers.BertModel(config).eval()


def text(number):
    """An erased row is the longest."""
    length = 30 if number == GONE[0] else 2 + number * 7 % 19
    return torch.randint(1, 50, (length,), generator=torch.Generator().manual_seed(number))


def padded(rows):
    tokens = pad_sequence([tokens for tokens, _ in rows], batch_first=True)
    inputs = {"input_ids": tokens, "attention_mask": (tokens > 0).long()}
    return inputs, torch.tensor([label for _, label in rows])


def stored(encoder, data, ids, store, size=None):
    fitted(lambda: ridge(encoder, encode_batch=size), data, store, naming={"ids": ids})
    opened = Store(store)
    columns = joined([*FeatureTable(opened, opened.lineage.require("model")).chunks()])
    kept = opened.registry.numbers("sample", map(str, KEPT))
    return torch.from_numpy(columns["features"][np.searchsorted(columns["samples"], kept)])


@pytest.mark.parametrize("size", [1, 5])
def test_text_padded_by_the_batch_or_beforehand(size):
    encoder = PooledLayers(bert(), [0, -1])
    rows = [(text(number), number % 3) for number in IDS]
    by_batch = stored(encoder, loader(rows, collate_fn=padded), IDS, "one", size)
    inputs, labels = padded([rows[number] for number in reversed(KEPT)])
    beforehand = DataLoader(StackDataset(StackDataset(**inputs), labels), 7)
    assert torch.equal(stored(encoder, beforehand, KEPT[::-1], "other", size), by_batch)
    torch.testing.assert_close(by_batch, encoder(inputs).flip(0), atol=1e-5, rtol=0)


def test_images_of_several_sizes():
    def image(number):
        side = (8, 11)[number % 2]
        return torch.randn(3, side, side, generator=torch.Generator().manual_seed(number))

    def enlarged(rows):
        side = max(x.shape[-1] for x, _ in rows)
        images = [nn.functional.pad(x, (0, side - x.shape[-1]) * 2) for x, _ in rows]
        return torch.stack(images), torch.tensor([label for _, label in rows])

    def features(ids, store, **options):
        data = loader([(image(n), n % 3) for n in ids], collate_fn=enlarged, **options)
        return stored(encoder, data, ids, store, 5)

    model = pytest.importorskip("timm").create_model("test_resnet", num_classes=0)
    encoder = PooledLayers(model, ["layer1", "layer4"])
    assert torch.equal(features(IDS, "one"), features(KEPT, "other", batch_size=3))


def test_pooled_layers_against_the_libraries_own_outputs():
    model = bert()
    inputs, _ = padded([(text(1), 0), (text(2), 0)])
    states = model(text(1)[None], output_hidden_states=True).hidden_states
    expected = torch.cat([states[1].mean(1), states[2].mean(1)], 1)
    for layers in ([1, -1], ["encoder.layer.0", "encoder.layer.1"]):
        found = PooledLayers(model, layers, normalize=False)(inputs)
        torch.testing.assert_close(found[:1], expected, atol=1e-5, rtol=0)
    net = pytest.importorskip("torchvision.models").squeezenet1_1().eval()
    pooled, images = PooledLayers(net, "features", normalize=False), torch.randn(2, 3, 40, 40)
    torch.testing.assert_close(pooled(images), net.features(images).mean((2, 3)))
    for bad in ([-1], ["nowhere"], []):
        with pytest.raises(UnlearnError, match="'features', 'classifier'"):
            PooledLayers(net, bad)


@pytest.mark.slow
def test_a_probe_on_pooled_layers_exports():
    rows = [(text(number), number % 3) for number in range(9)]
    data, inputs = loader(rows, collate_fn=padded), padded(rows)[0]
    for n, layers in enumerate(([1, 2], ["encoder.layer.0"])):
        build = lambda: wide(PooledLayers(bert(), layers))  # noqa: B023, E731
        model = fitted(build, data, f"store-{n}", naming={"ids": None})[1]
        assert torch.allclose(torch.export.export(model, (inputs,)).module()(inputs), model(inputs))


@pytest.mark.slow
@pytest.mark.large_model
def test_a_sentence_transformer_as_it_is_and_pooled():
    library = pytest.importorskip("sentence_transformers")
    model = library.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    texts = [f"{'where is my card ' * (n % 3 + 1)}{n}" for n in IDS]

    def tokenised(rows):
        tokenise = getattr(model, "preprocess", None) or model.tokenize
        return tokenise([text for text, _ in rows]), torch.tensor([label for _, label in rows])

    def features(ids, store):
        return stored(
            model, loader([(texts[n], n % 3) for n in ids], collate_fn=tokenised), ids, store
        )

    found = features(IDS, "one")
    assert torch.equal(found, features(KEPT, "other"))
    np.testing.assert_allclose(found[:3], model.encode(texts[:3]), atol=1e-5)
    pooled = PooledLayers(model, [-1])(tokenised([(texts[0], 0)])[0]) / 384**0.5
    torch.testing.assert_close(pooled[0], found[0], atol=1e-5, rtol=0)


@pytest.mark.parametrize("build", [wide, trained])
def test_augmentation_is_fixed_by_id_whichever_worker_reads(build):
    result = fitted(build, loader(Rows(augment=True), num_workers=2))[0].unlearn(GONE)
    assert result.weights_after == twin(build, Rows(without=GONE, augment=True)) != twin(build)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        return self.function(self, x)


def test_an_encoder_that_mixes_rows_gets_them_alone():
    def build():
        return ridge(Function(lambda _, x: x + x.mean(0)), encode_batch=4)

    with pytest.warns(UnlearnWarning, match="mixes the rows"):
        own, model = fitted(build)
        own.unlearn(GONE)
        assert weights_hash(model) == twin(build)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda _, x: x + torch.randn(6), "other features each time"),
        (lambda self, x: x + self.seen.add_(x.sum()), "changed while it encoded"),
        (lambda _, x: x[:, : 3 + int(x[0, 0] > 0)], "pool to one size"),
        (lambda _, x: x[0], "batch as the first dimension"),
        (lambda _, x: (x, x), "returned a tuple"),
    ],
)
def test_encoders_that_are_refused(function, message):
    with pytest.raises(UnlearnError, match=message):
        fitted(lambda: ridge(Function(function)))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("build", [wide, trained])
def test_on_a_gpu(build):
    result = fitted(build, accelerator="cuda", devices=1)[0].unlearn(GONE)
    assert result.weights_after == twin(build, accelerator="cuda", devices=1)
