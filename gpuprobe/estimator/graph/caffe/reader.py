"""Caffe: a net file, or a solver file with the nets that it names."""

from __future__ import annotations

from pathlib import Path

from gpuprobe.estimator.graph.caffe.net import CaffeNet, Source, State
from gpuprobe.estimator.graph.caffe.prototxt import Message, parse
from gpuprobe.estimator.graph.model import LARGEST_TEXT, Model
from gpuprobe.estimator.graph.options import Options, brief
from gpuprobe.estimator.graph.shapes import LayerError
from gpuprobe.job.spec import Job, Optimizer
from gpuprobe.text import read_text

Staged = tuple[Source, State]

_NET_KEYS = ("train_net_param", "train_net", "net_param", "net")
# AdaDelta keeps two histories, as Adam does.
_SOLVERS: dict[str, Optimizer] = {
    "sgd": "sgd-momentum",
    "nesterov": "sgd-momentum",
    "adagrad": "adagrad",
    "rmsprop": "rmsprop",
    "adam": "adam",
    "adadelta": "adam",
}
_MOST_TEST_NETS = 16


def read(job: Job, path: Path, training: bool) -> Model:
    source = _source(path)
    try:
        if any(key in source.net for key in _NET_KEYS):
            return _from_solver(job, source, training)
        tests = [(source, state) for state in _test_states(source)]
        if training and job.eval_batch_size and not tests:
            tests = [(source, _state(source, "test"))]
        if training:
            return _model(job, (source, _state(source, "train")), tests)
        return _model(job, tests[0] if tests else (source, _state(source, "test")), [])
    except LayerError as error:
        raise source.error(str(error)) from None


def _source(path: Path) -> Source:
    text = read_text(path, LARGEST_TEXT)
    return Source(path, text, parse(text, path))


def _model(job: Job, main: Staged, tests: list[Staged]) -> Model:
    if len(tests) > _MOST_TEST_NETS:
        raise LayerError(f"has {len(tests)} test nets; the limit is {_MOST_TEST_NETS}")
    net = CaffeNet(*main, job, job.batch_size)
    resident = [CaffeNet(*test, job, job.eval_batch_size) for test in tests]
    notes = [f"a TEST net at batch {test.batch} stays on the card beside the TRAIN net" for test in resident]
    return Model(
        graph=net.graph(),
        rows=net.rows,
        batch_size=net.batch or 1,
        resident=tuple(test.graph() for test in resident),
        settings={"force_backward": Options(main[0].net).flag("force_backward")},
        assumptions=net.assumptions + notes,
    )


def _state(source: Source, phase: str, more: Options | None = None) -> State:
    own, more = Options(source.net).group("state"), more or Options({})
    stages = frozenset(own.texts("stage") + more.texts("stage"))
    return State(phase, stages, more.signed("level", own.signed("level", 0)))


def _test_states(source: Source) -> list[State]:
    """Without a solver, one test net for each set of stages under which the file feeds the TEST phase."""
    states: dict[State, None] = {}
    for layer in source.layers():
        for rule in layer.groups("include") if "bottom" not in layer else ():
            if rule.text("phase", "").lower() == "test":
                states[_state(source, "test", rule)] = None
    return list(states)


def _from_solver(job: Job, source: Source, training: bool) -> Model:
    solver = Options(source.net)
    key = next(key for key in _NET_KEYS if key in source.net)
    net = _named_net(job, source, key, solver.one(key, ""))
    named = [(key, value) for key in ("test_net_param", "test_net") for value in solver.items(key)]
    # Each test_iter without a test net of its own tests the shared net.
    count = min(max(len(solver.items("test_iter")), len(named)), _MOST_TEST_NETS + 1)
    test_nets = [_named_net(job, source, *each) for each in named[:count]]
    test_nets += [net] * (count - len(test_nets)) if key.startswith("net") else []
    states: list[Options | None] = [*solver.groups("test_state"), *[None] * count]
    tests = [(each, _state(each, "test", state)) for each, state in zip(test_nets, states, strict=False)]
    if not training:
        return _model(job, tests[0] if tests else (net, _state(net, "test")), [])
    model = _model(job, (net, _state(net, "train", solver.group("train_state"))), tests)
    model.optimizer = _SOLVERS[solver.choice("type" if "type" in solver else "solver_type", *_SOLVERS)]
    # L1 decay takes the sign of each weight into a blob of its own.
    model.weight_copies = solver.choice("regularization_type", "l2", "l1") == "l1" and "weight_decay" in solver
    if (passes := solver.whole("iter_size", 1)) > 1:
        model.assumptions.append(f"iter_size {passes} adds gradients in place, so it takes no more memory")
    if solver.choice("solver_mode", "gpu", "cpu", "0", "1") in ("cpu", "0"):
        model.assumptions.append("the solver says solver_mode: CPU, but is sized for a GPU")
    return model


def _named_net(job: Job, solver: Source, key: str, value: object) -> Source:
    if isinstance(value, Message):
        return Source(solver.path, solver.text, value)
    # The path is relative to wherever Caffe is started: usually some folder above the solver.
    written = Path(str(value).replace("\\\\", "/").replace("\\", "/"))
    folder = solver.path.absolute().parent
    places = [folder / written, Path(job.folder, written), *(up / written for up in folder.parents)]
    for place in (*places, folder / written.name):
        try:
            if place.is_file():
                return _source(place)
        except OSError:
            continue
    raise LayerError(f"{key} {brief(value)} is not beside the solver, in a folder above it, or beside the job")
