# One node with eight GPUs and no RDMA. Its workers share a pod, so they hand off by CUDA IPC.
# It needs a PersistentVolumeClaim named models, which may be ReadWriteOnce as all pods are on the one node.
model: Qwen/Qwen3-32B-FP8
tp: 2
modelCache:
  volume:
    persistentVolumeClaim: {claimName: models}

prefill: {replicas: 1} # These count the workers in each pod.
decode: {replicas: 3}
colocated:
  enabled: true
  nodeSelector: &node
    nvidia.com/gpu.present: "true"
  tolerations: &taints
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  resources:
    requests: {cpu: 16, memory: 64Gi}
router:
  replicas: 1
  nodeSelector: *node
  tolerations: *taints
