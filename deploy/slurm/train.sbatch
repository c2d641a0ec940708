#!/bin/bash
# sbatch train.sbatch train.py [ARGUMENT...]
#
# A root daemon on the first node, and a daemon on each node that forwards to it. Nothing need be installed
# as root. Submit it from a folder that all nodes see, with trainvitals and torchrun on PATH.
#SBATCH --job-name=train
#SBATCH --nodes=2
# One torchrun a node, which starts the ranks.
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
set -euo pipefail

# This script runs on the first node.
nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export FIRST_NODE=${nodes%%$'\n'*}
# By the job's number, so that they miss a system daemon's ports and those of a job that has just ended.
export TORCH_PORT=$((20000 + SLURM_JOB_ID % 3000 * 3))
export ROOT_PORT=$((TORCH_PORT + 1))
metrics_port=$((TORCH_PORT + 2))

# Keys for this job alone, in a folder that only its user can open.
KEYS=$(mktemp -d "$PWD/.trainvitals-keys-XXXXXX")
export KEYS
sockets=$(mktemp -d)
# Set PROMETHEUS_TARGETS to Prometheus's targets folder, and it scrapes the root while the job runs.
target=${PROMETHEUS_TARGETS:-$sockets}/daemons-$SLURM_JOB_ID.yml
trap 'rm -rf "$KEYS" "$sockets" "$target"' EXIT
trainvitals keygen "$KEYS" > /dev/null

# It raises the incidents and writes the whole archive, to ./vitals/JOBNAME-JOBID.
trainvitals daemon --endpoint "ipc://$sockets/root.sock" --archive vitals --keys "$KEYS" \
    --listen "tcp://0.0.0.0:$ROOT_PORT" --metrics "0.0.0.0:$metrics_port" &
root=$!
# A signal that came before it had started would be lost. If it fails, the job trains without it.
while [[ ! -S $sockets/root.sock ]] && kill -0 "$root"; do sleep 0.1; done
echo "- targets: [\"$FIRST_NODE:$metrics_port\"]" > "$target"

# shellcheck disable=SC2317 # srun's shell calls it.
on_each_node() {
    # The node's backlog and partial archive stay on its own disk.
    exec trainvitals run --upstream "tcp://$FIRST_NODE:$ROOT_PORT" --keys "$KEYS" --metrics 127.0.0.1:0 \
        --archive "${TMPDIR:-/tmp}/trainvitals-$SLURM_JOB_ID-$SLURM_NODEID" -- \
        torchrun --nnodes "$SLURM_JOB_NUM_NODES" --node-rank "$SLURM_NODEID" \
        --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" --master-addr "$FIRST_NODE" --master-port "$TORCH_PORT" "$@"
}
export -f on_each_node

status=0
srun --kill-on-bad-exit bash -c 'on_each_node "$@"' bash "$@" || status=$?
# It completes the archive before it exits. The job's status is the training's, whatever became of it.
kill "$root" || true
wait "$root" || true
exit "$status"
