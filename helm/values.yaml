# docs/kubernetes.md explains each value, and examples/ has whole set-ups.

model: "" # Required: a name on the Hugging Face hub, or a folder under /models.
revision: "" # A branch, tag or commit on the hub. Quote one that looks like a number.
servedModelNames: [] # What clients call the model, in place of `model`. Replies have the first.
chatTemplate: "" # Jinja that replaces the model's own: --set-file chatTemplate=FILE.

# These are the same for all workers, or they would not pair.
device: cuda
dtype: auto
kvCacheDtype: auto
tp: 1 # The GPUs of each prefill and decode worker, unless prefill.tp or decode.tp says otherwise.
tpSlices: 0 # A multiple of both, which fixes the bits. 0 is the greater.
expertParallel: false # A rank has whole experts, and with MLA its own requests.
nixlBackend: ucx # Or libfabric, for EFA.
maxModelLen: 0 # 0 leaves the choice to Ekiden, here and below.
maxImageTokens: 0

# A worker with more ranks than a node has GPUs spans nodes, and no pod may ask for more than these.
gpusPerNode: 8
nodesPerWorker: 0 # 0 is as few as hold it.
leaderWorkerSet: # Makes the pods of such workers, in place of StatefulSets. It needs that controller.
  enabled: false
  annotations: {}

# Speculative decoding. It changes no bit, so workers with different values pair.
draft: auto # Or none, ngram, mtp, or a model as in `model`.
draftTokens: 0 # Always draft this many, and not only as many as pay.

image:
  repository: ekiden
  tag: "" # The chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: []

hfToken: ""
apiKey: "" # One key or a list. Without any, only the release's namespace reaches the routers.
anonymous: false # Lets others reach them without a key.
clusterSecret: "" # Without which workers refuse a call. Generated if empty.
checksumSalt: "" # Of the annotation that restarts pods when a secret changes. Generated if empty.
generateSecrets: auto # By helm, or by a job in the cluster. auto is job under `helm template`.
existingSecrets: {} # hfToken, apiKey, clusterSecret or redisUrl, each as {name, key}.
tls: # `secret` names a TLS Secret of your own. Without one, the chart makes certificates.
  gateway: {enabled: false, secret: ""}
  workers: {enabled: false, secret: ""}

env: {} # For routers and workers. A role's own env wins.
modelCache:
  volume: {} # Mounted at /models. Without one, each pod downloads into an emptyDir.
rdma:
  resources: {}
shmSize: 1Gi
runtimeClassName: ""
hostNetwork: # For workers, which then take ports from basePort to basePort + 502.
  enabled: false
  basePort: 21000
serviceAccount:
  create: false
  name: ""
  annotations: {}
commonLabels: {} # On every object and pod.
priorityClassName: ""
initContainers: [] # These three are for routers and workers. A role's own are added.
extraVolumes: []
extraVolumeMounts: []
startupSeconds: 3600
terminationGracePeriodSeconds: 3600 # For a router to finish its streams. A worker takes at most 30.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault

# Each role, and redis, also takes nodeSelector, tolerations, affinity, topologySpreadConstraints, priorityClassName,
# podLabels and podAnnotations. Each role also takes env, strategy, initContainers, extraVolumes and extraVolumeMounts.
router:
  replicas: 2
  imageHosts: []
  handoff: auto # Or always, which keeps prompts off decode.
  resources:
    requests: {cpu: 250m} # Memory is 1Gi, or 3Gi with encoders, unless it is given here or as a limit.
  autoscaling: {enabled: false, maxReplicas: 8, target: 512} # Choices under way.

prefill:
  replicas: 1
  memory: ""
  resources: {}
  autoscaling: {enabled: false, maxReplicas: 4, target: 8192} # Prompt tokens yet to compute.

decode:
  replicas: 1
  memory: ""
  hostCache: "" # Such as 64GiB, for each worker. Its pods' memory requests must cover that.
  resources: {}
  autoscaling: {enabled: false, maxReplicas: 4, target: 0.7} # The share of the cache that is held.

encoder:
  replicas: 0
  memory: ""
  resources: {}
  autoscaling: {enabled: false, maxReplicas: 4, target: 8} # Images that wait.

# Pods that each hold workers of every role, which hand off by CUDA IPC. The roles' replicas then count the workers in
# each pod, and all that a role takes besides goes here.
colocated:
  enabled: false
  replicas: 1
  memory: ""
  hostCache: ""
  resources: {}
  autoscaling: {enabled: false, maxReplicas: 4, target: 0.7} # The share of decode's cache that is held.

redis:
  url: "" # Your own Redis, in place of the bundled one.
  password: "" # Of the bundled one. Generated if empty.
  caSecret: "" # A Secret that is mounted at /tls/redis, for the URL's ssl_ca_certs.
  image: redis:7.4-alpine
  resources:
    requests: {cpu: 50m, memory: 64Mi}

service:
  type: ClusterIP
  annotations: {}
ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations: {}
httpRoute:
  enabled: false
  parentRefs: []
  hostnames: []
grpcRoute:
  enabled: false
  parentRefs: []
  hostnames: []
  backendTrafficPolicy: auto # Lifts Envoy Gateway's limit of 15 s on a stream. auto is true if that is installed.

networkPolicy:
  enabled: true
  from: [] # Who may reach the routers and the metrics. Empty is anyone, or without a key this namespace.
disruptionBudget:
  enabled: true
  maxUnavailable: 1

monitoring:
  serviceMonitor: false
  alerts: false
  dashboard: false
  labels: {}
