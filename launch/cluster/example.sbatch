#!/bin/bash
# Trains in 4-hour allocations until the run finishes. `topicmill slurm` generates such a script.
#SBATCH --job-name=topicmill
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=3
#SBATCH --mincpus=64
#SBATCH --mem=115200M
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

run=run
grace=300       # seconds, as in --signal
max_requeues=10 # after failures and preemption
mpi=pmi2        # pmix for Open MPI
cpu_option=--cpu-bind=none # a node's two workers and its server share all its CPUs
train=(topicmill train -o "$run" --resume --topics 1000 corpus.h5)

# The remainder of this script is the same for every job.
list_snapshots() { (cd -- "$run/" && find . -name manifest.h5 | sort) 2>/dev/null; }
initial_snapshots=$(list_snapshots)

# Slurm counts all requeues, including its own. Those at the time limit, one line each in this
# file, are exempt from max_requeues: each follows a new snapshot, so their number is finite.
time_limit_log=$run/.slurm-requeues
time_limit_count=$(grep -csx -- "$SLURM_JOB_ID" "$time_limit_log")
requeue_count=$((${SLURM_RESTART_COUNT:-0} - ${time_limit_count:-0}))

# Usage: check_requeue_limit COUNT EXIT_STATUS
check_requeue_limit() {
  (($1 > max_requeues)) || return 0
  echo "topicmill: the job reached --max-requeues $max_requeues. Submit it again to resume." >&2
  exit "$2"
}
check_requeue_limit "$requeue_count" 1

# Near the time limit, signal the ranks to save a snapshot and stop. If their pass takes too long,
# kill them early enough to requeue; the job then resumes from the last periodic snapshot.
kill_timer_pid=
stop_step() {
  scancel --signal=TERM "$SLURM_JOB_ID"
  { sleep $((grace * 3 / 4)) && kill -KILL "$step_pid"; } &
  kill_timer_pid=$!
}
trap stop_step USR1

step_log=$(mktemp) || exit
trap 'rm -f -- "$step_log"' EXIT

# Sets $status, and copies the step's standard error to $step_log.
run_step() {
  exec 3> >(trap '' TERM USR1 && exec tee -- "$step_log" >&2)
  local tee_pid=$!
  srun --kill-on-bad-exit --mpi="$mpi" "$cpu_option" "${train[@]}" 2>&3 &
  step_pid=$!
  exec 3>&-
  wait "$step_pid" # SIGUSR1 interrupts the first wait
  wait "$step_pid"
  status=$?
  wait "$tee_pid"
}

# Prints why the step failed. $status does not identify the cause: srun returns 137 for any
# MPI_Abort, and 143 whenever it terminates the remaining ranks after one has failed.
get_failure_cause() {
  local job errors first_exit terminated='topicmill: terminated'
  job=$(scontrol show job "$SLURM_JOB_ID")
  errors=$(grep -aE '^(topicmill: |Traceback )|Out Of Memory$' "$step_log" | grep -avx "$terminated")
  first_exit=$(grep -aEm1 "^srun: error: .*: tasks? [0-9,-]+: |^$terminated" "$step_log")
  first_exit=${first_exit:-exit code $status}
  if [[ $job ]] && ! grep -Eq '^ *JobState=(RUNNING|SUSPENDED)' <<<"$job"; then
    echo cancellation # or Slurm is already requeueing the job
  elif grep -q ' PreemptTime=[0-9]' <<<"$job"; then
    echo preemption
  elif [[ $status == 75 || $errors == *' has not answered '* ]]; then
    echo timeout
  elif grep -q '^mpi4py\.MPI\.Exception' "$step_log"; then
    echo crash # the connection to another rank was lost
  elif [[ $errors || $status == 253 ]]; then # 253: a rank exceeded the memory limit
    echo error
  elif [[ $kill_timer_pid ]]; then
    echo time-limit
  elif grep -q MPI_Init "$step_log"; then
    echo mpi-startup
  elif [[ $first_exit =~ code\ (1|2|126|127|255)$ ]]; then
    echo launch-failure # of srun, Python or a container runtime
  elif [[ $first_exit =~ ([Tt]erminated|code\ 143)$ ]]; then
    # SIGTERM without a PreemptTime is from scancel --signal, unless scontrol did not respond.
    [[ $job ]] && echo cancellation || echo preemption
  elif [[ $first_exit == *'code 130' ]]; then
    echo cancellation
  else
    echo crash
  fi
}

# MPI start-up can fail transiently. Retry, so that this does not end a long chain of jobs.
for _ in {1..6}; do
  SECONDS=0
  run_step
  ((status == 0)) && break
  cause=$(get_failure_cause)
  [[ $kill_timer_pid ]] && break
  [[ $cause == mpi-startup || ($cause =~ ^(crash|launch-failure)$ && $SECONDS -lt 30) ]] || break
done
[[ $kill_timer_pid ]] && kill "$kill_timer_pid" 2>/dev/null
((status == 0)) && exit 0

case $cause in
time-limit)
  if [[ $(list_snapshots) == "$initial_snapshots" ]]; then
    echo "topicmill: no pass was saved within the time limit; not requeueing. Raise --time." >&2
    exit "$status"
  fi
  echo "$SLURM_JOB_ID" >>"$time_limit_log"
  ;;
preemption | timeout | crash) check_requeue_limit $((requeue_count + 1)) "$status" ;;
*) exit "$status" ;;
esac
echo "topicmill: requeueing job $SLURM_JOB_ID (cause: $cause)." >&2
scontrol requeue incomplete "$SLURM_JOB_ID" # without "incomplete", a cancelled job would restart
