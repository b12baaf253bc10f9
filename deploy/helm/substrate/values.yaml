# Built from deploy/Dockerfile, and pushed to a registry of yours. None is published.
image: ""
imagePullSecrets: []

# A Secret that you make. Each of its keys becomes a variable of the nodes. It needs SUBSTRATE_ADMIN_KEY, and either
# NATS_PASSWORD (letters and digits) or, with nats.enabled false, SUBSTRATE_GRID. It may have SUBSTRATE_TRACE_STORE,
# SUBSTRATE_GRID_SECRET and, while the secret is being changed, SUBSTRATE_GRID_OLD_SECRET.
secret: substrate

replicas: 2
region: default

# The configuration file of `substrate serve`, as YAML.
config: {}
#  trace_age: 7d
#  models:
#    chat: {source: HuggingFaceTB/SmolLM2-360M-Instruct, pinned: true}

# The server takes its threads and its memory from these limits.
resources:
  limits: {cpu: "4", memory: 8Gi}

# For each node's data, downloads and compiled programs.
storage:
  size: 50Gi
  className: ""

# More of them, such as a share with models.
volumes: []
volumeMounts: []
nodeSelector: {}
tolerations: []

service:
  type: ClusterIP
  annotations: {}

# Needs Prometheus and prometheus-adapter. `replicas` is then the least.
autoscaling:
  enabled: false
  maxReplicas: 8
  refusalsPerSecond: 500m

# For the Prometheus operator. `secret` names a Secret whose `key` is a key with the role monitor.
podMonitor:
  enabled: false
  secret: substrate-monitor
  labels: {}

networkPolicy:
  enabled: true
  # Who may call the nodes, as NetworkPolicy peers. By default, every pod of the namespace.
  callers:
    - podSelector: {}

nats:
  enabled: true
  image: nats:2.10-alpine
  resources:
    # The request is its GOMEMLIMIT, so keep that a fifth under the limit.
    requests: {cpu: 250m, memory: 800Mi}
    limits: {memory: 1Gi}
  # For each of the three servers. They hold the files of every model that is added.
  storage:
    size: 50Gi
    className: ""
