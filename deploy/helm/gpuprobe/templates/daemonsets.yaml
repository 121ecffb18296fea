{{- /* The labels of the nodes that an earlier vendor's DaemonSet covers. An empty one is every node. */}}
{{- $taken := list }}
{{- range $vendor := list "nvidia" "amd" "intel" }}
{{- $own := get $.Values $vendor }}
{{- if $own.enabled }}
{{- if has "" $taken }}
{{- fail (printf "with an empty nodeLabel every node has a pod already: set %s.enabled=false" $vendor) }}
{{- end }}
{{- $labels := $own.nodeLabel | empty | ternary (list "") (prepend ($own.otherNodeLabels | default list) $own.nodeLabel) }}
{{- $nvidia := eq $vendor "nvidia" }}
{{- $runtimeClass := "" }}
{{- $annotations := deepCopy $.Values.podAnnotations }}
{{- $selector := deepCopy $.Values.nodeSelector }}
{{- $client := "nvidia.com/gpu.deploy.client" }}
{{- if $nvidia }}
{{- $runtimeClass = include "gpuprobe.runtimeClass" $own }}
{{- if not (or $runtimeClass $own.driverLibraries) }}
{{- $_ := set $annotations "nvidia.cdi.k8s.io/container.gpuprobe" "management.nvidia.com/gpu=all" }}
{{- end }}
{{- if $own.operatorClient }}
{{- $_ := set $selector $client "true" }}
{{- end }}
{{- end }}
{{- $privileged := or $own.privileged (not (empty $own.driverLibraries)) }}
{{- $podNames := or $.Values.podNames $.Values.compatDcgm }}
{{- with $ }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "gpuprobe.name" . }}-{{ $vendor }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "gpuprobe.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "gpuprobe.selector" . | nindent 6 }}
      app.kubernetes.io/component: {{ $vendor }}
  updateStrategy:
    # A node with a broken driver is never ready, and one of those must not stall an upgrade.
    rollingUpdate: {maxUnavailable: 25%}
  template:
    metadata:
      labels:
        {{- include "gpuprobe.labels" . | nindent 8 }}
        app.kubernetes.io/component: {{ $vendor }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with $annotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      automountServiceAccountToken: false
      # Or a Service named gpuprobe would set GPUPROBE_* variables.
      enableServiceLinks: false
      hostPID: {{ .Values.hostPID }}
      {{- with $runtimeClass }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson $selector }}
      tolerations: {{ toJson .Values.tolerations }}
      {{- if or $own.nodeLabel $taken $nvidia }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              {{- range $label := $labels }}
              {{- /* The operator's label must be on, or absent. A DaemonSet removes its pod once neither holds. */}}
              {{- range $rule := $nvidia | ternary (list "In, values: [\"true\"]" "DoesNotExist") (list "") }}
              - matchExpressions:
                  {{- with $label }}
                  - {key: {{ quote . }}, operator: In, values: ["true"]}
                  {{- end }}
                  {{- with $rule }}
                  - {key: {{ $client }}, operator: {{ . }}}
                  {{- end }}
                  {{- range $taken }}
                  - {key: {{ quote . }}, operator: NotIn, values: ["true"]}
                  {{- end }}
              {{- end }}
              {{- end }}
      {{- end }}
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      {{- if .Values.leaseFolder }}
      initContainers:
        # The kubelet creates a missing folder with a mode that lets no job put a lease in it.
        - name: lease-folder
          {{- include "gpuprobe.image" . | nindent 10 }}
          command: [chmod, "1777", /run/gpuprobe]
          resources: {{ toJson .Values.resources }}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: leases, mountPath: /run/gpuprobe}
      {{- end }}
      containers:
        - name: gpuprobe
          {{- include "gpuprobe.image" . | nindent 10 }}
          args: [serve]
          env:
            - name: GPUPROBE_HOST_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - {name: GPUPROBE_LISTEN, value: ":{{ .Values.port }}"}
            - {name: GPUPROBE_INTERVAL, value: {{ quote .Values.interval }}}
            - {name: GPUPROBE_TIMEOUT, value: {{ quote .Values.timeout }}}
            - {name: GPUPROBE_PROCESS_SERIES, value: {{ .Values.processSeries | int | quote }}}
            {{- if .Values.compatDcgm }}
            - {name: GPUPROBE_COMPAT, value: dcgm}
            {{- end }}
            {{- if .Values.webConfigSecret }}
            - {name: GPUPROBE_WEB_CONFIG, value: /etc/gpuprobe/web.yml}
            {{- end }}
            {{- with $own.driverLibraries }}
            - {name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib}
            {{- end }}
            {{- if $nvidia }}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            {{- end }}
            {{- if $own.mig }}
            - {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
            {{- end }}
            {{- range .Values.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ .Values.port }}}
          {{- $guarded := .Values.webConfigSecret }}
          # /healthz does not depend on a driver: a hung GPU must be reported, not restarted out of sight.
          livenessProbe:
            {{- include "gpuprobe.check" (dict "guarded" $guarded "path" "/healthz") | nindent 12 }}
            periodSeconds: 20
          readinessProbe:
            {{- include "gpuprobe.check" (dict "guarded" $guarded "path" "/readyz") | nindent 12 }}
          resources: {{ toJson .Values.resources }}
          securityContext:
            readOnlyRootFilesystem: true
            privileged: {{ $privileged }}
            allowPrivilegeEscalation: {{ or $privileged $own.mig | default false }}
            runAsGroup: 65532
            {{- if $own.mig }}
            runAsUser: 0
            capabilities: {drop: [ALL], add: [SYS_ADMIN]}
            {{- else if eq $vendor "intel" }}
            runAsUser: 0
            {{- else }}
            runAsUser: 65532
            runAsNonRoot: true
            capabilities: {drop: [ALL]}
            {{- end }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if $own.driverLibraries }}
            - {name: driver, mountPath: /usr/local/nvidia/lib, readOnly: true}
            {{- end }}
            {{- if $podNames }}
            - {name: log-names, mountPath: /var/log/containers, readOnly: true}
            {{- end }}
            {{- if .Values.leaseFolder }}
            - {name: leases, mountPath: /run/gpuprobe, readOnly: true}
            {{- end }}
            {{- if .Values.webConfigSecret }}
            - {name: web-config, mountPath: /etc/gpuprobe, readOnly: true}
            {{- end }}
      volumes:
        - name: tmp
          emptyDir: {sizeLimit: 64Mi}
        {{- with $own.driverLibraries }}
        - name: driver
          hostPath: {path: {{ quote . }}, type: Directory}
        {{- end }}
        {{- if $podNames }}
        - name: log-names
          hostPath: {path: /var/log/containers, type: Directory}
        {{- end }}
        {{- with .Values.leaseFolder }}
        - name: leases
          hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}
        {{- end }}
        {{- with .Values.webConfigSecret }}
        - name: web-config
          secret: {secretName: {{ quote . }}}
        {{- end }}
{{- end }}
{{- $taken = concat $taken $labels }}
{{- end }}
{{- end }}
