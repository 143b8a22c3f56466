"""Each private part of torch, TorchMetrics and NumPy in use, so that a failure names it."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from lightning_unlearn._runtime import internals


def test_a_loader_takes_its_iterator_from_get_iterator():
    loader = DataLoader([1, 2], batch_size=None)
    internals.iterate_with(loader, lambda: iter("ab"))
    assert list(loader) == ["a", "b"]
    assert list(internals.new_iterator(internals.unstarted_copy(loader))) == [1, 2]
    assert "_iterator" in vars(loader)


def test_a_module_keeps_buffers_children_and_hooks_in_private_tables():
    module, twin = nn.Sequential(nn.Linear(1, 1)), nn.Module()
    module.register_buffer("mask", torch.ones(1), persistent=False)
    assert (
        list(internals.unsaved_buffers(module)) == list(internals.buffer_table(module)) == ["mask"]
    )
    internals.share_layers(twin, module)
    assert internals.submodule(twin, "0") is module[0]

    def refuse(*args):
        raise AssertionError("the hook is still there")

    module[0].register_forward_pre_hook(refuse)
    module.register_state_dict_post_hook(refuse)
    internals.remove_hooks(module, [refuse])
    assert module(torch.ones(1)).shape == module.state_dict()["0.bias"].shape


def test_a_modules_layers_can_be_swapped_or_set_aside():
    module = nn.Sequential(nn.Linear(1, 1))
    module.register_forward_hook(lambda *args: None)
    assert [len(hooks) for hooks in internals.call_hooks(module)] == [0, 1]
    assert [len(table) for table in internals.layer_tables(module[0])] == [0, 2, 0]
    twin = internals.with_children(module, {"0": torch.neg})
    assert twin(torch.ones(1)) == -1
    before = internals.set_layers_aside(module)
    assert not module.state_dict()
    vars(module).update(before)
    assert len(module.state_dict()) == 2


def test_a_state_dict_carries_notes_to_the_module_that_loads_it():
    module, heard = nn.Linear(1, 1), []
    module.register_load_state_dict_pre_hook(lambda *args: heard.append(args[3]["note"]))
    state = internals.with_state_notes(dict(module.state_dict()), {"note": 7})
    module.load_state_dict(state)
    assert heard == [internals.state_notes(state)["note"]] == [7]


def test_the_innermost_function_mode_can_be_lifted():
    with torch.device("meta"):
        with internals.mode_lifted(torch.overrides._get_current_function_mode()):
            assert torch.ones(1).is_cpu
        assert torch.ones(1).is_meta


def test_load_from_state_dict_is_called_before_shapes_are_checked():
    module = internals.ResizableBuffers()
    module.register_buffer("sums", torch.empty(0))
    module.load_state_dict({"sums": torch.ones(3)})
    assert module.sums.tolist() == [1, 1, 1]


def test_torch_save_goes_through_open_zipfile_writer():
    targets = []
    with internals.before_torch_saves(targets.append):
        torch.save(1, "one.pt")
    assert targets == ["one.pt"]


def test_views_losses_and_metrics_are_recognised():
    assert internals.is_view(torch.ones(2)[0]) and not internals.is_view(torch.ones(2))
    assert internals.is_loss(nn.MSELoss()) and not internals.is_loss(nn.ReLU())
    assert internals.is_metric(MeanMetric()) and not internals.is_metric(nn.ReLU())
    assert internals.metric_counters(MeanMetric())["_update_count"] == 0


def test_numpy_draws_from_mtrand_rand():
    assert np.random.rand.__self__ is internals.numpy_global_generator()


def test_a_forked_worker_is_known_to_mps():
    assert torch.mps._is_in_bad_fork() is False
