# Alert rules for onbeat; docs/monitoring.md says how to load them.
#
# Every console of a cluster exports the same figures, so rules take the max or the min over
# targets. If two stores use the same namespace, add the label that tells them apart to each `by`
# and `on`.
groups:
  - name: onbeat-cluster
    rules:
      - alert: OnbeatMetricsAbsent
        expr: absent(onbeat_store_up)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No onbeat console is being scraped, so no other onbeat alert can fire
          description: Check the targets and their bearer token.

      - alert: OnbeatStoreDown
        expr: max by (onbeat_namespace) (onbeat_store_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No console can read the store of {{ $labels.onbeat_namespace }}"
          description: Nothing starts without the store. The console's log has the reason.

      - alert: OnbeatNoNodes
        expr: max by (onbeat_namespace) (onbeat_nodes{state="alive"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.onbeat_namespace }} has no live node"
          description: Start one with `onbeat run`.

      - alert: OnbeatNodeStalled
        expr: max by (onbeat_namespace) (onbeat_stalled_nodes) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "A node of {{ $labels.onbeat_namespace }} is alive but not working"
          description: "`onbeat doctor` names it. Restart it, and probe /healthz."

      - alert: OnbeatNodeDied
        expr: |
          max by (onbeat_namespace) (onbeat_nodes{state="dead"})
            > min by (onbeat_namespace) (min_over_time(onbeat_nodes{state="dead"}[15m]))
        labels: {severity: warning}
        annotations:
          summary: "A node of {{ $labels.onbeat_namespace }} died"
          description: It was killed, or lost the store. Look for lost runs.

      - alert: OnbeatClockSkew
        expr: max by (onbeat_namespace) (abs(onbeat_node_clock_offset_seconds)) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A clock in {{ $labels.onbeat_namespace }} is far from the store's"
          description: "`onbeat nodes` shows which. Synchronise it."

  - name: onbeat-jobs
    rules:
      # Unlike increase(), this sees a failure that came while one console replaced another.
      - alert: OnbeatRunFailed
        expr: |
          max by (onbeat_namespace, job_name, outcome) (onbeat_runs_total{outcome=~"failed|lost"})
            > min by (onbeat_namespace, job_name, outcome) (
              min_over_time(onbeat_runs_total{outcome=~"failed|lost"}[15m])
            )
        labels: {severity: warning}
        annotations:
          summary: "A run of {{ $labels.job_name }} ended as {{ $labels.outcome }}"
          description: It will not be retried by itself. `onbeat runs` has the reason.

      - alert: OnbeatJobNotSucceeding
        expr: |
          min by (onbeat_namespace, job_name) (onbeat_job_without_success_seconds)
            > max by (onbeat_namespace, job_name) (onbeat_job_expect_success_every_seconds)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job_name }} has not succeeded within its expect_success_every"
          description: "`onbeat runs` shows what became of its windows."

      - alert: OnbeatJobBehind
        expr: min by (onbeat_namespace, job_name) (onbeat_job_behind_seconds) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_name }} is behind its schedule"
          description: No node fires its windows, or it is catching up. Run `onbeat doctor`.

      # Without any node, OnbeatNoNodes speaks for all jobs.
      - alert: OnbeatJobWithoutNode
        expr: |
          max by (onbeat_namespace, job_name) (onbeat_job_nodes) == 0
            and on (onbeat_namespace, job_name) onbeat_job_paused == 0
            and on (onbeat_namespace) onbeat_nodes{state="alive"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "No live node declares {{ $labels.job_name }}"
          description: Start a node that has it, or pause it.

      - alert: OnbeatQueueBacklog
        expr: |
          min by (onbeat_namespace, kind, job_name) (onbeat_queue_age_seconds) > 600
            unless on (onbeat_namespace, job_name) onbeat_job_paused == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'Runs of {{ or $labels.job_name "scheduled jobs" }} wait too long to start'
          description: Add nodes or workers, or raise the task's concurrency.

  # These take each target's increase first, because a bare Locks is counted by its own process.
  - name: onbeat-locks
    rules:
      - alert: OnbeatLockLost
        expr: max by (onbeat_namespace, lock) (increase(onbeat_lock_losses_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The lock {{ $labels.lock }} ran out while its holder was at work"
          description: Two holders may have overlapped. Look for an outage of the store, or for keep_alive=False with too short an at_most.

      - alert: OnbeatLockAlwaysSkipped
        expr: |
          max by (onbeat_namespace, lock) (increase(onbeat_lock_skips_total[6h])) > 3
            and on (onbeat_namespace, lock) onbeat_lock_skips_total offset 6h
            unless max by (onbeat_namespace, lock) (
              increase((onbeat_lock_attempts_total - onbeat_lock_skips_total)[6h:1m])
            ) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Every attempt at the lock {{ $labels.lock }} was skipped for six hours"
          description: "`onbeat locks` shows its holder and its deadline."
