"""What to do about non-finite steps: lower fp16's loss scale, and give up when that cannot help."""

from dataclasses import dataclass

from plait.errors import PlaitError

MOST_SKIPS_IN_A_ROW = 10
_STEPS_TO_GROW = 1000


@dataclass
class LossScale:
    dynamic: bool
    value: float = 1.0
    good_steps: int = 0
    skips_in_a_row: int = 0  # Counted once the scale is down to 1, since above that an overflow is to be expected.

    @classmethod
    def initial(cls, *, dynamic: bool) -> "LossScale":
        return cls(dynamic, 2.0**16 if dynamic else 1.0)

    def observe(self, *, skipped: bool) -> None:
        self.good_steps = 0 if skipped else self.good_steps + 1
        if not skipped:
            self.skips_in_a_row = 0
            if self.dynamic and self.good_steps % _STEPS_TO_GROW == 0:
                self.value *= 2
        elif self.value > 1:
            self.value /= 2
        else:
            self.skips_in_a_row += 1
        if self.skips_in_a_row >= MOST_SKIPS_IN_A_ROW:
            raise PlaitError(
                f"the loss or its gradient was not finite in {MOST_SKIPS_IN_A_ROW} steps in a row, so training stops. "
                "None of them changed the weights. Try a lower learning rate, or bf16 in place of fp16."
            )
