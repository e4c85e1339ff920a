#!/bin/sh
# sbatch --nodes 8 examples/clusters/slurm.sbatch examples/configs/70b-on-64-gpus.yaml
# The arguments go to `plait train`. Submit the same command again to go on with the run.
#SBATCH --job-name=plait
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --open-mode=append
# Ten minutes before the time limit, the ranks finish their step, save it and exit.
#SBATCH --signal=TERM@600
set -u

# A rank's death ends the step. The next one starts on the same machines, and so finds their snapshots in RAM.
for attempt in $(seq 0 "${MAX_RESTARTS:-3}"); do
    [ "$attempt" = 0 ] || echo "restart $attempt"
    srun --kill-on-bad-exit plait train "$@" && exit 0
done
exit 1
