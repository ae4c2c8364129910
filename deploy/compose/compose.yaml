# Two sites, Prometheus and Grafana, published on loopback only. In this folder:
#   export RREPLAY_SECRET=$(openssl rand -hex 32)
#   docker compose up --build
x-redis: &redis
  image: redis:7.4
  command: ["redis-server", "--repl-backlog-size", "64mb"]

x-agent: &agent
  build:
    context: ../..
    dockerfile: deploy/Dockerfile
  environment:
    RREPLAY_SECRET: ${RREPLAY_SECRET:?set it to the output of openssl rand -hex 32}
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

services:
  redis-eu:
    <<: *redis
    ports: ["127.0.0.1:7001:6379"]
    volumes: ["redis-eu:/data"]
  redis-us:
    <<: *redis
    ports: ["127.0.0.1:7002:6379"]
    volumes: ["redis-us:/data"]
  agent-eu:
    <<: *agent
    depends_on: [redis-eu]
    volumes: ["./eu.toml:/etc/rreplay/rreplay.toml:ro", "agent-eu:/var/lib/rreplay"]
  agent-us:
    <<: *agent
    depends_on: [redis-us]
    volumes: ["./us.toml:/etc/rreplay/rreplay.toml:ro", "agent-us:/var/lib/rreplay"]
  prometheus:
    image: prom/prometheus:v2.53.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ../prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
  grafana:
    image: grafana/grafana:11.1.0
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ../grafana/datasource.yml:/etc/grafana/provisioning/datasources/rreplay.yml:ro
      - ../grafana/provider.yml:/etc/grafana/provisioning/dashboards/rreplay.yml:ro
      - ../grafana/dashboard.json:/etc/grafana/dashboards/rreplay.json:ro

volumes:
  redis-eu:
  redis-us:
  agent-eu:
  agent-us:
