# Several GPU nodes with RDMA NICs, behind a Gateway, monitored and autoscaled. It needs:
# - a ReadWriteMany claim named models, a Secret named api-key, and a Gateway named public;
# - an RDMA device plugin, and no limit on locked memory in the nodes' container runtime;
# - prometheus-operator, and an adapter for custom metrics.
model: Qwen/Qwen3-VL-8B-Instruct
maxModelLen: 32768
existingSecrets:
  apiKey: {name: api-key, key: key}
modelCache:
  volume:
    persistentVolumeClaim: {claimName: models}
rdma:
  resources:
    rdma/hca: 1 # The name that your device plugin gives it.

router:
  resources:
    requests: {cpu: 1}
  autoscaling: {enabled: true}
prefill: &worker
  replicas: 2
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  resources:
    requests: {cpu: 4, memory: 16Gi}
  autoscaling: {enabled: true, maxReplicas: 8}
decode:
  <<: *worker
  replicas: 4
encoder:
  <<: *worker
  replicas: 1

httpRoute:
  enabled: true
  parentRefs: [{name: public}]
  hostnames: [llm.example.com]
grpcRoute:
  enabled: true
  parentRefs: [{name: public}]
  hostnames: [grpc.llm.example.com]
monitoring:
  serviceMonitor: true
  alerts: true
  dashboard: true
