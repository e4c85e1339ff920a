from plait.optim.loss_scale import LossScale


def after(scale, good_steps):
    for _ in range(good_steps):
        scale.observe(skipped=False)
    return scale.value


def test_the_scale_doubles_after_each_thousand_good_steps_in_a_row():
    scale = LossScale.initial(dynamic=True)
    assert [after(scale, steps) for steps in (999, 1, 999, 1, 500)] == [2**16, 2**17, 2**17, 2**18, 2**18]
    scale.observe(skipped=True)
    assert [after(scale, steps) for steps in (999, 1)] == [2**17, 2**18]


def test_a_fixed_scale_never_grows():
    assert after(LossScale.initial(dynamic=False), 2000) == 1
