global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: rreplay
    static_configs:
      - targets: ["agent-eu:9400", "agent-us:9400"]
