"""Each private part of Lightning that ``internals.py`` uses, so that a failure names it."""

from operator import attrgetter

import lightning
import pytest
import pytorch_lightning

from lightning_unlearn._lightning import internals
from lightning_unlearn._lightning.packages import from_package_of
from tests.models import Net, trainer

ON_A_TRAINER = """
    _accelerator_connector.cluster_environment _accelerator_connector.use_distributed_sampler
    _callback_connector._attach_model_callbacks _data_connector.attach_data
    _checkpoint_connector._select_ckpt_path _checkpoint_connector.dump_checkpoint
    _checkpoint_connector.resume_start _checkpoint_connector._ckpt_path
    fit_loop._iteration_based_training
    _detect_anomaly _fit_impl _run_sanity_check
    fit_loop.run fit_loop.max_epochs fit_loop.epoch_progress.current.processed
    fit_loop.epoch_loop.batch_progress.total.processed
    strategy._ddp_comm_hook strategy._ddp_comm_state
    fit_loop._combined_loader fit_loop._data_fetcher fit_loop._data_source.dataloader
    fit_loop._data_source.instance fit_loop._data_source.is_module
    fit_loop.epoch_loop.val_loop._data_source.is_defined
    strategy._accelerator strategy._checkpoint_io strategy._launcher strategy._layer_sync
    strategy._lightning_module strategy._lightning_optimizers strategy._model strategy._optimizers
    strategy._parallel_devices strategy._precision_plugin strategy.configure_ddp
    strategy.load_checkpoint strategy.save_checkpoint strategy.process_dataloader
    strategy.setup_distributed logger._experiment logger._version
"""
IN_A_PACKAGE = """
    callbacks.ModelCheckpoint:_ModelCheckpoint__resolve_ckpt_dir
    cli.LightningCLI:_add_arguments cli.LightningCLI:_add_configure_optimizers_method_to_model
    cli.LightningCLI:_add_subcommands cli.LightningCLI:_get cli.LightningCLI:_parser
    cli.LightningCLI:_run_subcommand overrides.distributed._sync_module_states:__call__
    strategies.launchers.multiprocessing._MultiProcessingLauncher:launch
    trainer.connectors.data_connector._request_dataloader:__call__
    utilities.compile.from_compiled:__call__
"""


@pytest.fixture(params=[lightning.pytorch, pytorch_lightning], ids=["lightning", "standalone"])
def built(request):
    package = request.param
    return trainer(package=package, strategy="ddp", logger=package.loggers.CSVLogger("."))


def test_a_trainer_has_the_private_parts(built):
    for path in ON_A_TRAINER.split():
        owner, _, name = path.rpartition(".")
        assert hasattr(attrgetter(owner)(built) if owner else built, name), (
            f"trainer.{path} is gone"
        )


def test_the_package_has_the_private_parts(built):
    for entry in IN_A_PACKAGE.split():
        path, name = entry.split(":")
        assert hasattr(from_package_of(built, path), name), f"{entry} is gone"


def test_a_module_has_the_attributes_that_lightning_manages():
    assert internals.MODULE_ATTRIBUTES - vars(Net()).keys() == set()
    assert Net()._compiler_ctx is None


def test_a_timer_keeps_its_limit_as_duration():
    timer = lightning.pytorch.callbacks.Timer
    assert internals.has_time_limit(timer({"seconds": 5})) and not internals.has_time_limit(timer())
    assert internals.time_limit(timer("00:00:00:05", "epoch")) == {
        "seconds": 5,
        "interval": "epoch",
    }


def test_a_divided_sampler_keeps_the_users_as_sampler():
    own = range(4)
    wrapper = lightning.fabric.utilities.distributed.DistributedSamplerWrapper(own, 2, 0)
    assert internals.undivided_sampler(wrapper) is own


@pytest.mark.parametrize("package", [lightning.pytorch, pytorch_lightning])
def test_what_saving_and_scripting_an_ensemble_relies_on(package):
    saver = package.callbacks.ModelCheckpoint(enable_version_counter=False)
    assert not internals.spares_old_files(saver) and callable(saver._save_checkpoint)
    assert callable(package.core.saving._load_state)
    one, other = package.LightningModule(), package.LightningModule()
    one.save_hyperparameters({"rate": 1})
    internals.share_hyperparameters(other, one)
    assert other.hparams is one.hparams
    with internals.scripting_modules():
        assert one.trainer is None
    with pytest.raises(RuntimeError, match="not attached"):
        _ = one.trainer
