# A Job that checks the GPU it was given before it pulls and starts its own image.
# Put in your two images, then: kubectl apply -f preflight-job.yaml; kubectl logs job/train -c preflight
apiVersion: v1
kind: ConfigMap
metadata:
  name: train-preflight
data:
  # `model:` works too: put the model's config.json beside this key, or let the pod reach the hub.
  job.yaml: |
    name: train
    memory: 18GiB
    headroom: 5%
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  backoffLimit: 3
  # Status 1 (no room) and 3 (cannot tell) may pass on another try. Status 2, a wrong job file, never will.
  podFailurePolicy:
    rules:
      - action: FailJob
        onExitCodes: {containerName: preflight, operator: In, values: [2]}
  template:
    spec:
      restartPolicy: Never
      # For AMD cards, remove this line and ask for amd.com/gpu twice below.
      runtimeClassName: nvidia
      initContainers:
        - name: preflight
          image: registry.example.com/gpuprobe:0.2.0
          args: [preflight, /job/job.yaml]
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            # The kubelet hands an init container's devices on to the next container, so the pod takes one GPU.
            limits: {nvidia.com/gpu: 1, memory: 512Mi}
          volumeMounts:
            - {name: job, mountPath: /job, readOnly: true}
      containers:
        - name: train
          image: registry.example.com/train:1
          resources:
            limits: {nvidia.com/gpu: 1}
      volumes:
        - name: job
          configMap: {name: train-preflight}
