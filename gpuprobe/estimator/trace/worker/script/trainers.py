"""Shortens the loops of Hugging Face's Trainer and of Lightning, through their own callbacks."""

from __future__ import annotations

import sys
from functools import partial, wraps
from math import isfinite
from typing import Any

from .imports import after_import
from .loaders import Loaders

# Evaluation and saving come after this step, which is the first to hold the optimizer's state throughout.
_EVALUATED_STEP = 2
# Of a step's micro-batches, the first and the last are run. The others would be like the last.
_MICRO_BATCHES = 2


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


def _shorten_lightning(loaders: Loaders, package: Any) -> None:
    class Shorten(package.Callback):  # type: ignore[misc]
        def on_train_start(self, trainer: Any, module: Any) -> None:
            batches = trainer.num_training_batches * (
                trainer.max_epochs if (trainer.max_epochs or 0) > 0 else float("inf")
            )
            if trainer.max_steps > 0:
                batches = min(batches, trainer.max_steps * trainer.accumulate_grad_batches)
            self.loop = loaders.loops.begin("Lightning", int(batches) if isfinite(batches) else None, may_train=True)
            self.loop.has_loader = True
            trainer.accumulate_grad_batches = min(trainer.accumulate_grad_batches, _MICRO_BATCHES)

        def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
            if not self.loop.advance():
                # Told to stop, it validates first, if validation is due in this epoch.
                trainer.should_stop = True
                trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None
                if trainer.check_val_every_n_epoch:
                    trainer.check_val_every_n_epoch = 1

        def on_train_end(self, *_: Any) -> None:
            self.loop.close()

    fit = package.Trainer.fit

    @wraps(fit)
    def fit_briefly(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        trainer.callbacks[:] = [Shorten(), *(each for each in trainer.callbacks if not isinstance(each, Shorten))]
        return fit(trainer, *args, **kwargs)

    package.Trainer.fit = fit_briefly
    for module, name in (("evaluation_loop", "_EvaluationLoop"), ("prediction_loop", "_PredictionLoop")):
        if loop_class := getattr(sys.modules.get(f"{package.__name__}.loops.{module}"), name, None):
            _ending_early(loaders, loop_class, "run")
