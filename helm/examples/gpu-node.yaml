# One node with two GPUs of 24 GB or more. With one GPU, add --set prefill.replicas=0.
# It needs a PersistentVolumeClaim named models, which may be ReadWriteOnce as all pods are on the one node.
model: Qwen/Qwen3-8B
maxModelLen: 16384
modelCache:
  volume:
    persistentVolumeClaim: {claimName: models}

router:
  replicas: 1
  nodeSelector: &node
    nvidia.com/gpu.present: "true"
  tolerations: &taints
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
prefill: &worker
  nodeSelector: *node
  tolerations: *taints
  resources:
    requests: {cpu: 2, memory: 8Gi}
decode: *worker
