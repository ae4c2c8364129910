groups:
  - name: rreplay
    rules:
      - alert: RreplayAgentDown
        expr: up{job="rreplay"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The agent does not answer."
          runbook: docs/runbook.md#rreplayagentdown

      - alert: RreplayPeerLagging
        expr: rreplay_peer_lag_seconds > 30
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A peer is over 30 seconds behind, or out of reach."
          runbook: docs/runbook.md#rreplaypeerlagging

      - alert: RreplayRingRunningOut
        expr: rreplay_ring_time_left_seconds < 1800 and on (instance) max by (instance) (rreplay_peer_lag_seconds) > 30
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Within 30 minutes a ring overwrites frames that a site needs."
          runbook: docs/runbook.md#rreplayringrunningout

      - alert: RreplayRedisUnreachable
        expr: rreplay_shard_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The agent cannot tail a shard."
          runbook: docs/runbook.md#rreplayredisunreachable

      - alert: RreplayNotReady
        expr: rreplay_ready == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The agent has not been ready for 30 minutes."
          runbook: docs/runbook.md#rreplaynotready

      - alert: RreplayWritesWaiting
        expr: rreplay_shard_refusing == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Redis refuses remote writes, which wait."
          runbook: docs/runbook.md#rreplaywriteswaiting

      - alert: RreplayWritesRefused
        expr: increase(rreplay_conflicts_total{reason=~"refused|read_only"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Writes were refused."
          runbook: docs/runbook.md#rreplaywritesrefused

      - alert: RreplayWindowStuck
        expr: rreplay_window_age_seconds > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Writes have not become stable for 15 minutes."
          runbook: docs/runbook.md#rreplaywindowstuck

      - alert: RreplayClockSkew
        expr: abs(rreplay_peer_clock_skew_seconds) > 5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Two sites' clocks are over 5 seconds apart."
          runbook: docs/runbook.md#rreplayclockskew

      - alert: RreplayDiskErrors
        expr: increase(rreplay_disk_errors_total[10m]) > 0 or increase(rreplay_frames_mended_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "A ring could not be written, or was damaged."
          runbook: docs/runbook.md#rreplaydiskerrors

      - alert: RreplayQueueShared
        expr: increase(rreplay_mends_total{kind="census"}[10m]) > 0
        labels: {severity: info}
        annotations:
          summary: "Two sites take from one queue, so an element can be delivered twice."
          runbook: docs/runbook.md#rreplayqueueshared

      - alert: RreplayProblem
        expr: rreplay_problems > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "`rreplay status` has listed a problem for 15 minutes."
          runbook: docs/runbook.md#rreplayproblem

      - alert: RreplayDrift
        expr: rreplay_verify_differing_keys > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Keys differ between two sites."
          runbook: docs/runbook.md#rreplaydrift
