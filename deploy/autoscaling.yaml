# Scales the nodes of kubernetes.yaml. It needs KEDA and the Prometheus Operator.
# Set serverAddress to your Prometheus, and onbeat_namespace to your Scheduler's namespace.
# If that Prometheus also scrapes another store with the same onbeat_namespace, such as staging's,
# add namespace="YOUR KUBERNETES NAMESPACE" to each selector, or the busier one scales both.

apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  # Add the labels by which your Prometheus selects its ServiceMonitors.
  name: onbeat-console
spec:
  selector:
    matchLabels: {app: onbeat-console}
  endpoints:
    - port: http
      path: /metrics
      interval: 15s
      authorization:
        credentials: {name: onbeat, key: ONBEAT_METRICS_TOKEN}
---
# Two stay, so that windows fire on time even when one dies.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: onbeat-worker
spec:
  scaleTargetRef:
    name: onbeat-worker
  minReplicaCount: 2
  maxReplicaCount: 20
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: |
          max(onbeat_startable_runs{onbeat_namespace="default", require="none"})
          + max(onbeat_claimed_runs{onbeat_namespace="default", require="none"})
        # The runs that one pod takes at once, which is --workers times --processes.
        threshold: "16"
        # Without the metrics, the number of pods stays as it is.
        ignoreNullValues: "false"
---
# These run only while there is work for them.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: onbeat-gpu
spec:
  scaleTargetRef:
    name: onbeat-gpu
  minReplicaCount: 0
  maxReplicaCount: 4
  pollingInterval: 15
  cooldownPeriod: 300
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: |
          max(onbeat_startable_runs{onbeat_namespace="default", require="gpu=yes"})
          + max(onbeat_claimed_runs{onbeat_namespace="default", require="gpu=yes"})
        # The runs that one pod takes at once, which is --workers times --processes.
        threshold: "2"
        # Without the metrics, the number of pods stays as it is.
        ignoreNullValues: "false"
