"""Subcommands and optimisers in LightningCLI."""

from functools import partial
from types import MethodType
from typing import Any, ClassVar

from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, instantiate_class

from lightning_unlearn._runtime.patches import patched


class ExtensibleCLI(LightningCLI):
    """A LightningCLI that can have subcommands which are no methods of the Trainer."""

    own_subcommands: ClassVar[dict[str, str]] = {}
    """Their names and descriptions."""

    def add_own_options(self, subcommand: str, parser: LightningArgumentParser) -> None:
        raise NotImplementedError

    def run_own_subcommand(self, subcommand: str) -> None:
        raise NotImplementedError

    def configured(self, key: str) -> Any:
        """An option of the chosen subcommand; None if the arguments were never parsed."""
        return self._get(self.config, key) if hasattr(self, "config") else None

    def _add_subcommands(self, parser: LightningArgumentParser, **kwargs: Any) -> None:
        # Lightning takes each subcommand's options from the Trainer's method of that name.
        own = self.own_subcommands
        theirs = {name: skip for name, skip in self.subcommands().items() if name not in own}
        with patched(self, subcommands=lambda: theirs):
            super()._add_subcommands(parser, **kwargs)
        assert parser._subcommands_action is not None
        for name, description in own.items():
            subparser = self.init_parser(**{"description": description, **kwargs.get(name, {})})
            self.add_own_options(name, subparser)
            self._add_arguments(subparser)
            self._subcommand_parsers[name] = subparser
            parser._subcommands_action.add_subcommand(name, subparser, help=description)

    def _run_subcommand(self, subcommand: str) -> None:
        if subcommand in self.own_subcommands:
            self.run_own_subcommand(subcommand)
        else:
            super()._run_subcommand(subcommand)

    def _add_configure_optimizers_method_to_model(self, subcommand: str | None) -> None:
        """Lightning builds ``--optimizer`` once, but every shard and replay needs a new one."""
        before = vars(self.model).get("configure_optimizers")
        super()._add_configure_optimizers_method_to_model(subcommand)
        if vars(self.model).get("configure_optimizers") is not before:
            parser = self._parser(subcommand)
            inits = map(self._automatic, (parser._optimizers, parser._lr_schedulers))
            build = partial(_build_optimizers, self.configure_optimizers, *inits)
            build.__code__ = _build_optimizers.__code__  # type: ignore[attr-defined]
            self.model.configure_optimizers = MethodType(build, self.model)

    def _automatic(self, register: dict[str, tuple[Any, str]]) -> Any:
        for key, (kind, link) in register.items():
            if link == "AUTOMATIC":
                init = self._get(self.config_init, key)
                if isinstance(kind, tuple):
                    return init
                path = f"{kind.__module__}.{kind.__name__}"
                return {"class_path": path, "init_args": init.as_dict() if init else {}}
        return None


def _build_optimizers(configure: Any, optimizer: Any, scheduler: Any, module: Any) -> Any:
    built = instantiate_class(module.parameters(), optimizer)
    return configure(module, built, instantiate_class(built, scheduler) if scheduler else None)
