"""Giving each stage a module and a state of its own, with only one stage's in memory."""

import gc
from contextlib import ExitStack
from typing import Any

from lightning_unlearn._lightning.children import without_setup
from lightning_unlearn._lightning.module_copies import built_by, copy_of, require_untouched
from lightning_unlearn._runtime.randomness import seed_globals
from lightning_unlearn._weights.module_state import set_modes
from lightning_unlearn._weights.state_files import from_bytes
from lightning_unlearn._weights.stored import put_weights
from lightning_unlearn._weights.taint import STATE_KEYS
from lightning_unlearn.sisa.contents import ShardContents
from lightning_unlearn.sisa.stage import Stage, StageDriver

# A collection takes a tenth of a second, which only so many bytes of weights are worth.
_MOST_LEFT_OVER = 2**26


class StageModules:
    """``modes`` says which parameters start frozen, and which layers in evaluation mode."""

    def __init__(self, contents: ShardContents, modes: dict[str, Any]) -> None:
        self._contents, self._template, self._modes = contents, contents.template, modes
        self._left_over = 0

    def reset_template(self) -> None:
        put_weights(self._template, self._contents.start.state)
        set_modes(self._template, self._modes)

    def new(self) -> Any:
        """One with the starting weights, which may be trained."""
        contents = self._contents
        if not contents.factory:
            return copy_of(self._template, sharing=contents.shared_parameters())
        module = built_by(contents.factory, self._template)
        put_weights(module, contents.start.state)
        set_modes(module, self._modes)
        return module

    def spare(self) -> Any:
        """One that may be asked for its optimisers, and must not be trained."""
        if factory := self._contents.factory:
            return built_by(factory, self._template)
        return copy_of(self._template, sharing=dict(self._template.named_parameters()))

    def free_memory(self) -> None:
        """A finished Trainer and its module refer to each other, so they do not go at once."""
        if self._left_over > _MOST_LEFT_OVER:
            gc.collect()
            self._left_over = 0

    def checkpoint_for(self, stage: Stage, previous: bytes | None) -> dict[str, Any] | None:
        """Always from the file of the stage before, so that a fit and a request cannot differ."""
        self.free_memory()
        if previous is None:
            return None
        checkpoint: dict[str, Any] = from_bytes(previous)
        if stage.is_appended:
            checkpoint = {"state_dict": {k: v for k, v in checkpoint.items() if v is not None}}
        for key in checkpoint.keys() & STATE_KEYS:
            checkpoint[key] = self._contents.start.state | checkpoint[key]
        return checkpoint

    def train(self, driver: StageDriver, checkpoint: dict[str, Any] | None) -> tuple[bytes, str]:
        """The stage's file, and the hash of its weights."""
        contents = self._contents
        with ExitStack() as stack:
            seed_globals(driver.stage.seed)
            module = self.new()
            if not contents.factory:
                stack.enter_context(without_setup(module))
            self._left_over += sum(p.numel() * p.element_size() for p in module.parameters())
            driver.train(contents.for_stage(module), checkpoint)
        require_untouched(self._template)
        module.zero_grad()
        for optimizer in driver.trainer.optimizers:
            optimizer.state.clear()
        checkpoint, driver.checkpoint = driver.checkpoint, None
        return contents.stage_result(module, checkpoint)
