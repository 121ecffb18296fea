image:
  # Required. Build deploy/docker/Dockerfile and push it to your registry.
  repository: ""
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# One DaemonSet for each vendor, since NVIDIA's pods need a runtime that other nodes lack. None claims a GPU.
# The labels are those that the vendors' operators set. With an empty `nodeLabel`, every node gets a pod.
# A node with several vendors' labels gets only the first one's pod, which reads the others' cards too where it may.
nvidia:
  enabled: true
  nodeLabel: nvidia.com/gpu.present
  # `auto` is `nvidia`, unless Helm can see that the cluster has no such class. With none, the pod gets its GPUs from
  # the nodes' default runtime, or from the GPU Operator's NRI plugin.
  runtimeClassName: auto
  # Where neither applies, as on GKE: the nodes' folder that holds libnvidia-ml.so.1. It makes the pod privileged.
  driverLibraries: ""
  # The pod always leaves a node whose nvidia.com/gpu.deploy.client label the GPU Operator turns off for a driver
  # upgrade. This makes the operator wait for that too. It needs release 26.7, since older ones set no such label.
  operatorClient: false
  # Reading MIG slices takes root and CAP_SYS_ADMIN.
  mig: false
  privileged: false
amd:
  enabled: true
  nodeLabel: feature.node.kubernetes.io/amd-gpu
  # Nodes with any of these labels get a pod too.
  otherNodeLabels: [feature.node.kubernetes.io/amd-vgpu]
  # Without it the daemon has each card's memory, sensors and health, but not its processes, its partitions or an
  # APU's true memory: the kernel describes those only to a container that may open the card.
  privileged: false
intel:
  enabled: false
  nodeLabel: intel.feature.node.kubernetes.io/gpu
  # Intel's drivers give the memory only to a process that opens the card, so the pod also runs as root.
  privileged: true

port: 9840
interval: 1s
timeout: 5s
# Also emit dcgm-exporter's metric names.
compatDcgm: false
# How many per-process series a node may have.
processSeries: 0
# A Secret with the key web.yml, and the files that it names, for TLS and passwords.
webConfigSecret: ""
extraEnv: []

# Drivers report the host's process ids, so without this no memory is attributed to a pod or user.
hostPID: true
# Label tenants with namespace/name instead of the pod's UID; `compatDcgm` does so too. The names come from the links
# in /var/log/containers. The logs themselves are not mounted.
podNames: false
# The nodes' lease folder. Empty if nothing on them uses `gpuprobe run`.
leaseFolder: /run/gpuprobe

# No CPU limit: throttling would delay scrapes and make healthy drivers miss their deadline.
resources:
  requests: {cpu: 20m, memory: 64Mi}
  limits: {memory: 512Mi}
nodeSelector: {}
tolerations:
  - {operator: Exists, effect: NoSchedule}
priorityClassName: ""
podAnnotations: {}
podLabels: {}

# These two need the Prometheus Operator. `labels` are those that your Prometheus selects on.
serviceMonitor:
  enabled: false
  labels: {}
  interval: 15s
  # Further fields of the endpoint, such as scheme, tlsConfig and basicAuth.
  endpoint: {}
rules:
  enabled: false
  labels: {}

# A ConfigMap for Grafana's dashboard sidecar.
dashboards:
  enabled: false
  labels:
    grafana_dashboard: "1"
