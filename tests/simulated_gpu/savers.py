"""A shortcut for tests that are not about the saver's start. On the simulated GPU it can be a fork, as on the CPU."""

from plait.snapshot.saver import client, process
from tests.simulated_gpu.runtime import pass_for_a_new_process


def fork_savers(setattr=setattr):
    become_saver = process._become_saver

    def become_saver_afresh(*arguments):
        pass_for_a_new_process()
        become_saver(*arguments)

    setattr(client, "can_fork", lambda device: True)
    setattr(process, "_become_saver", become_saver_afresh)
