# One Redis with its agent in the same pod. Make the secrets first:
#   kubectl create secret generic redis --from-literal=password=$(openssl rand -hex 32)
#   kubectl create secret generic rreplay --from-file=secret=rreplay.secret
apiVersion: v1
kind: ConfigMap
metadata:
  name: redis-eu
data:
  rreplay.toml: |
    site = "eu"
    redis = "redis://127.0.0.1:6379"
    listen = "0.0.0.0:7400"
    http = "0.0.0.0:9400"
    data_dir = "/var/lib/rreplay/data"
    disk_budget = "9gb"
    log_format = "json"

    [peers.us]
    addresses = ["us.example.com:7400"]
---
apiVersion: v1
kind: Service
metadata:
  name: redis-eu
spec:
  clusterIP: None
  # An agent gets ready through its first sync, for which peers must reach it.
  publishNotReadyAddresses: true
  selector:
    app: redis-eu
  ports:
    - {name: peers, port: 7400}
    - {name: http, port: 9400}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: redis-eu
spec:
  serviceName: redis-eu
  replicas: 1
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app: redis-eu
  template:
    metadata:
      labels:
        app: redis-eu
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: rreplay
          image: rreplay:0.1.0  # built from deploy/Dockerfile, and pushed to your registry
          env:
            - name: RREPLAY_SECRET
              valueFrom:
                secretKeyRef: {name: rreplay, key: secret}
            - name: RREPLAY_REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: redis, key: password}
          ports:
            - {name: peers, containerPort: 7400}
            - {name: http, containerPort: 9400}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 12
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/rreplay, readOnly: true}
            - {name: rreplay, mountPath: /var/lib/rreplay}
            - {name: tmp, mountPath: /tmp}
        - name: redis
          image: redis:7.4
          args: ["--repl-backlog-size", "64mb", "--requirepass", "$(PASSWORD)"]
          env:
            - name: PASSWORD
              valueFrom:
                secretKeyRef: {name: redis, key: password}
          ports:
            - {name: redis, containerPort: 6379}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: redis, mountPath: /data}
      volumes:
        - name: config
          configMap: {name: redis-eu}
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: rreplay
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
    - metadata:
        name: redis
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: redis
spec:
  # Clients must reach Redis whatever the state of its agent.
  publishNotReadyAddresses: true
  selector:
    app: redis-eu
  ports:
    - {name: redis, port: 6379}
