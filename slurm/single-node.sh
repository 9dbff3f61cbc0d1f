#!/bin/bash
# sbatch [OPTIONS] slurm/single-node.sh RECIPE [KEY=VALUE]...
# Edit the profile, not this file. Then: python -m toolkit.launch.slurm slurm/single-node.yaml
#SBATCH --job-name=toolkit
#SBATCH --cpus-per-task=32
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:4
#SBATCH --time=1-0
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --output=/dev/null
#SBATCH --open-mode=append
# shellcheck disable=SC1090,SC1091,SC2016,SC2317

# The tasks save and pause once `warned` is in this folder, and keep `unfinished` there while the run is to go on.
export TOOLKIT_JOB=$PWD/.toolkit-job-$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}
trap 'mkdir -p "$TOOLKIT_JOB"; touch "$TOOLKIT_JOB/warned"' USR1
trap 'rm -rf "$TOOLKIT_JOB"' EXIT

# SLURM would not create a log's folder, so the log is opened here, unless sbatch was given --output.
if [[ /dev/stdout -ef /dev/null ]]; then
    log="logs/${SLURM_JOB_NAME:?}-${SLURM_JOB_ID:?}.out"
    mkdir -p "$(dirname "$log")" && exec >>"$log" 2>&1 || exit
fi
mkdir -p "$TOOLKIT_JOB" && readlink "/proc/$$/fd/1" >"$TOOLKIT_JOB/log" || exit

job() { squeue --noheader --jobs="$SLURM_JOB_ID" --Format="$1:"; }

carry_on() {
    rm "$TOOLKIT_JOB/unfinished" 2>/dev/null || return 0
    scontrol requeue "$SLURM_JOB_ID" && return
    TOOLKIT_PREDECESSOR=$SLURM_JOB_ID sbatch --dependency="afterany:$SLURM_JOB_ID" --job-name="$SLURM_JOB_NAME" \
        --partition="$SLURM_JOB_PARTITION" --nodes="$SLURM_JOB_NUM_NODES" --time="$(job TimeLimit)" "$0" "$@"
}
trap '[[ $(job Reason) != TimeLimit ]] || carry_on "$@"' TERM

export PATH="${PATH:+$PATH:}${PWD:?}/.venv/bin"

srun --kill-on-bad-exit --export=ALL ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
    toolkit train "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done  # A signal ends `wait` early.
wait "$step"
status=$?

if [[ $(job State) != COMPLETING && ($status == 0 || -e $TOOLKIT_JOB/warned) && -e $TOOLKIT_JOB/unfinished ]]; then
    carry_on "$@"
    status=$?
fi
exit "$status"
