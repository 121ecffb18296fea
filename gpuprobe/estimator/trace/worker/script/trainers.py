"""Shortens the loops of Hugging Face's Trainer and of Lightning, through their own callbacks."""

from __future__ import annotations

import sys
from functools import partial, wraps
from math import inf, isfinite
from typing import Any

from .imports import after_import
from .loaders import Loaders
from .loops import Loops

# Evaluation and saving come after this step, which is the first to hold the optimizer's state throughout.
_EVALUATED_STEP = 2
# Of a step's micro-batches, the first and the last are run. The others would be like the last.
_MICRO_BATCHES = 2
# Weights that begin to train late get their optimizer's state in one step, and meet it in the next.
_LATE_STEPS = 2


def install(loaders: Loaders) -> None:
    after_import("transformers.trainer", partial(_shorten_trainer, loaders))
    for package in ("lightning.pytorch", "pytorch_lightning"):
        after_import(package, partial(_shorten_lightning, loaders))


def _ending_early(loaders: Loaders, owner: Any, name: str) -> None:
    method = getattr(owner, name)

    @wraps(method)
    def shortened(*args: Any, **kwargs: Any) -> Any:
        with loaders.ending_early():
            return method(*args, **kwargs)

    setattr(owner, name, shortened)


def _shorten_trainer(loaders: Loaders, module: Any) -> None:
    trainer_class = module.Trainer

    class Shorten(module.TrainerCallback):  # type: ignore[misc]
        micro_batches = 0

        def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            self.loop = loaders.loops.begin("Trainer", state.max_steps - state.global_step, may_train=True)
            self.loop.has_loader = True

        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            self.micro_batches = 0
            if not self.loop.advance():
                control.should_training_stop = True
            if self.loop.iterations == _EVALUATED_STEP:
                strategy = getattr(args, "eval_strategy", None) or args.evaluation_strategy
                control.should_evaluate |= strategy != "no"
                control.should_save |= args.save_strategy not in ("no", "best")
                control.should_log = True

        def on_train_end(self, *_: Any, **__: Any) -> None:
            self.loop.close()

    train, training_step = trainer_class.train, trainer_class.training_step

    @wraps(train)
    def train_briefly(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if trainer.args.auto_find_batch_size:
            loaders.loops.session.warn(
                "the first batch size was sized; auto_find_batch_size would go on to smaller ones"
            )
        trainer.remove_callback(Shorten)
        trainer.add_callback(Shorten())
        return train(trainer, *args, **kwargs)

    @wraps(training_step)
    def step_unless_repeated(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        callback = next((each for each in trainer.callback_handler.callbacks if isinstance(each, Shorten)), None)
        if not callback:
            return training_step(trainer, *args, **kwargs)
        callback.micro_batches += 1
        if callback.micro_batches < _MICRO_BATCHES or trainer.accelerator.sync_gradients:
            callback.loss = training_step(trainer, *args, **kwargs)
        return callback.loss

    trainer_class.train, trainer_class.training_step = train_briefly, step_unless_repeated
    _ending_early(loaders, trainer_class, "evaluation_loop")


class _LightningHooks:
    """The methods of the callback, whose base class is that of the package in use."""

    def __init__(self, loops: Loops, package: Any) -> None:
        self._loops, self._package = loops, package
        # The batches still to run as if in the last epoch, once the loop has shown all that the first one does.
        self.late_batches: int | None = None

    def on_train_start(self, trainer: Any, module: Any) -> None:
        epochs = trainer.max_epochs if (trainer.max_epochs or 0) > 0 else inf
        steps = trainer.max_steps * trainer.accumulate_grad_batches if trainer.max_steps > 0 else inf
        batches = min(trainer.num_training_batches * epochs, steps)
        self.loop = self._loops.begin("Lightning", int(batches) if isfinite(batches) else None, may_train=True)
        self.loop.has_loader = True
        self.last_epoch = int(batches - 1) // trainer.num_training_batches if isfinite(batches) else 0
        trainer.accumulate_grad_batches = min(trainer.accumulate_grad_batches, _MICRO_BATCHES)

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any, **__: Any) -> None:
        if self.late_batches is not None:
            self.late_batches -= 1
        elif not self.loop.advance():
            self.late_batches = 0
            if self.last_epoch > trainer.current_epoch:
                self._go_to_last_epoch(trainer, module)
        if self.late_batches == 0:
            # Told to stop, it validates first, if validation is due in this epoch.
            trainer.should_stop = True
            trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None
            if trainer.check_val_every_n_epoch:
                trainer.check_val_every_n_epoch = 1

    def _go_to_last_epoch(self, trainer: Any, module: Any) -> None:
        if any(isinstance(each, self._package.callbacks.BaseFinetuning) for each in trainer.callbacks):
            self._loops.session.leave_out(
                "the layers that a fine-tuning callback unfreezes in later epochs", only_adds=True
            )
        if type(module).on_train_epoch_start is not self._package.LightningModule.on_train_epoch_start:
            self._loops.session.warn(
                "what `on_train_epoch_start` changes in later epochs was not reached, and is not sized"
            )
        progress = trainer.fit_loop.epoch_progress.current
        progress.processed = progress.completed = int(self.last_epoch)
        self.late_batches = _LATE_STEPS * trainer.accumulate_grad_batches

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self.loop.close()
        for growth in self.loop.inner_growths:
            if growth.oldest not in self._loops.session.device.ledger.alive and isfinite(trainer.num_training_batches):
                # The end of the epoch has let it go.
                growth.iterations = int(min(growth.iterations or inf, trainer.num_training_batches))


def _shorten_lightning(loaders: Loaders, package: Any) -> None:
    callback_class = type("Shorten", (_LightningHooks, package.Callback), {})
    fit = package.Trainer.fit

    @wraps(fit)
    def fit_briefly(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        others = [each for each in trainer.callbacks if not isinstance(each, _LightningHooks)]
        trainer.callbacks[:] = [callback_class(loaders.loops, package), *others]
        return fit(trainer, *args, **kwargs)

    package.Trainer.fit = fit_briefly
    for module, name in (("evaluation_loop", "_EvaluationLoop"), ("prediction_loop", "_PredictionLoop")):
        if loop_class := getattr(sys.modules.get(f"{package.__name__}.loops.{module}"), name, None):
            _ending_early(loaders, loop_class, "run")
