"""ZeRO stages 2 and 3 train as stage 1 does, whatever they are combined with."""

from plait.state import unit_buffers
from tests.train.test_parity import train_in_legs


def no_view_outlives_its_layer():
    """One that did would still be right, but would keep a whole layer in memory."""

    def take_back(buffer):
        buffer.wait()
        assert not buffer.is_viewed()

    unit_buffers.UnitBuffer.take_back = take_back


def test_stages_change_between_legs_beside_each_axis(new_run, reference):
    legs = [
        "--sharding-stage 3 --sharding 2 --pp 2 --vpp 2 --schedule zero-bubble",
        "--sharding-stage 2 --sep 2 --dp 2 --bucket-size 30000",
        "--sharding-stage 3 --sharding 2 --tp 2 --recompute",
    ]
    run = train_in_legs(new_run(), legs, steps_each=2)
    reference(6).assert_matches(run)
