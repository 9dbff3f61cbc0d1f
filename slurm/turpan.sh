#!/bin/bash
# sbatch [OPTIONS] slurm/turpan.sh RECIPE [KEY=VALUE]...
# Edit the profile, not this file. Then: python -m toolkit.launch.slurm slurm/turpan.yaml
#SBATCH --job-name=toolkit
#SBATCH --partition=shared
#SBATCH --cpus-per-task=8
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:1
#SBATCH --time=00:30:00
#SBATCH --signal=B:USR1@120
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
    log="logs/${SLURM_JOB_NAME:?}-${SLURM_JOB_ID:?}.out" errors="logs/${SLURM_JOB_NAME:?}-${SLURM_JOB_ID:?}.err"
    mkdir -p "$(dirname "$log")" "$(dirname "$errors")" && exec >>"$log" 2>>"$errors" || exit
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

binds=("${PWD:?}" /tmpdir /work)

srun --kill-on-bad-exit --export=ALL ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
    apptainer exec --no-eval --nv --pwd "$PWD" "${binds[@]/#/--bind=}" "${TURPAN_IMAGE:?}" \
    bash -c '
        export HF_HUB_OFFLINE=1
        export WANDB_MODE=offline
        export PATH="${PATH:+$PATH:}${HOME:?}/.local/bin"
        export UV_CACHE_DIR="/tmpdir/${USER:?}/cache/uv"
        export HF_HUB_CACHE="/tmpdir/${USER:?}/cache/huggingface/hub"
        export HF_DATASETS_CACHE="/tmpdir/${USER:?}/cache/huggingface/datasets"
        export TOOLKIT_CACHE="/tmpdir/${USER:?}/cache/toolkit"
        export UV_PROJECT_ENVIRONMENT="/tmpdir/${USER:?}/envs/toolkit"
        export VIRTUAL_ENV="$UV_PROJECT_ENVIRONMENT"
        exec uv run --no-sync "$@"
    ' toolkit toolkit train "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done  # A signal ends `wait` early.
wait "$step"
status=$?

if [[ $(job State) != COMPLETING && ($status == 0 || -e $TOOLKIT_JOB/warned) && -e $TOOLKIT_JOB/unfinished ]]; then
    carry_on "$@"
    status=$?
fi
exit "$status"
