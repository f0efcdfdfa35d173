# Put your own image in place of shop:1.0, and create the secret `onbeat` as README.md says.

# The ordinary nodes. autoscaling.yaml sets their number; without it, add `replicas: 2`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: onbeat-worker
spec:
  selector:
    matchLabels: {app: onbeat-worker}
  template:
    metadata:
      labels: {app: onbeat-worker}
    spec:
      # On different hosts where there is room, so that the loss of one leaves a node alive.
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: onbeat-worker}
      # At least --shutdown-grace plus 15 s. The default of 30 s is too short.
      terminationGracePeriodSeconds: 45
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: onbeat
          image: shop:1.0
          args:
            - run
            - shop:app
            - --processes=1
            - --health=0.0.0.0:8643
            - --shutdown-grace=25s
            - --workers=16
          env:
            - name: ONBEAT_STORE
              valueFrom:
                secretKeyRef: {name: onbeat, key: ONBEAT_STORE}
            - name: ONBEAT_METRICS_TOKEN
              valueFrom:
                secretKeyRef: {name: onbeat, key: ONBEAT_METRICS_TOKEN}
          ports:
            - {name: health, containerPort: 8643}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: onbeat-worker
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: onbeat-worker}
---
# Nodes that take only the work with require={"gpu": "yes"}. Delete this if you have none.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: onbeat-gpu
spec:
  # An old pod stops first. By default the new one starts first, and waits for ever if no GPU is spare.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: onbeat-gpu}
  template:
    metadata:
      labels: {app: onbeat-gpu}
    spec:
      # Hosts with GPUs usually have this taint, and not every cluster adds the toleration.
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      # At least --shutdown-grace plus 15 s. The default of 30 s is too short.
      terminationGracePeriodSeconds: 45
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: onbeat
          image: shop:1.0
          args:
            - run
            - shop:app
            - --processes=1
            - --health=0.0.0.0:8643
            - --shutdown-grace=25s
            - --workers=2
            - --label=gpu=yes
            - --exclusive
          env:
            - name: ONBEAT_STORE
              valueFrom:
                secretKeyRef: {name: onbeat, key: ONBEAT_STORE}
            - name: ONBEAT_METRICS_TOKEN
              valueFrom:
                secretKeyRef: {name: onbeat, key: ONBEAT_METRICS_TOKEN}
          ports:
            - {name: health, containerPort: 8643}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
# The console exports the metrics of the whole cluster, also while no node is alive.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: onbeat-console
spec:
  replicas: 1
  selector:
    matchLabels: {app: onbeat-console}
  template:
    metadata:
      labels: {app: onbeat-console}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: onbeat
          image: shop:1.0
          args:
            - console
            - --bind=0.0.0.0:8642
          env:
            - name: ONBEAT_STORE
              valueFrom:
                secretKeyRef: {name: onbeat, key: ONBEAT_STORE}
            - name: ONBEAT_METRICS_TOKEN
              valueFrom:
                secretKeyRef: {name: onbeat, key: ONBEAT_METRICS_TOKEN}
            - name: ONBEAT_TOKEN
              valueFrom:
                secretKeyRef: {name: onbeat, key: ONBEAT_TOKEN}
          ports:
            - {name: http, containerPort: 8642}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: onbeat-console
  labels: {app: onbeat-console}
spec:
  selector: {app: onbeat-console}
  ports:
    - {name: http, port: 8642, targetPort: http}
