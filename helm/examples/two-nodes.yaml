# DeepSeek-V3.1 on two nodes of eight 80 GB GPUs, which hold one worker. With four nodes, add --set prefill.replicas=1.
# It needs:
# - a ReadWriteMany claim named models, with room for 700 GB;
# - an RDMA device plugin, and no limit on locked memory in the nodes' container runtime.
model: deepseek-ai/DeepSeek-V3.1
tp: 16
gpusPerNode: 8
maxModelLen: 65536
modelCache:
  volume:
    persistentVolumeClaim: {claimName: models}
rdma:
  resources:
    rdma/hca: 1 # The name that your device plugin gives it. Ask for all of a node's NICs.
shmSize: 8Gi
startupSeconds: 7200 # The first start downloads the weights.

prefill: &worker
  replicas: 0
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  resources:
    requests: {cpu: 16, memory: 128Gi} # For each of a worker's pods.
decode:
  <<: *worker
  replicas: 1
