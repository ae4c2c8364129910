apiVersion: 1
providers:
  - name: rreplay
    type: file
    options:
      path: /etc/grafana/dashboards
