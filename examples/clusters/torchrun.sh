#!/bin/sh
# Run this on every machine of the job, with the same values on each:
#   NODES=8 HEAD=node0 examples/clusters/torchrun.sh examples/configs/70b-on-64-gpus.yaml
# HEAD is one of the machines, by a name that all of them resolve. The arguments go to `plait train`.
set -eu

exec torchrun \
    --nnodes "$NODES" --nproc-per-node "${GPUS_PER_NODE:-gpu}" \
    --rdzv-backend c10d --rdzv-endpoint "$HEAD:${PORT:-29400}" --rdzv-id plait \
    --max-restarts "${MAX_RESTARTS:-3}" \
    -m plait train "$@"
