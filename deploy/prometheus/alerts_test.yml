# promtool test rules alerts_test.yml
# In each test the instance named bad must fire, and the one named good must not.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - {series: 'up{instance="good", job="rreplay"}', values: "1x40"}
      - {series: 'up{instance="bad", job="rreplay"}', values: "0x40"}
    alert_rule_test:
      - eval_time: 35m
        alertname: RreplayAgentDown
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad, job: "rreplay"}
            exp_annotations:
              summary: "The agent does not answer."
              runbook: docs/runbook.md#rreplayagentdown

  - interval: 1m
    input_series:
      - {series: 'rreplay_peer_lag_seconds{instance="good", peer="us"}', values: "29x40"}
      - {series: 'rreplay_peer_lag_seconds{instance="bad", peer="us"}', values: "31+60x40"}
    alert_rule_test:
      - eval_time: 35m
        alertname: RreplayPeerLagging
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad, peer: "us"}
            exp_annotations:
              summary: "A peer is over 30 seconds behind, or out of reach."
              runbook: docs/runbook.md#rreplaypeerlagging

  - interval: 1m
    input_series:
      - {series: 'rreplay_ring_time_left_seconds{instance="good", origin="eu"}', values: "1900x40"}
      - {series: 'rreplay_ring_time_left_seconds{instance="bad", origin="eu"}', values: "1700x40"}
      - {series: 'rreplay_peer_lag_seconds{instance="good", peer="us"}', values: "60x40"}
      - {series: 'rreplay_peer_lag_seconds{instance="bad", peer="us"}', values: "60x40"}
    alert_rule_test:
      - eval_time: 35m
        alertname: RreplayRingRunningOut
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, origin: "eu"}
            exp_annotations:
              summary: "Within 30 minutes a ring overwrites frames that a site needs."
              runbook: docs/runbook.md#rreplayringrunningout

  - interval: 1m
    input_series:
      - {series: 'rreplay_shard_up{instance="good", shard="0"}', values: "1x40"}
      - {series: 'rreplay_shard_up{instance="bad", shard="0"}', values: "0x40"}
    alert_rule_test:
      - eval_time: 35m
        alertname: RreplayRedisUnreachable
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad, shard: "0"}
            exp_annotations:
              summary: "The agent cannot tail a shard."
              runbook: docs/runbook.md#rreplayredisunreachable

  - interval: 1m
    input_series:
      - {series: 'rreplay_ready{instance="good"}', values: "1x40"}
      - {series: 'rreplay_ready{instance="bad"}', values: "0x40"}
    alert_rule_test:
      - eval_time: 35m
        alertname: RreplayNotReady
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: "The agent has not been ready for 30 minutes."
              runbook: docs/runbook.md#rreplaynotready

  - interval: 1m
    input_series:
      - {series: 'rreplay_shard_refusing{instance="good", shard="0"}', values: "0x40"}
      - {series: 'rreplay_shard_refusing{instance="bad", shard="0"}', values: "1x40"}
    alert_rule_test:
      - eval_time: 35m
        alertname: RreplayWritesWaiting
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad, shard: "0"}
            exp_annotations:
              summary: "Redis refuses remote writes, which wait."
              runbook: docs/runbook.md#rreplaywriteswaiting

  - interval: 1m
    input_series:
      - {series: 'rreplay_conflicts_total{instance="good", reason="refused"}', values: "3x40"}
      - {series: 'rreplay_conflicts_total{instance="bad", reason="refused"}', values: "0+1x40"}
    alert_rule_test:
      - eval_time: 35m
        alertname: RreplayWritesRefused
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, reason: "refused"}
            exp_annotations:
              summary: "Writes were refused."
              runbook: docs/runbook.md#rreplaywritesrefused

  - interval: 1m
    input_series:
      - {series: 'rreplay_window_age_seconds{instance="good", shard="0"}', values: "1x40"}
      - {series: 'rreplay_window_age_seconds{instance="bad", shard="0"}', values: "901+60x40"}
    alert_rule_test:
      - eval_time: 35m
        alertname: RreplayWindowStuck
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, shard: "0"}
            exp_annotations:
              summary: "Writes have not become stable for 15 minutes."
              runbook: docs/runbook.md#rreplaywindowstuck

  - interval: 1m
    input_series:
      - {series: 'rreplay_peer_clock_skew_seconds{instance="good", peer="us"}', values: "0.1x40"}
      - {series: 'rreplay_peer_clock_skew_seconds{instance="bad", peer="us"}', values: "-6x40"}
    alert_rule_test:
      - eval_time: 35m
        alertname: RreplayClockSkew
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, peer: "us"}
            exp_annotations:
              summary: "Two sites' clocks are over 5 seconds apart."
              runbook: docs/runbook.md#rreplayclockskew

  - interval: 1m
    input_series:
      - {series: 'rreplay_disk_errors_total{instance="good"}', values: "0x40"}
      - {series: 'rreplay_disk_errors_total{instance="bad"}', values: "0+1x40"}
    alert_rule_test:
      - eval_time: 35m
        alertname: RreplayDiskErrors
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations:
              summary: "A ring could not be written, or was damaged."
              runbook: docs/runbook.md#rreplaydiskerrors

  - interval: 1m
    input_series:
      - {series: 'rreplay_mends_total{instance="good", kind="census"}', values: "0x40"}
      - {series: 'rreplay_mends_total{instance="bad", kind="census"}', values: "0+1x40"}
    alert_rule_test:
      - eval_time: 35m
        alertname: RreplayQueueShared
        exp_alerts:
          - exp_labels: {severity: info, instance: bad, kind: "census"}
            exp_annotations:
              summary: "Two sites take from one queue, so an element can be delivered twice."
              runbook: docs/runbook.md#rreplayqueueshared

  - interval: 1m
    input_series:
      - {series: 'rreplay_problems{instance="good"}', values: "0x40"}
      - {series: 'rreplay_problems{instance="bad"}', values: "1x40"}
    alert_rule_test:
      - eval_time: 35m
        alertname: RreplayProblem
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: "`rreplay status` has listed a problem for 15 minutes."
              runbook: docs/runbook.md#rreplayproblem

  - interval: 1m
    input_series:
      - {series: 'rreplay_verify_differing_keys{instance="good", peer="us"}', values: "0x40"}
      - {series: 'rreplay_verify_differing_keys{instance="bad", peer="us"}', values: "2x40"}
    alert_rule_test:
      - eval_time: 35m
        alertname: RreplayDrift
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, peer: "us"}
            exp_annotations:
              summary: "Keys differ between two sites."
              runbook: docs/runbook.md#rreplaydrift
