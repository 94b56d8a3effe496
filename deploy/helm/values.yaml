# docs/helm.md explains these.

# Built from deploy/Dockerfile, and pushed to a registry that the nodes can reach.
image: grouphead:cuda
imagePullPolicy: IfNotPresent
# The names of Secrets.
imagePullSecrets: []
priorityClassName: ""

# The DNS names and IP addresses by which people outside the cluster reach the coordinator.
names: []

# A Secret with tls.crt, tls.key and ca.crt. Without one, the chart makes a certificate.
tlsSecret: ""
# A Secret whose key `token` has 32 or more random characters. Without one, the chart makes a token.
agentTokenSecret: ""

service:
  # NodePort or LoadBalancer opens gRPC (7420) and the dashboard (7421) to the outside.
  type: ClusterIP
  # Such as {grpc: 30420, dashboard: 30421}
  nodePorts: {}
  annotations: {}

# For the dashboard. There is an Ingress only if it has a host.
ingress:
  host: ""
  className: ""
  tlsSecret: ""
  annotations: {}

# Serves Prometheus metrics, which need no token, within the cluster.
metrics: false

# Lets only agents connect to agents, since MPI and NCCL are neither encrypted nor authenticated.
networkPolicy: true

coordinator:
  # It needs no CUDA, so the CPU image of the same version will do. The default is `image`.
  image: ""
  # More flags for `grouphead serve`, such as [--preempt, --restarts=5]
  args: []
  storage:
    size: 100Gi
    # Not NFS, on which the database is not safe. The default is the cluster's.
    className: ""
    # A claim of your own, in place of the chart's.
    claim: ""
  resources:
    requests: {cpu: 500m, memory: 512Mi}
  nodeSelector: {}
  tolerations: []

agents:
  # Each agent takes this many of its node's GPUs. With 0, it offers a CPU worker for each core
  # that it requests.
  gpus: 1
  resources:
    requests: {cpu: 1, memory: 2Gi}
  # Every node that matches gets an agent.
  nodeSelector: {}
  # For nodes of several kinds. Each group has a name, and may change the three values above:
  #   - {name: large, gpus: 8, nodeSelector: {nvidia.com/gpu.count: "8"}}
  groups: []
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  runtimeClassName: ""
  hostNetwork: false
  sharedMemory: 8Gi
  # Data sets, each at the path that jobs give. They are read-only without `writable: true`.
  # With a `subPath`, only that folder of the volume is mounted.
  #   - {path: /data, volume: {persistentVolumeClaim: {claimName: data}}}
  data: []
  # Volumes for the files of running jobs, and for caches. The default is an emptyDir.
  workVolume: {}
  cacheVolume: {}
  # Workers inherit these, as in {NCCL_IB_HCA: mlx5}.
  env: {}
  # More flags for `grouphead agent`, such as [--interface=net1]
  args: []
  podAnnotations: {}
  # Changes to the defaults, such as {runAsUser: 1500, supplementalGroups: [2000]} for the pod
  podSecurityContext: {}
  securityContext: {}
