"""A simulated H100 for machines with no GPU. docs/gpu.md says what it models.

Its tensors are CPU tensors that report a CUDA device, so code takes its CUDA branches and gets real numbers. Every
kernel runs at once. Beside that, the simulator tracks which orders a real card would be free to run them in, and
reports a fault if one of those orders would change the result.
"""

from tests.simulated_gpu.findings import GpuFault
from tests.simulated_gpu.simulation import Simulation, on_a_gpu, simulate

__all__ = ["GpuFault", "Simulation", "on_a_gpu", "simulate"]
