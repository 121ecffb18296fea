"""cuDNN's workspaces, and the pool that follows from them."""

from gpuprobe.estimator.core.convolution import Convolution, workspace_rules
from gpuprobe.estimator.core.states import Placement
from gpuprobe.estimator.trace.messages import Trace
from gpuprobe.estimator.trace.replay import peaks_of
from gpuprobe.units import MIB

IMAGES = (64, 64, 64, 64)
OPERANDS = 2 * 64 * MIB


def convolution(side, **options):
    return Convolution(input=IMAGES, output=IMAGES, kernel=(side, side), **options)


def choices(each):
    return [round(rule(each) / OPERANDS, 2) for rule in workspace_rules([each])]


def test_what_each_choice_of_kernel_takes():
    assert choices(convolution(3)) == [1, 1]
    assert choices(convolution(3, channels_last=True)) == choices(convolution(3, groups=64)) == [0, 0]
    assert choices(convolution(1)) == [0, 0]
    assert choices(convolution(1, weight_gradient=True)) == [0, 1]
    assert choices(convolution(3, searched=True)) == [1, 1, 2.25]


def test_workspaces_raise_the_pool_and_not_the_need():
    def peaks(each):
        trace = Trace(
            batch_size=64, sizes=[OPERANDS, 0], parts=["activations", "workspaces"], events=[0, 1, ~1],
            convolutions=[(1, each)], units=[], marks=[], layers=(), parameters=0, trainable_parameters=0,
            versions={}, assumptions=(), unmodelled=(), is_pretrained=False,
        )  # fmt: skip
        return peaks_of(trace, Placement(), expandable=False, need_only=False)

    none, usual, searched = (peaks(each) for each in (convolution(1), convolution(3), convolution(3, searched=True)))
    assert none.need == usual.need == searched.need == none.pool < usual.pool < searched.pool
