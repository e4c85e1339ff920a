"""Python imports this as it starts, since a simulation puts this folder on the PYTHONPATH of its children."""

import os
import sys

# A fork server outlives the simulation that started it. Its children join one by one: see simulation.py.
_is_multiprocessing = any(word.startswith("from multiprocessing.") for word in sys.orig_argv)

if "SIMULATED_GPU" in os.environ and not _is_multiprocessing:
    sys.path.append(os.path.abspath(os.path.join(__file__, "../../../..")))
    from tests.simulated_gpu.simulation import join

    join(os.environ["SIMULATED_GPU"])
