# Two agents for a Redis that runs elsewhere. One holds the lease, and the other stands by. Make the secret first:
#   kubectl create secret generic rreplay --from-file=secret=rreplay.secret
apiVersion: v1
kind: ConfigMap
metadata:
  name: rreplay-eu
data:
  rreplay.toml: |
    site = "eu"
    redis = "redis://redis:6379"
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
  name: rreplay-eu
spec:
  clusterIP: None
  # An agent gets ready through its first sync, for which peers must reach it.
  publishNotReadyAddresses: true
  selector:
    app: rreplay-eu
  ports:
    - {name: peers, port: 7400}
    - {name: http, port: 9400}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: rreplay-eu
spec:
  serviceName: rreplay-eu
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app: rreplay-eu
  template:
    metadata:
      labels:
        app: rreplay-eu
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
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app: rreplay-eu
      containers:
        - name: rreplay
          image: rreplay:0.1.0  # built from deploy/Dockerfile, and pushed to your registry
          env:
            - name: RREPLAY_SECRET
              valueFrom:
                secretKeyRef: {name: rreplay, key: secret}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: RREPLAY_ADVERTISE
              value: $(POD_IP):7400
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
      volumes:
        - name: config
          configMap: {name: rreplay-eu}
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: rreplay
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: rreplay-eu
spec:
  minAvailable: 1
  selector:
    matchLabels:
      app: rreplay-eu
