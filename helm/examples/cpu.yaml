# No GPU: a small vision model with every role. It meets the restricted pod security level.
model: HuggingFaceTB/SmolVLM-256M-Instruct
device: cpu
image:
  tag: 0.1.0-cpu
env:
  OMP_NUM_THREADS: 2 # Or each worker would start a thread for every core of its node.

router:
  replicas: 1
prefill: &worker
  replicas: 1
  memory: 2GiB
  resources:
    requests: {cpu: 1, memory: 2560Mi}
    limits: {memory: 3Gi}
decode: *worker
encoder:
  <<: *worker
  memory: 3.5GiB
  resources:
    requests: {cpu: 1, memory: 4Gi}
    limits: {memory: 4608Mi}
